defmodule NxBridge.Graph.Body do
  @moduledoc false
  # Traces the body of a region or a scan on parameters of its own.

  alias Nx.Defn.{Expr, Tree}
  alias Nx.Tensor, as: T

  @typedoc "For the error about a captured tensor: who was given the body, and what to do."
  @type capture :: {name :: String.t(), advice :: String.t()}

  @doc """
  Calls `fun` with a fresh parameter for each template. It returns its results, and anything else
  that its caller wants back.
  """
  @spec trace([T.t()], capture(), ([T.t()] -> {[T.t()], extra})) ::
          {[T.t()], [T.t()], extra}
        when extra: term()
  def trace(templates, {name, advice}, fun) do
    context = {__MODULE__, make_ref()}
    params = Enum.with_index(templates, &Expr.parameter(context, &1.type, &1.shape, &2))
    captured = "the function given to #{name} uses a tensor from outside it: #{advice}"

    {results, extra} =
      try do
        fun.(params)
      rescue
        error in RuntimeError ->
          if mixes?(error.message, context),
            do: reraise(ArgumentError, captured, __STACKTRACE__),
            else: reraise(error, __STACKTRACE__)
      end

    # Nx only notices where two contexts meet in one operation.
    unless MapSet.subset?(reads(results), MapSet.new(params, &id/1)) do
      raise ArgumentError, captured
    end

    {params, results, extra}
  end

  # A `while` in the body that captures one of the body's tensors is Nx's to explain.
  defp mixes?(message, context) do
    [first_line | _] = String.split(message, "\n")
    first_line =~ inspect(context) and not (first_line =~ ":while")
  end

  @doc "What tells one value from another, whatever its names."
  @spec id(T.t()) :: term()
  def id(%T{data: %Expr{id: id}}), do: id

  @doc "The ids of the parameters that `exprs` or their gradients depend on."
  @spec reads([T.t()]) :: MapSet.t()
  def reads(exprs) do
    for {id, %T{data: %Expr{op: :parameter}}} <- nodes(exprs), into: MapSet.new(), do: id
  end

  @doc "`exprs` and all that they read in their scope, by id."
  @spec nodes([T.t()]) :: %{term() => T.t()}
  def nodes(exprs), do: Enum.reduce(exprs, %{}, &visit/2)

  defp visit(%T{data: %Expr{id: id}}, seen) when is_map_key(seen, id), do: seen

  defp visit(%T{data: %Expr{id: id}} = expr, seen),
    do: Enum.reduce(operands(expr), Map.put(seen, id, expr), &visit/2)

  @doc "The expressions of the same scope that a node or its gradient reads."
  @spec operands(T.t()) :: [T.t()]
  def operands(%T{data: %Expr{op: :fun}}), do: []

  def operands(%T{data: data} = expr) do
    declared =
      case data do
        %Expr{op: :metadata, args: [_, %{custom_grad: {inputs, _fun}}]} -> inputs
        %Expr{} -> []
      end

    {_args, found} = Tree.apply_args(expr, :scope, declared, &{&1, [&1 | &2]})
    Enum.filter(found, &match?(%T{data: %Expr{}}, &1))
  end
end
