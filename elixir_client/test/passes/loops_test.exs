defmodule NxBridge.Passes.LoopsTest do
  use ExUnit.Case, async: true

  import Nx.Defn
  import NxBridge.Rewrites

  defnp twice(x),
    do: x |> Nx.new_axis(3) |> Nx.broadcast({1, 1, 2, 2, 3}) |> Nx.reshape({1, 1, 4, 3})

  defn fill(cache, x, w, steps) do
    {cache, total, _} =
      while {cache, total = Nx.broadcast(0.0, {1, 4}), {x, w, steps, i = 0}}, i < steps do
        cache = Nx.put_slice(cache, [0, i, 0, 0], twice(x * i))
        read = cache |> Nx.transpose(axes: [0, 2, 1, 3]) |> Nx.dot(Nx.tanh(w))
        {cache, total + Nx.sum(read, axes: [2]), {x, w, steps, i + 1}}
      end

    {cache, total}
  end

  defn fill_empty(x, w, steps), do: fill(Nx.broadcast(0.0, {1, 5, 4, 3}), x, w, steps)

  test "a cache keeps shared heads once and is carried as it is read, for any number of steps" do
    for steps <- [0, 3, 7] do
      assert %{shared_cache: 1, transposed_cache: 1, hoisted: 1} =
               against_evaluator(&fill_empty/3, [wave({1, 1, 2, 3}), wave({3}), steps])
    end
  end

  test "a cache that starts with heads that differ keeps them all" do
    args = [wave({1, 5, 4, 3}), wave({1, 1, 2, 3}), wave({3}), 2]
    refute against_evaluator(&fill/4, args)[:shared_cache]
  end

  defn fill_and_read_twice(cache, x) do
    while {cache, total = Nx.broadcast(0.0, {3}), x}, i <- 0..2 do
      cache = Nx.put_slice(cache, [i, 0], x * i)
      {cache, total + Nx.dot(Nx.transpose(cache), x[0]) + Nx.dot(cache, x[0]), x}
    end
  end

  test "a cache that is also read as it is stays as it is" do
    args = [wave({3, 3}), wave({1, 3})]
    refute against_evaluator(&fill_and_read_twice/2, args)[:transposed_cache]
  end

  defn shift(cache, limit) do
    while {cache, i = 0, limit}, cache[[1, 0]] < limit do
      {Nx.put_slice(cache, [i + 1, 0], Nx.slice(cache, [i, 0], [2, 3]) + 1), 0, limit}
    end
  end

  test "a cache in bf16 is updated in place, and read by its loop's condition" do
    assert {cache, _, _} =
             NxBridge.jit_apply(&shift/2, [Nx.negate(Nx.iota({4, 3}, type: :bf16)), 0])

    assert Nx.type(cache) == {:bf, 16}
    assert Nx.to_list(cache) == [[0, -1, -2], [1, 0, -1], [-2, -3, -4], [-9, -10, -11]]
  end

  defn remember(x, start) do
    {total, _} =
      while {total = x, {kept = x * 0, x, i = start}}, i < 3 do
        kept = if i == 0, do: Nx.exp(x), else: kept
        {total + kept, {kept, x, i + 1}}
      end

    total
  end

  test "what only the first step computes and the others pass on needs no branch" do
    assert %{first_step_branch: 1, unchanged_carries: _} =
             against_evaluator(&remember(&1, 0), [wave({3})])

    refute against_evaluator(&remember(&1, -2), [wave({3})])[:first_step_branch]
  end

  defn widen(x, w) do
    {x, _w} = while({x, w}, _i <- 1..2, do: {Nx.tanh(Nx.dot(x, Nx.as_type(w, :f32) + 1)), w})
    x
  end

  test "narrow weights are not widened once for the whole loop" do
    refute against_evaluator(&widen/2, [wave({64}) |> Nx.divide(64), wave({64, 64}, :bf16)])[
             :hoisted
           ]
  end

  test "only the rows of a product that are read are computed, unless all are read too" do
    dense = &Nx.tanh(Nx.add(Nx.dot(&1, &2), &2[0]))
    args = [wave({2, 5, 3}), wave({3, 4}), 9]

    assert %{narrowed_product: 3} =
             against_evaluator(&dense.(&1, &2)[[.., &3, 1..2]], List.replace_at(args, 2, 3))

    both = fn x, w, at -> {dense.(x, w), Nx.slice_along_axis(dense.(x, w), at, 1, axis: 1)} end
    against_evaluator(both, args)
    shared = fn x, w, _at -> then(dense.(x, w), &{&1, &1[0]}) end
    refute against_evaluator(shared, args)[:narrowed_product]
  end
end
