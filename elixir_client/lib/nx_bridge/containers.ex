defmodule NxBridge.Containers do
  @moduledoc false
  # `Nx.Defn.Composite.traverse/2` sorts every map, which takes most of a cached call's time when
  # there are hundreds of tensors.

  @doc "Replaces each tensor of a container, in no particular order."
  @spec map(Nx.Container.t(), (Nx.Tensor.t() -> term())) :: term()
  def map(%Nx.Tensor{} = tensor, fun), do: fun.(tensor)
  def map(%_{} = struct, fun), do: Nx.Defn.Composite.traverse(struct, fun)
  def map(%{} = map, fun), do: :maps.map(fn _key, value -> map(value, fun) end, map)

  def map(tuple, fun) when is_tuple(tuple),
    do: List.to_tuple(for item <- Tuple.to_list(tuple), do: map(item, fun))
end
