defmodule NxBridge.Passes.RotaryTest do
  use ExUnit.Case, async: true

  import NxBridge.Rewrites

  defp part(x, start, size, axis \\ -1), do: Nx.slice_along_axis(x, start, size, axis: axis)

  defp turned(x, axis \\ -1) do
    half = div(Nx.axis_size(x, axis), 2)
    Nx.concatenate([Nx.negate(part(x, half, half, axis)), part(x, 0, half, axis)], axis: axis)
  end

  defp mix(x, cos, other, sin), do: Nx.add(Nx.multiply(x, cos), Nx.multiply(other, sin))
  defp rotary(x, cos, sin), do: mix(x, cos, turned(x), sin)

  defp args(x, table, type \\ :f32),
    do: [wave(x, type), wave(table, type, 1), wave(table, type, 2)]

  test "a rotary embedding is one kernel, wherever its heads are" do
    for table <- [{2, 3, 1, 38}, {1, 3, 1, 38}, {4, 38}, {38}, {2, 3, 4, 38}, {2, 1, 1, 38}] do
      assert %{rotation_kernel: 1} = against_evaluator(&rotary/3, args({2, 3, 4, 38}, table))
    end
  end

  test "its operands may come in any order" do
    fun = &Nx.add(Nx.multiply(&3, turned(&1)), Nx.multiply(&2, &1))
    assert %{rotation_kernel: 1} = against_evaluator(fun, args({3, 4}, {3, 4}))
  end

  test "its gradients are the evaluator's" do
    fun = &Nx.Defn.grad({&1, &2, &3}, fn {x, cos, sin} -> Nx.sum(Nx.sin(rotary(x, cos, sin))) end)
    assert %{rotation_kernel: 1} = against_evaluator(fun, args({2, 3, 6}, {2, 1, 6}))
  end

  test "it runs on vectorized tensors, and in the steps of a scan" do
    [x, cos, sin] = args = args({3, 2, 6}, {2, 6})
    vectorized = &Nx.devectorize(rotary(Nx.vectorize(&1, :batch), &2, &3))
    assert %{rotation_kernel: 1} = against_evaluator(vectorized, args)

    step = fn {cos, sin} = tables, row -> {tables, rotary(row, cos, sin)} end
    loss = &Nx.sum(Nx.sin(elem(NxBridge.scan({&2, &3}, &1, step), 1)))
    gradient = fn x, cos, sin -> Nx.Defn.grad(x, &loss.(&1, cos, sin)) end
    assert %{rotation_kernel: _} = against_evaluator(gradient, [x, cos, sin])
  end

  test "on a mesh it runs in a region, and is otherwise left to the partitioner" do
    args = args({4, 3, 6}, {3, 6})
    mesh = NxBridge.mesh(data: 2)
    specs = [mesh: mesh, in: [%{0 => :data}, %{}, %{}], out: %{0 => :data}]
    region = fn x, cos, sin -> NxBridge.shard_map(&rotary/3, [x, cos, sin], specs) end
    assert %{rotation_kernel: 1} = against_plain(region, args)
    refute against_evaluator(&rotary/3, args, mesh: mesh)[:rotation_kernel]
  end

  test "other halves, signs, axes and tensors are left alone" do
    fun = fn x, cos, sin ->
      others = [
        Nx.concatenate([part(x, 2, 2), Nx.negate(part(x, 0, 2))], axis: -1),
        Nx.concatenate([Nx.negate(part(x, 0, 2)), part(x, 2, 2)], axis: -1),
        Nx.concatenate([Nx.negate(part(x, 1, 2)), part(x, 0, 2)], axis: -1),
        Nx.concatenate([Nx.negate(part(x, 1, 3)), part(x, 0, 1)], axis: -1),
        turned(x, 0),
        turned(Nx.sin(x))
      ]

      others |> Enum.map(&mix(x, cos, &1, sin)) |> List.to_tuple()
    end

    refute against_evaluator(fun, args({4, 4}, {4, 4}))[:rotation_kernel]
  end

  test "so are other types, and tables that are not read in order or that widen the result" do
    for args <- [
          args({3, 4}, {3, 4}, :f64),
          args({2, 3, 4, 6}, {2, 1, 4, 6}),
          args({3, 6}, {3, 1}),
          args({1, 6}, {3, 6}),
          [wave({3, 6}), wave({3, 6}), wave({6})]
        ] do
      refute against_evaluator(&rotary/3, args)[:rotation_kernel]
    end
  end
end
