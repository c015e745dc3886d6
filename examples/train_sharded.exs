# Trains a classifier of handwritten digits on a 2×4 mesh: the batch is split over :data, and the
# hidden layer over :model. Then trains it again on one device, to compare.
#
#     scripts/demo
#     scripts/demo --export    rewrites the programs that digits/without_nx.exs runs

Code.require_file("digits/common.exs", __DIR__)

defmodule Digits.Model do
  import Nx.Defn

  defn logits({w1, b1, w2, b2}, images) do
    hidden = Nx.tanh(Nx.dot(images, w1) + b1)
    Nx.dot(hidden, w2) + b2
  end

  defn loss(weights, {images, labels}) do
    logits = logits(weights, images)
    chosen = Nx.sum(logits * (Nx.new_axis(labels, 1) == Nx.iota({10})), axes: [1])
    Nx.mean(Nx.logsumexp(logits, axes: [1]) - chosen)
  end

  defn step({w1, b1, w2, b2} = weights, batch) do
    {loss, {dw1, db1, dw2, db2}} = value_and_grad(weights, &loss(&1, batch))
    {{w1 - 0.5 * dw1, b1 - 0.5 * db1, w2 - 0.5 * dw2, b2 - 0.5 * db2}, loss}
  end

  defn accuracy(weights, {images, labels}) do
    Nx.mean(Nx.argmax(logits(weights, images), axis: 1) == labels)
  end
end

alias Digits.Model

tensors = fn arrays ->
  for {type, shape, bytes} <- arrays do
    bytes |> Nx.from_binary(type, backend: NxBridge.Backend) |> Nx.reshape(shape)
  end
  |> List.to_tuple()
end

data = Digits.data()
weights = tensors.(Digits.weights())
batch = tensors.(Tuple.to_list(data.train))
test = tensors.(Tuple.to_list(data.test))

# This is all that the model needs to run on eight devices.
mesh = NxBridge.mesh(data: 2, model: 4)
weight_specs = {%{1 => [:model]}, %{0 => [:model]}, %{0 => [:model]}, %{}}
batch_spec = %{0 => [:data]}
on_mesh = [mesh: mesh, input_shardings: [weight_specs, batch_spec]]
step_on_mesh = on_mesh ++ [output_shardings: {weight_specs, %{}}]

train = fn weights, batch, opts ->
  step = NxBridge.jit(&Model.step/2, opts)

  {losses, weights} =
    Enum.map_reduce(1..Digits.steps(), weights, fn _, weights ->
      {weights, loss} = step.(weights, batch)
      {loss, weights}
    end)

  flat = weights |> Tuple.to_list() |> Enum.flat_map(&Nx.to_flat_list/1)
  {weights, %{losses: Enum.map(losses, &Nx.to_number/1), weights: flat}}
end

if System.argv() == ["--export"] do
  path = &Path.join(__DIR__, "digits/#{&1}.nxb")
  NxBridge.export(&Model.step/2, [weights, batch], path.("step_sharded"), step_on_mesh)
  NxBridge.export(&Model.step/2, [weights, batch], path.("step_single"))
  NxBridge.export(&Model.accuracy/2, [weights, test], path.("accuracy"), on_mesh)
end

sharded_batch = NxBridge.shard(batch, mesh, batch_spec)
{trained, sharded} = train.(weights, sharded_batch, step_on_mesh)
{_, single} = train.(weights, batch, [])

layout =
  for tensor <- Tuple.to_list(trained) ++ Tuple.to_list(sharded_batch),
      do: {Nx.shape(tensor), NxBridge.sharding(tensor).spec}

explanation = NxBridge.explain(&Model.step/2, [weights, batch], step_on_mesh)

run = %{
  layout: layout,
  collectives: for(collective <- explanation.collectives, do: {collective.op, collective.shapes}),
  accuracy: Nx.to_number(NxBridge.jit_apply(&Model.accuracy/2, [trained, test], on_mesh)),
  sharded: sharded,
  single: single
}

Digits.report(run)
