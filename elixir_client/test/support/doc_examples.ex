defmodule NxBridge.DocExamples do
  @moduledoc false
  # Runs the examples in a module's docs for their values, where `doctest` compares printed digits.

  @doc "`{{name, arity}, examples}` for each function. An example is a list of quoted steps."
  def of(module) do
    {:docs_v1, _, _, _, _, _, docs} = Code.fetch_docs(module)

    for {{_kind, name, arity}, _, _, %{"en" => doc}, _} <- docs,
        examples = examples(doc),
        examples != [],
        do: {{name, arity}, examples}
  end

  @doc "The value of each step, up to and including an exception."
  def run(steps, backend, compiler) do
    Nx.default_backend(backend)
    Nx.Defn.default_options(compiler: compiler)

    {values, _diagnostics} =
      Code.with_diagnostics(fn -> eval(steps, [], Code.env_for_eval([])) end)

    values
  end

  defp eval([], _binding, _env), do: []

  defp eval([step | rest], binding, env) do
    {value, binding, env} = Code.eval_quoted_with_env(step, binding, env)
    [value | eval(rest, binding, env)]
  rescue
    error -> [error]
  end

  defp examples(doc) do
    for paragraph <- String.split(doc, ~r/\n\s*\n/),
        steps = Regex.scan(~r/^ *iex>.*(?:\n *\.\.\.>.*)*/m, paragraph),
        steps != [] do
      for [step] <- steps,
          do: step |> String.replace(~r/^ *(iex|\.\.\.)>/m, "") |> Code.string_to_quoted!()
    end
  end
end
