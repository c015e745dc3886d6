# An MLP, a CNN and an LSTM, trained by Axon.Loop and Polaris. Only the first two lines of code
# know of NxBridge. Needs Axon.
#
#     cd elixir_client && MIX_ENV=test mix run ../examples/axon_models.exs

Nx.default_backend(NxBridge.Backend)
Nx.Defn.default_options(compiler: NxBridge)

# Noisy 6×6 pictures of one bar. The label says whether it lies or stands.
pictures =
  Nx.Defn.jit(fn key ->
    {labels, key} = Nx.Random.randint(key, 0, 2, shape: {32, 1, 1})
    {places, key} = Nx.Random.randint(key, 0, 6, shape: {32, 1, 1})
    {noise, _key} = Nx.Random.normal(key, 0.0, 0.1, shape: {32, 6, 6})
    standing = Nx.broadcast(labels, noise)
    across = Nx.select(standing, Nx.iota({32, 6, 6}, axis: 2), Nx.iota({32, 6, 6}, axis: 1))
    {Nx.add(Nx.equal(across, places), noise), Nx.equal(Nx.reshape(labels, {32, 1}), Nx.iota({2}))}
  end)

{held_out, batches} = 0..23 |> Enum.map(&pictures.(Nx.Random.key(&1))) |> Enum.split(4)
input = Axon.input("picture", shape: {nil, 6, 6})

features = [
  mlp:
    input
    |> Axon.flatten()
    |> Axon.dense(32, activation: :relu)
    |> Axon.dropout(seed: 1, rate: 0.1),
  cnn:
    input
    |> Axon.reshape({:batch, 6, 6, 1})
    |> Axon.conv(4, kernel_size: 3, padding: :same, use_bias: false)
    |> Axon.batch_norm()
    |> Axon.relu()
    |> Axon.max_pool(kernel_size: 2)
    |> Axon.flatten(),
  lstm: input |> Axon.lstm(8, unroll: :static, seed: 1) |> elem(0) |> Axon.nx(& &1[[.., -1]])
]

models = for {name, layer} <- features, do: {name, Axon.dense(layer, 2, activation: :softmax)}

accuracies =
  for {name, model} <- models do
    optimizer = Polaris.Optimizers.adam(learning_rate: 0.02)

    trained =
      model
      |> Axon.Loop.trainer(:categorical_cross_entropy, optimizer, seed: 0, log: 0)
      |> Axon.Loop.run(batches, Axon.ModelState.empty(), epochs: 10)

    %{0 => %{"accuracy" => accuracy}} =
      model
      |> Axon.Loop.evaluator()
      |> Axon.Loop.metric(:accuracy)
      |> Axon.Loop.run(held_out, trained)

    {name, Nx.to_number(accuracy)}
  end

IO.inspect(accuracies, label: "accuracy on held-out pictures")
