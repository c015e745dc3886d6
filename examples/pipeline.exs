# Trains a network of four stages, each on its own pair of devices, to fit a smooth function.
#
#     cd elixir_client && NX_BRIDGE_DEVICES=8 mix run ../examples/pipeline.exs

defmodule Examples.Pipeline do
  import Nx.Defn

  @stages 4
  @width 16

  defn init(key) do
    {kernel, key} = Nx.Random.normal(key, 0.0, 0.2, shape: {@stages, @width, @width})
    {x, _key} = Nx.Random.normal(key, shape: {64, @width})
    params = %{kernel: kernel, bias: Nx.broadcast(0.0, {@stages, @width})}
    {params, x, x + Nx.sin(Nx.reverse(x, axes: [1]))}
  end

  defn stage(params, x), do: x + Nx.tanh(Nx.dot(x, params.kernel) + params.bias)

  defn pipelined(params, x) do
    NxBridge.pipeline(params, x, &stage/2, axis: :stage, microbatches: 8, batch_axis: :data)
  end

  # The same network on one device.
  def sequential(params, x) do
    Enum.reduce(
      0..(@stages - 1),
      x,
      &stage(%{kernel: params.kernel[&1], bias: params.bias[&1]}, &2)
    )
  end

  defn step(model, params, x, y) do
    {loss, grads} = value_and_grad(params, &Nx.mean((model.(&1, x) - y) ** 2))
    {loss, %{kernel: params.kernel - 0.5 * grads.kernel, bias: params.bias - 0.5 * grads.bias}}
  end

  def train(model, params, x, y) do
    step = NxBridge.jit(&step(model, &1, &2, &3))

    Enum.map_reduce(1..100, params, fn _, params ->
      {loss, params} = step.(params, x, y)
      {Nx.to_number(loss), params}
    end)
  end
end

alias Examples.Pipeline

{params, x, y} = NxBridge.jit_apply(&Pipeline.init/1, [Nx.Random.key(0)])

mesh = NxBridge.mesh(stage: 4, data: 2)
staged = NxBridge.shard(params, mesh, %{0 => [:stage]})
{batch, targets} = NxBridge.shard({x, y}, mesh, %{0 => [:data]})

{losses, trained} = Pipeline.train(&Pipeline.pipelined/2, staged, batch, targets)
{reference_losses, reference} = Pipeline.train(&Pipeline.sequential/2, params, x, y)

IO.puts("kernel: #{inspect(NxBridge.sharding(trained.kernel))}")
IO.puts("pipeline:   loss #{hd(losses)} to #{List.last(losses)}")
IO.puts("one device: loss #{hd(reference_losses)} to #{List.last(reference_losses)}")

IO.puts(
  "same weights: #{Nx.to_number(Nx.all_close(trained.kernel, reference.kernel, atol: 1.0e-3)) == 1}"
)
