defmodule NxBridge.PublicInterfaceTest do
  use ExUnit.Case, async: true

  # What ExDoc shows: `{module, name, arity, text}`.
  defp public_functions do
    for module <- Application.spec(:nx_bridge, :modules),
        to_string(module.module_info(:compile)[:source]) =~ "/elixir_client/lib/",
        {:docs_v1, _, _, _, moduledoc, _, docs} = Code.fetch_docs(module),
        moduledoc != :hidden,
        {{:function, name, arity}, _, _, doc, _} <- docs,
        doc != :hidden and name != :__struct__,
        do: {module, name, arity, if(is_map(doc), do: doc["en"], else: "")}
  end

  defp names(functions),
    do: for({module, name, arity, _} <- functions, do: Exception.format_mfa(module, name, arity))

  test "every public function has a @spec" do
    assert "NxBridge.jit/2" in names(public_functions())

    missing =
      Enum.reject(public_functions(), fn {module, name, arity, _text} ->
        {:ok, specs} = Code.Typespec.fetch_specs(module)
        List.keymember?(specs, {name, arity}, 0)
      end)

    assert names(missing) == []
  end

  test "every public function has an example" do
    assert names(Enum.reject(public_functions(), &(elem(&1, 3) =~ "iex> "))) == []
  end

  test "every public module's examples run as doctests" do
    doctested =
      for file <- Path.wildcard("test/**/*_test.exs"),
          [_, module] <- Regex.scan(~r/^\s*doctest[ (]([\w.]+)/m, File.read!(file)),
          name <- [module, "NxBridge.#{module}"],
          do: name

    modules = public_functions() |> Enum.map(&inspect(elem(&1, 0))) |> Enum.uniq()
    assert modules -- doctested == []
  end
end
