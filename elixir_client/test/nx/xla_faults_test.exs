defmodule NxBridge.XlaFaultsTest do
  # Programs on which XLA, left to itself, gives a wrong number, crashes or hangs.
  use ExUnit.Case, async: true

  import NxBridge.Agreement

  alias NxBridge.{Collective, Overlaps}

  test "a product is squared and summed over 40,000 points" do
    matrix = [[1, 2, 0], [0, 1, 3], [2, 0, 1]]
    points = for i <- 1..40_000, do: [rem(i, 5), rem(i, 7), rem(i, 3)]
    square = &(Enum.sum(Enum.zip_with(&1, &2, fn a, b -> a * b end)) ** 2)
    expected = for point <- points, do: Enum.sum(Enum.map(matrix, &square.(&1, point)))

    fun = &(&1 |> Nx.dot([1], &2, [1]) |> then(fn y -> Nx.sum(Nx.multiply(y, y), axes: [0]) end))
    args = [Nx.tensor(matrix, type: :f32), Nx.tensor(points, type: :f32)]
    assert Nx.to_list(NxBridge.jit_apply(fun, args)) == expected
  end

  test "a product of rank 7 is summed" do
    args = for n <- [2.0, 3.0], do: Nx.broadcast(n, {2, 1, 3, 2, 8, 8, 8})
    sums = NxBridge.jit_apply(&Nx.sum(Nx.multiply(&1, &2), axes: [3]), args)
    assert Enum.uniq(Nx.to_flat_list(sums)) == [12.0]
  end

  test "an update reads its target as it was, whatever XLA simplifies between them" do
    assert_compiles_alike(&Overlaps.all/1, [Nx.iota({32}, type: :f32)])
    assert_compiles_alike(&Overlaps.all/1, [Nx.iota({32}, type: :bf16)])
  end

  test "every dynamic index out of range is clamped or dropped on a split axis" do
    fun = fn x, i ->
      at = Nx.stack([i, Nx.tensor(1, type: i.type)])
      ones = Nx.broadcast(-1, {2})

      {Nx.slice(x, [i], [8]), Nx.put_slice(x, [i], ones), Nx.take(x, at),
       Nx.gather(x, Nx.new_axis(at, 1)), Nx.take_along_axis(x, at),
       Nx.indexed_put(x, Nx.new_axis(at, 1), ones), Nx.indexed_add(x, Nx.new_axis(at, 1), ones)}
    end

    split = %{0 => :d}
    mesh = NxBridge.mesh(d: 2)

    compiled =
      NxBridge.jit(fun, mesh: mesh, input_shardings: [split, %{}], output_shardings: split)

    x = Enum.to_list(0..11)

    for i <- [-(2 ** 63), -1, 6, 12, 2 ** 32 + 3, 2 ** 63 - 1] do
      {start, put, read} = List.to_tuple(for last <- [4, 10, 11], do: i |> max(0) |> min(last))
      hit = &(&1 in [1, i])

      assert compiled.(Nx.tensor(x), Nx.tensor(i, type: :s64))
             |> Tuple.to_list()
             |> Enum.map(&Nx.to_list/1) == [
               Enum.slice(x, start, 8),
               for(n <- x, do: if(n in [put, put + 1], do: -1, else: n)),
               [read, 1],
               [read, 1],
               [read, 1],
               for(n <- x, do: if(hit.(n), do: -1, else: n)),
               for(n <- x, do: if(hit.(n), do: n - 1, else: n))
             ]
    end
  end

  for type <- [:bf16, :f16], devices <- [1, 8] do
    test "#{type} is added up in f32 on #{devices} devices" do
      ones = Nx.broadcast(Nx.tensor(1, type: unquote(type)), {8192})
      mesh = NxBridge.mesh(d: unquote(devices))
      sums = NxBridge.jit_apply(&sums/1, [NxBridge.shard(ones, mesh, %{0 => :d})])
      assert for({name, sum} <- sums, Nx.to_flat_list(sum) != [8192], do: {name, sum}) == []
    end
  end

  defp sums(x) do
    {zero, firsts} = {Nx.multiply(x[0..0], 0), Nx.broadcast(0, {8192})}
    {matrix, signal} = {Nx.tile(x, [8, 1]), Nx.reshape(x, {1, 1, 8192})}

    %{
      indexed_add: Nx.indexed_add(zero, Nx.new_axis(firsts, 1), x),
      embedding: Nx.Defn.grad(zero, &Nx.dot(Nx.take(&1, firsts), x)),
      broadcast: Nx.Defn.grad(zero, &Nx.dot(Nx.broadcast(&1, x), x)),
      sum: Nx.sum(x),
      reduce: Nx.reduce(x, zero[0], &Nx.add/2),
      cumulative: Nx.cumulative_sum(x)[-1],
      window: Nx.window_sum(x, {8192}),
      vectors: Nx.dot(x, x),
      matrix_vector: Nx.dot(matrix, x)[3],
      matrices: Nx.dot(matrix, [1], matrix, [1])[3][5],
      conv: Nx.conv(signal, signal)
    }
  end

  test "narrow floats are added up in f32 between devices" do
    mesh = NxBridge.mesh(d: 8)
    split = %{0 => :d}
    region = &{Collective.all_reduce(&1, :d), Collective.reduce_scatter(Nx.tile(&1, [8]), :d)}

    for {type, large} <- [bf16: 256, f16: 2048] do
      x = Nx.tensor([large, 1, 1, 1, 1, 1, 1, 0], type: type)
      fun = &NxBridge.shard_map(region, [&1], mesh: mesh, in: [split], out: split)

      for sums <- Tuple.to_list(NxBridge.jit_apply(fun, [x], mesh: mesh)),
          do: assert(Enum.uniq(Nx.to_list(sums)) == [large + 6])
    end
  end

  test "every decomposition returns from a matrix that is not finite" do
    fun = fn a ->
      {u, s, _} = Nx.LinAlg.svd(a)

      %{
        svd: s,
        eigh: elem(Nx.LinAlg.eigh(a), 0),
        others:
          {u, Nx.LinAlg.qr(a), Nx.LinAlg.lu(a), Nx.LinAlg.cholesky(a), Nx.LinAlg.solve(a, a),
           Nx.LinAlg.pinv(a[0]), Nx.LinAlg.matrix_rank(a[0]),
           Nx.LinAlg.least_squares(a[0], a[1][0])}
      }
    end

    for bad <- [:infinity, :neg_infinity, :nan] do
      rows = &[[&1, 2, 2], [2, 2, 2], [2, 2, 2]]
      found = NxBridge.jit_apply(fun, [Nx.tensor([rows.(bad), rows.(2)], type: :f32)])
      expected = Nx.tensor([[:nan, :nan, :nan], [6, 0, 0]], type: :f32)
      assert_agrees({found.svd, found.eigh}, {expected, expected})
    end
  end

  test "a complex number has a cube root" do
    numbers = [Complex.new(-8, 0), Complex.new(3, -4), Complex.new(0, 0), Complex.new(0, 27)]
    assert_compiles_alike(&Nx.cbrt/1, [Nx.tensor(numbers)])
  end
end
