defmodule NxBridge.Graph.Overlap do
  @moduledoc false
  # Finds a `put_slice` whose update is computed from the memory that it overwrites, as in a shift.
  #
  # Where a reshape lies between the two, XLA's CPU compiler misses that, and fuses them into a loop
  # that reads what it has just written (JAX 0.10.2 and 0.12.1).

  alias Nx.Defn.{Expr, Tree}

  @views [:reshape, :squeeze, :broadcast, :transpose, :bitcast, :metadata]
  @never_fused [:dot, :conv, :sort, :argsort, :while, :cond, :elem]

  # Far more than one fused loop holds. It keeps long programs linear.
  @reach 256

  @spec overlap?(Nx.Tensor.t(), Nx.Tensor.t()) :: boolean()
  def overlap?(target, update), do: reads?([update], %{}, memory(target))

  defp memory(%{data: %Expr{id: id, op: op, args: [%Nx.Tensor{} = source | _]}})
       when op in @views,
       do: [id | memory(source)]

  defp memory(%{data: %Expr{id: id}}), do: [id]

  defp reads?(level, seen, _memory) when level == [] or map_size(seen) > @reach, do: false

  defp reads?(level, seen, [target | _] = memory) do
    fresh = for %{data: %Expr{id: id}} = expr <- level, seen[id] == nil, into: %{}, do: {id, expr}

    Enum.any?(memory, &is_map_key(fresh, &1)) or
      fresh
      |> Map.values()
      |> Enum.flat_map(&inputs(&1, target))
      |> reads?(Map.merge(seen, fresh), memory)
  end

  defp inputs(%{data: %Expr{op: op}}, _target) when op in @never_fused, do: []

  # XLA does see a read of the target itself at a computed start. Loops rely on that for speed.
  defp inputs(%{data: %Expr{op: :slice, args: [%{data: %{id: target}} = x, starts | _]}}, target),
    do: if(Enum.all?(starts, &(is_integer(&1) or &1.data.op == :constant)), do: [x], else: [])

  defp inputs(expr, _target), do: expr |> Tree.apply_args(:scope, [], &{&1, [&1 | &2]}) |> elem(1)
end
