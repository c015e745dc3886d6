defmodule NxBridge.Passes.AttentionTest do
  use ExUnit.Case, async: true

  import NxBridge.Rewrites

  @min -3.4028234663852886e38

  defp softmax(x), do: x |> Nx.subtract(reduce(x, :reduce_max)) |> Nx.exp() |> normalize()
  defp normalize(e), do: Nx.divide(e, reduce(e, :sum))
  defp reduce(x, op, axis \\ -1), do: apply(Nx, op, [x, [axes: [axis], keep_axes: true]])
  defp scores(q, k), do: q |> Nx.dot([3], [0, 1], k, [3], [0, 1]) |> Nx.divide(Nx.sqrt(8))
  defp weigh(weights, v), do: Nx.dot(weights, [3], [0, 1], v, [2], [0, 1])

  # How far each key is behind each query.
  defp distance(scores) do
    {_batch, _heads, rows, keys} = Nx.shape(scores)
    Nx.subtract(Nx.iota({rows, 1}), Nx.iota({1, keys}))
  end

  defp masked(:none, s, _extra), do: s
  defp masked(:bias, s, extra), do: Nx.add(s, extra.bias)

  defp masked(:causal, s, _extra),
    do: Nx.select(Nx.broadcast(Nx.less(distance(s), 0), s), :neg_infinity, s)

  # The first queries of the padded row see no key, and so attend to all alike.
  defp masked(:padded, s, extra) do
    visible = Nx.logical_and(extra.keep, Nx.greater_equal(distance(s), 0))
    Nx.add(s, Nx.select(visible, 0.0, @min))
  end

  defp masked(:window, s, extra) do
    hidden = Nx.logical_or(Nx.greater(distance(s), 3), Nx.less(distance(s), -2))
    hidden = Nx.logical_or(hidden, Nx.equal(extra.keep, 0))
    Nx.select(Nx.broadcast(hidden, s), -1.0e9, s)
  end

  defp masked(:relative, s, extra) do
    visible = Nx.broadcast(Nx.less_equal(0, distance(s)), Nx.shape(s[0]))
    Nx.add(s, Nx.select(visible, Nx.multiply(extra.bias, Nx.sin(distance(s))), @min))
  end

  defp masked(:triangle, s, _extra) do
    {_batch, _heads, rows, keys} = Nx.shape(s)
    Nx.add(s, Nx.multiply(Nx.subtract(1, Nx.tri(rows, keys)), -1.0e4))
  end

  defp inputs(rows, keys, type \\ :f32) do
    keep = Nx.s32([[0], [div(keys, 3)]]) |> Nx.less_equal(Nx.iota({keys}))
    tensors = [q: {2, 2, rows, 8}, k: {2, 2, keys, 8}, v: {2, 2, keys, 5}, bias: {2, 1, keys}]

    [
      Map.new(tensors, fn {name, shape} -> {name, wave(shape, type, name)} end),
      Nx.reshape(keep, {2, 1, 1, keys})
    ]
  end

  defp attend(kind, x, keep),
    do: kind |> masked(scores(x.q, x.k), Map.put(x, :keep, keep)) |> softmax() |> weigh(x.v)

  defp trained(fun), do: fn x, keep -> Nx.Defn.value_and_grad(x, &fun.(&1, keep), &loss/1) end
  defp loss(out), do: out |> Nx.sin() |> Nx.sum()

  for kind <- [:none, :bias, :causal, :padded, :window, :relative, :triangle] do
    test "with the mask #{kind}, it and its gradients are the evaluator's" do
      fun = trained(&attend(unquote(kind), &1, &2))
      assert %{attention: 1, attention_gradient: 1} = against_evaluator(fun, inputs(7, 9))
    end
  end

  for {kind, opts} <- [window: [mesh: [data: 2]], relative: [], padded: [mesh: [data: 2]]] do
    test "with the mask #{kind} and #{inspect(opts)}, ragged blocks change nothing" do
      fun = trained(&attend(unquote(kind), &1, &2))
      assert %{attention: 1} = against_plain(fun, inputs(610, 1100), unquote(opts))
    end
  end

  defp uniform(weights, keep, opts \\ []) do
    key = Nx.Random.key(Nx.as_type(Nx.sum(keep), :s64))
    opts = Keyword.merge([shape: Nx.shape(weights), type: Nx.type(weights)], opts)
    Nx.Random.uniform_split(key, 0, 1, opts)
  end

  defp thinned(:dropout, w, keep),
    do: Nx.select(Nx.less(uniform(w, keep), 0.7), Nx.divide(w, 0.7), 0.0)

  defp thinned(:multiplied_dropout, w, keep),
    do: w |> Nx.multiply(Nx.greater(uniform(w, keep, type: :bf16), 0.25)) |> Nx.divide(0.75)

  defp thinned(:inverted_dropout, w, keep),
    do: Nx.select(Nx.less_equal(uniform(w, keep, type: :f16), 0.25), 0.0, w)

  defp thinned(:head_mask, w, keep),
    do: Nx.multiply(w, Nx.add(Nx.iota({2, 1, 1}), Nx.mean(keep)))

  defp thinned(:both, w, keep), do: thinned(:dropout, thinned(:head_mask, w, keep), keep)

  defp thinned(:shared_noise, w, keep),
    do: Nx.multiply(w, Nx.less(uniform(w, keep, shape: Tuple.delete_at(w.shape, 0)), 0.7))

  defp thinned(:by_weight, w, _keep), do: Nx.select(Nx.greater(w, 0.1), w, 0.0)
  defp thinned(:by_key, w, keep), do: Nx.multiply(w, keep)

  defp thinning(how, kind) do
    trained(fn x, keep ->
      weights = kind |> masked(scores(x.q, x.k), Map.put(x, :keep, keep)) |> softmax()
      weigh(thinned(how, weights, keep), x.v)
    end)
  end

  for {how, kind} <- [
        dropout: :padded,
        multiplied_dropout: :window,
        inverted_dropout: :bias,
        head_mask: :causal,
        both: :padded
      ] do
    test "with #{how} after the softmax, it and its gradients are the evaluator's" do
      fun = thinning(unquote(how), unquote(kind))
      assert %{attention: 1, attention_gradient: 1} = against_evaluator(fun, inputs(7, 9))
    end
  end

  for opts <- [[], [mesh: [data: 2], input_shardings: [%{0 => :data}, %{0 => :data}]]] do
    test "with #{inspect(opts)}, ragged blocks drop the weights that Nx drops" do
      fun = thinning(:dropout, :padded)
      assert %{attention: 1} = against_plain(fun, inputs(610, 1100), unquote(Macro.escape(opts)))
    end
  end

  test "dropout of an odd number of weights is the evaluator's" do
    [x, keep] = inputs(5, 9)
    x = Map.new(x, fn {name, tensor} -> {name, tensor[[0..0, 0..0]]} end)
    assert %{attention: 1} = against_evaluator(thinning(:dropout, :none), [x, keep])
  end

  test "any other change to the weights leaves them whole" do
    for how <- [:shared_noise, :by_weight, :by_key],
        do: refute(against_evaluator(thinning(how, :none), inputs(4, 6))[:attention])
  end

  test "in f64, and with queries that share keys along an axis of their own" do
    fun =
      trained(fn x, _keep ->
        weights = x.q |> Nx.dot([3], [0], x.k[[.., 0]], [2], [0]) |> softmax()
        Nx.dot(x.v[[.., 0]], [1], [0], weights, [3], [0])
      end)

    assert %{attention: 1} = against_evaluator(fun, inputs(3, 4, :f64))
  end

  test "heads are shared only if keys and values repeat each one side by side" do
    adjacent = &(&1 |> Nx.new_axis(2) |> Nx.tile([1, 1, 2, 1, 1]) |> Nx.flatten(axes: [1, 2]))
    tiled = &Nx.tile(&1, [1, 2, 1, 1])

    for {keys, values, count} <- [
          {adjacent, adjacent, 1},
          {adjacent, tiled, nil},
          {tiled, tiled, nil}
        ] do
      fun = fn x, _keep ->
        tiled.(x.q) |> scores(keys.(x.k)) |> softmax() |> weigh(values.(x.v))
      end

      rewrites = against_evaluator(fun, inputs(3, 5))
      assert {rewrites.attention, rewrites[:shared_heads]} == {1, count}
    end
  end

  test "near misses are left alone" do
    fun = fn x, _keep ->
      s = scores(x.q, x.k)
      [down, shifted, returned] = for n <- 1..3, do: Nx.exp(Nx.multiply(s, n))

      {weigh(Nx.divide(down, reduce(down, :sum, 2)), x.v),
       weigh(Nx.divide(shifted, Nx.add(reduce(shifted, :sum), 1)), x.v),
       weigh(normalize(returned), x.v), normalize(returned), weigh(Nx.pow(softmax(s), 2), x.v)}
    end

    refute against_evaluator(fun, inputs(4, 4))[:attention]
  end

  test "memory grows with the sequence, not with its square, in training too" do
    for fun <- [trained(&attend(:padded, &1, &2)), thinning(:both, :padded)] do
      [short, long] =
        for length <- [2048, 8192] do
          x = Map.new([:q, :k, :v], &{&1, Nx.template({1, 2, length, 8}, :f32)})
          NxBridge.explain(fun, [x, Nx.template({1, 1, 1, length}, :u8)]).memory.temporaries
        end

      assert long < 5 * short
    end
  end

  test "on a mesh it stays split by batch and by head" do
    x = Map.new([:q, :k, :v], &{&1, Nx.template({2, 2, 1100, 8}, :f32)})
    spec = %{0 => :data, 1 => :model}
    opts = [mesh: [data: 2, model: 2], input_shardings: [spec], output_shardings: spec]
    explanation = NxBridge.explain(&attend(:causal, &1, nil), [x], opts)
    assert explanation.rewrites.attention == 1
    assert Enum.all?(explanation.collectives, &(&1.bytes <= 4))
  end
end
