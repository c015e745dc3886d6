# A mixture-of-experts layer and its gradient. Each of four devices holds a quarter of the tokens
# and two of the eight experts; all_to_all takes each token to its expert, and the answer back.
#
#     cd elixir_client && NX_BRIDGE_DEVICES=4 mix run ../examples/mixture_of_experts.exs

defmodule Examples.MixtureOfExperts do
  import Nx.Defn
  import NxBridge.Collective

  @experts 8

  # How many tokens one device may send to one expert. This is all of them, so none is dropped;
  # a large model would use a little over tokens / experts.
  @capacity 8

  defn init(key) do
    {router, key} = Nx.Random.normal(key, shape: {16, @experts})
    {up, key} = Nx.Random.normal(key, 0.0, 0.3, shape: {@experts, 16, 32})
    {down, key} = Nx.Random.normal(key, 0.0, 0.3, shape: {@experts, 32, 16})
    {tokens, _key} = Nx.Random.normal(key, shape: {32, 16})
    {%{router: router, up: up, down: down}, tokens}
  end

  # Each token's expert, one-hot, and the router's confidence in it.
  defnp route(params, tokens) do
    scores = Nx.exp(Nx.dot(tokens, params.router))
    chosen = Nx.argmax(scores, axis: 1, keep_axis: true) == Nx.iota({1, @experts})
    {chosen, Nx.sum(scores * chosen, axes: [1]) / Nx.sum(scores, axes: [1])}
  end

  # Takes and gives {expert, token, feature}.
  defnp experts(params, tokens) do
    tokens
    |> Nx.dot([2], [0], params.up, [1], [0])
    |> Nx.tanh()
    |> Nx.dot([2], [0], params.down, [1], [0])
  end

  defn parallel(params, tokens) do
    split = %{0 => [:expert]}
    specs = %{router: %{}, up: split, down: split}
    NxBridge.shard_map(&on_device/2, [params, tokens], in: [specs, split], out: split)
  end

  defnp on_device(params, tokens) do
    {chosen, confidence} = route(params, tokens)

    # {token, expert, slot}: the place of each token in its expert's queue.
    place = Nx.cumulative_sum(Nx.as_type(chosen, :s32), axis: 0) * chosen
    slots = Nx.new_axis(place, 2) == Nx.iota({1, 1, @capacity}) + 1

    queues = Nx.dot(slots, [0], tokens, [0])
    received = all_to_all(queues, :expert, split_axis: 0, concat_axis: 1)
    answers = all_to_all(experts(params, received), :expert, split_axis: 1, concat_axis: 0)
    Nx.dot(slots, [1, 2], answers, [0, 1]) * Nx.new_axis(confidence, 1)
  end

  # On one device: every expert sees every token, and each token keeps one answer.
  defn dense(params, tokens) do
    {chosen, confidence} = route(params, tokens)
    answers = experts(params, Nx.tile(tokens, [@experts, 1, 1]))
    Nx.sum(answers * Nx.new_axis(Nx.transpose(chosen), 2), axes: [0]) * Nx.new_axis(confidence, 1)
  end

  defn loss_and_grads(layer, params, tokens) do
    value_and_grad({params, tokens}, fn {params, tokens} ->
      Nx.mean(layer.(params, tokens) ** 2)
    end)
  end
end

alias Examples.MixtureOfExperts, as: Layer

{params, tokens} = NxBridge.jit_apply(&Layer.init/1, [Nx.Random.key(0)])
run = &NxBridge.jit_apply(fn p, t -> Layer.loss_and_grads(&1, p, t) end, [params, tokens], &2)

{loss, {grads, _}} = parallel = run.(&Layer.parallel/2, mesh: NxBridge.mesh(expert: 4))
{reference_loss, {reference_grads, _}} = reference = run.(&Layer.dense/2, [])

gap = grads.up |> Nx.subtract(reference_grads.up) |> Nx.abs() |> Nx.reduce_max()
IO.puts("loss: #{Nx.to_number(loss)} on four devices, #{Nx.to_number(reference_loss)} on one")
IO.puts("experts' gradient: #{inspect(NxBridge.sharding(grads.up))}")
IO.puts("largest difference from one device: #{Nx.to_number(gap)}")
{parallel, reference}
