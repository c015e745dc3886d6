# Causal attention over a sequence that is split across four devices, and its gradient. Each device
# keeps its queries while the keys and values go round a ring, so none holds the whole score matrix.
#
#     cd elixir_client && NX_BRIDGE_DEVICES=4 mix run ../examples/ring_attention.exs

defmodule Examples.RingAttention do
  import Nx.Defn
  import NxBridge.Collective

  @hidden -1.0e30

  defn init(key) do
    {qkv, _key} = Nx.Random.normal(key, shape: {3, 64, 8})
    {qkv[0], qkv[1], qkv[2]}
  end

  defnp scores(q, q_positions, k, k_positions) do
    visible = Nx.new_axis(q_positions, 1) >= Nx.new_axis(k_positions, 0)
    Nx.select(visible, Nx.dot(q, [1], k, [1]) / Nx.sqrt(Nx.axis_size(q, 1)), @hidden)
  end

  defn ring({q, k, v}) do
    split = %{0 => [:sequence]}
    NxBridge.shard_map(&on_device/3, [q, k, v], in: split, out: split)
  end

  defnp on_device(q, k, v) do
    rows = Nx.axis_size(q, 0)
    positions = axis_index(:sequence) * rows + Nx.iota({rows})

    softmax =
      {Nx.broadcast(@hidden, {rows, 1}), Nx.broadcast(0.0, {rows, 1}), Nx.broadcast(0.0, v)}

    carry = {{q, positions}, {k, v, positions}, softmax}

    {{_, _, {_peak, total, weighted}}, {}} =
      NxBridge.scan(carry, Nx.iota({axis_size(:sequence)}), &attend/2)

    weighted / total
  end

  # Folds one block of keys into a running softmax, and passes the block on.
  defnp attend({{q, q_positions}, {k, v, k_positions}, {peak, total, weighted}}, _turn) do
    scores = scores(q, q_positions, k, k_positions)
    new_peak = stop_grad(max(peak, Nx.reduce_max(scores, axes: [1], keep_axes: true)))
    {weights, fade} = {Nx.exp(scores - new_peak), Nx.exp(peak - new_peak)}
    total = total * fade + Nx.sum(weights, axes: [1], keep_axes: true)
    softmax = {new_peak, total, weighted * fade + Nx.dot(weights, v)}
    {{{q, q_positions}, permute({k, v, k_positions}, :sequence, shift: 1), softmax}, {}}
  end

  # On one device.
  defn plain({q, k, v}) do
    positions = Nx.iota({Nx.axis_size(q, 0)})
    weights = Nx.exp(scores(q, positions, k, positions))
    Nx.dot(weights, v) / Nx.sum(weights, axes: [1], keep_axes: true)
  end

  defn loss_and_grads(attention, qkv), do: value_and_grad(qkv, &Nx.sum(Nx.sin(attention.(&1))))
end

alias Examples.RingAttention, as: Attention

qkv = NxBridge.jit_apply(&Attention.init/1, [Nx.Random.key(0)])
run = &NxBridge.jit_apply(fn qkv -> Attention.loss_and_grads(&1, qkv) end, [qkv], &2)

{loss, {_, keys, _}} = parallel = run.(&Attention.ring/1, mesh: NxBridge.mesh(sequence: 4))
{reference_loss, {_, reference_keys, _}} = reference = run.(&Attention.plain/1, [])

gap = keys |> Nx.subtract(reference_keys) |> Nx.abs() |> Nx.reduce_max()
IO.puts("loss: #{Nx.to_number(loss)} on four devices, #{Nx.to_number(reference_loss)} on one")
IO.puts("keys' gradient: #{inspect(NxBridge.sharding(keys))}")
IO.puts("largest difference from one device: #{Nx.to_number(gap)}")
{parallel, reference}
