defmodule Bench.Models do
  @moduledoc false
  # The benchmark's programs in Nx. bench/models.py has the same ones in JAX.

  import Nx.Defn

  @heads 8

  defn cross_entropy(logits, labels) do
    shifted = logits - stop_grad(Nx.reduce_max(logits, axes: [-1], keep_axes: true))
    log_probs = shifted - Nx.log(Nx.sum(Nx.exp(shifted), axes: [-1], keep_axes: true))
    -Nx.mean(Nx.take_along_axis(log_probs, Nx.new_axis(labels, -1), axis: -1))
  end

  @doc "One step of gradient descent on `model`, a function of parameters and an input."
  def step(model, rate \\ 0.01) do
    fn params, x, labels ->
      {loss, grads} = value_and_grad(params, &cross_entropy(model.(&1, x), labels))
      {zip([params, grads], fn [p, g] -> Nx.subtract(p, Nx.multiply(rate, g)) end), loss}
    end
  end

  defp zip([%Nx.Tensor{} | _] = tensors, fun), do: fun.(tensors)

  defp zip([first | _] = maps, fun),
    do: Map.new(first, fn {key, _} -> {key, zip(Enum.map(maps, & &1[key]), fun)} end)

  defn(mlp(p, x), do: x |> Nx.dot(p.w1) |> relu() |> Nx.dot(p.w2) |> relu() |> Nx.dot(p.w3))

  defn cnn(p, x) do
    x = x |> conv(p.c1) |> relu() |> pool() |> conv(p.c2) |> relu() |> pool()
    x |> Nx.reshape({Nx.axis_size(x, 0), :auto}) |> Nx.dot(p.w)
  end

  defnp conv(x, kernel) do
    Nx.conv(x, kernel,
      padding: :same,
      input_permutation: [0, 3, 1, 2],
      kernel_permutation: [3, 2, 0, 1],
      output_permutation: [0, 3, 1, 2]
    )
  end

  defnp(pool(x), do: Nx.window_max(x, {1, 2, 2, 1}, strides: [1, 2, 2, 1]))
  defnp(relu(x), do: Nx.select(x > 0, x, 0))

  def transformer(p, tokens) do
    blocks = p.blocks |> Enum.sort() |> Enum.map(&elem(&1, 1))
    blocks |> Enum.reduce(Nx.take(p.embed, tokens), &block/2) |> norm() |> Nx.dot(p.head)
  end

  def pipelined(p, tokens, opts) do
    p.blocks
    |> NxBridge.pipeline(Nx.take(p.embed, tokens), &block/2, opts)
    |> norm()
    |> Nx.dot(p.head)
  end

  defn block(p, x) do
    {batch, length, width} = Nx.shape(x)
    h = norm(x)
    {q, k, v} = {heads(Nx.dot(h, p.q)), heads(Nx.dot(h, p.k)), heads(Nx.dot(h, p.v))}
    scores = Nx.dot(q, [3], [0, 1], k, [3], [0, 1]) / Nx.sqrt(width / @heads)
    visible = Nx.broadcast(Nx.iota({length, 1}) >= Nx.iota({1, length}), scores)
    weights = softmax(Nx.select(visible, scores, -1.0e9))
    mixed = Nx.dot(weights, [3], [0, 1], v, [2], [0, 1]) |> Nx.transpose(axes: [0, 2, 1, 3])
    x = x + Nx.dot(Nx.reshape(mixed, {batch, length, width}), p.o)
    x + (x |> norm() |> Nx.dot(p.up) |> relu() |> Nx.dot(p.down))
  end

  defnp heads(x) do
    {batch, length, _width} = Nx.shape(x)
    x |> Nx.reshape({batch, length, @heads, :auto}) |> Nx.transpose(axes: [0, 2, 1, 3])
  end

  defnp softmax(x) do
    e = Nx.exp(x - stop_grad(Nx.reduce_max(x, axes: [-1], keep_axes: true)))
    e / Nx.sum(e, axes: [-1], keep_axes: true)
  end

  defn norm(x) do
    centred = x - Nx.mean(x, axes: [-1], keep_axes: true)
    centred * Nx.rsqrt(Nx.mean(centred * centred, axes: [-1], keep_axes: true) + 1.0e-5)
  end

  def adam({params, m, v}, grads) do
    m = zip([m, grads], fn [m, g] -> decay(m, g, 0.9) end)
    v = zip([v, grads], fn [v, g] -> decay(v, Nx.multiply(g, g), 0.999) end)
    {{zip([params, m, v], fn [p, m, v] -> descend(p, m, v) end), m, v}}
  end

  defnp(decay(average, x, rate), do: rate * average + (1 - rate) * x)
  defnp(descend(p, m, v), do: p - 0.001 * m / (Nx.sqrt(v) + 1.0e-8))

  ## Inputs, the same in every run

  def random(shape, scale \\ 1.0) do
    seed = :erlang.phash2({shape, Process.put(:draws, Process.get(:draws, 0) + 1)})

    {x, _key} =
      Nx.Defn.jit(&Nx.Random.normal(&1, shape: shape), compiler: NxBridge).(Nx.Random.key(seed))

    Nx.multiply(x, scale)
  end

  def labels(shape, classes), do: shape |> Nx.iota() |> Nx.multiply(7919) |> Nx.remainder(classes)

  def weights(shapes) do
    Map.new(shapes, fn {name, shape} ->
      {name, random(shape, :math.sqrt(elem(shape, tuple_size(shape) - 1) / Tuple.product(shape)))}
    end)
  end

  def transformer_args(layers \\ 4, width \\ 128) do
    square = for name <- [:q, :k, :v, :o], do: {name, {width, width}}
    block = square ++ [up: {width, 4 * width}, down: {4 * width, width}]
    blocks = Map.new(1..layers, &{"b#{&1}", weights(block)})
    params = Map.put(weights(embed: {256, width}, head: {width, 256}), :blocks, blocks)
    [params, labels({16, 32}, 256), labels({16, 32}, 251)]
  end

  def stacked(params),
    do: %{
      params
      | blocks: zip(params.blocks |> Enum.sort() |> Enum.map(&elem(&1, 1)), &Nx.stack/1)
    }
end
