defmodule NxBridge.TypesTest do
  use ExUnit.Case, async: true

  import NxBridge.Agreement
  import NxBridge.OpFamilies, only: [each: 2, sample: 2, sample: 3]

  @integers ~w(s2 s4 s8 s16 s32 s64 u2 u4 u8 u16 u32 u64)a
  @floats ~w(f8 f8_e4m3fn bf16 f16 f32 f64)a
  @complex ~w(c64 c128)a

  for type <- @integers ++ @floats ++ @complex do
    test "#{type} is computed and moved as the evaluator does it" do
      type = unquote(type)
      args = [sample({4, 4}, type), sample({4, 4}, type, 3)]
      fun = &{any_type(&1, &2), real(&1, &2), by_kind(&1, &2)}
      assert_compiles_alike(fun, args)
    end
  end

  test "every type converts to every other" do
    types = @integers ++ @floats ++ @complex
    args = [Map.new(types, &{&1, Nx.as_type(Nx.tensor([0, 1, 1, 0]), &1)})]
    convert = fn x -> Map.new(types, &{&1, Nx.as_type(x, &1)}) end
    fun = &Map.new(&1, fn {from, x} -> {from, convert.(x)} end)
    assert_agrees(NxBridge.jit_apply(fun, args), evaluate(fun, args), 0)
  end

  test "integers wrap to a narrower type" do
    x = Nx.tensor([-129, -9, -3, -1, 2, 8, 200, 2 ** 40 + 5], type: :s64)
    assert_compiles_alike(fn x -> Map.new(@integers, &{&1, Nx.as_type(x, &1)}) end, [x])
  end

  test "a round trip through a narrow float rounds" do
    fun = fn x -> Map.new([:bf16, :f16, :f8], &{&1, x |> Nx.as_type(&1) |> Nx.as_type(:f32)}) end
    one = Nx.tensor(1.0)

    assert_agrees(
      NxBridge.jit_apply(fun, [Nx.tensor(1.0001)]),
      %{bf16: one, f16: one, f8: one},
      0
    )
  end

  test "types narrower than a byte survive sharding" do
    fun = &{Nx.sort(&1), Nx.take(&1, Nx.tensor([3, 0])), Nx.transpose(&2), Nx.reduce_max(&2)}
    opts = [mesh: NxBridge.mesh(a: 4), input_shardings: [%{0 => [:a]}, %{1 => [:a]}]]
    assert_compiles_alike(fun, [sample({4, 4}, :s2), sample({4, 4}, :u4)], opts)
  end

  defp any_type(x, y) do
    %{
      binary: each(~w(add subtract multiply equal logical_and)a, [x, y]),
      unary: each(~w(negate abs transpose reverse is_nan is_infinity)a, [x]),
      sum: Nx.sum(x, axes: [0]),
      dot: Nx.dot(x, y),
      take: Nx.take(x, Nx.tensor([3, 1]), axis: 1),
      concatenate: Nx.concatenate([x, y]),
      select: Nx.select(Nx.eye(4), x, y),
      indexed_add: Nx.indexed_add(x, Nx.tensor([[1], [3]]), y[0..1]),
      iota: Nx.iota({4}, type: x.type),
      eye: Nx.eye(4, type: x.type)
    }
  end

  defp real(%{type: {:c, _}} = x, _y), do: each(~w(real imag conjugate phase fft)a, [x])

  defp real(x, y) do
    %{
      binary: each(~w(max min less)a, [x, y]),
      unary: each(~w(sign sort argsort reduce_max argmin cumulative_max)a, [x]),
      windows: each(~w(window_min window_sum)a, [x, {1, 2}]),
      top_k: Nx.top_k(x, k: 2)
    }
  end

  defp by_kind(%{type: {kind, _}} = x, y) when kind in [:s, :u] do
    count = Nx.bitwise_and(y, Nx.tensor(1, type: y.type))
    divisor = Nx.bitwise_or(y, Nx.tensor(1, type: y.type))

    %{
      unary: each(~w(bitwise_not population_count)a, [x]),
      shifts: each(~w(left_shift right_shift pow bitwise_xor)a, [x, count]),
      division: each(~w(quotient remainder)a, [x, divisor])
    }
  end

  defp by_kind(x, _y), do: each(~w(exp sin sigmoid sinh cosh)a, [x])
end
