# One unchanged Axon.Loop on one device, data-parallel on four, and with FSDP. Needs Axon.
#
#     cd elixir_client && NX_BRIDGE_DEVICES=4 MIX_ENV=test mix run ../examples/axon_parallel.exs

Nx.default_backend(NxBridge.Backend)
Nx.Defn.default_options(compiler: NxBridge)

{teacher, key} = Nx.Random.normal(Nx.Random.key(0), shape: {16, 4})
{inputs, _key} = Nx.Random.normal(key, shape: {512, 16})
batches = for x <- Nx.to_batched(inputs, 64), do: {x, Nx.tanh(Nx.dot(x, teacher))}

loop =
  Axon.input("x", shape: {nil, 16})
  |> Axon.dense(128, activation: :relu, name: "hidden")
  |> Axon.dense(4, name: "output")
  |> Axon.Loop.trainer(:mean_squared_error, Polaris.Optimizers.adam(learning_rate: 0.01),
    seed: 0,
    log: 0
  )

# Keep the optimizer's state as well as the model's, to look at it below.
loop = %{loop | output_transform: & &1.step_state}
train = &Axon.Loop.run(loop, &1, Axon.ModelState.empty(), [epochs: 5] ++ &2)

alone = train.(batches, [])

# Data parallelism: split the batches, and the rest follows.
mesh = NxBridge.mesh(data: 4)
split = NxBridge.shard_stream(batches, mesh, %{0 => :data})
data_parallel = train.(split, [])

# FSDP: also split every kernel. Adam's moments have the same paths, so the rule finds them too.
rules = [{~r/kernel$/, %{0 => :data}}]
fsdp = train.(split, mesh: mesh, rules: rules)

for {name, state} <- ["one device": alone, "data-parallel": data_parallel, FSDP: fsdp] do
  IO.puts("\n#{name}: loss #{Nx.to_number(state.loss)}")
  NxBridge.visualize(state.model_state.data["hidden"]["kernel"])
end
