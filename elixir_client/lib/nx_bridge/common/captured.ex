defmodule NxBridge.Common.Captured do
  @moduledoc false
  # Lets a cache keep a term without keeping alive the tensors in it, which closures capture. The
  # external form of a handle is a weak reference: see `NxBridge.Link.Memory.Weak`.

  alias NxBridge.Link.Handle

  @doc "The term, or a digest of it if it holds a tensor."
  @spec key(term()) :: term()
  def key(term) do
    if tensors(term) != [],
      do: {__MODULE__, :crypto.hash(:sha256, :erlang.term_to_binary(term, [:deterministic]))},
      else: term
  end

  @doc "The term, or a weak reference to it if it holds a tensor."
  @spec weaken(term()) :: term()
  def weaken(term) do
    if tensors(term) != [],
      do: {__MODULE__, :erlang.term_to_binary(term)},
      else: term
  end

  @doc "What was given to `weaken/1`, or nil if a handle in it has been freed since."
  @spec revive(term()) :: term() | nil
  def revive({__MODULE__, binary}) do
    term = :erlang.binary_to_term(binary)
    if Enum.all?(find(term, Handle, []), &(Handle.state(&1) != :collected)), do: term
  end

  def revive(term), do: term

  @doc "The handles of this node's tensors in a term."
  @spec handles(term()) :: [Handle.t()]
  def handles(term), do: for(%{handle: h} <- tensors(term), node(h.owner) == node(), do: h)

  defp tensors(term), do: find(term, NxBridge.Backend, [])

  # The structs of a module, in a term or in the closures within it.
  defp find(%module{} = struct, module, found), do: [struct | found]
  defp find([head | tail], module, found) when is_atom(head), do: find(tail, module, found)
  defp find([head | tail], module, found), do: find(tail, module, find(head, module, found))

  defp find(tuple, module, found) when is_tuple(tuple),
    do: find(Tuple.to_list(tuple), module, found)

  defp find(map, module, found) when is_map(map),
    do: find(:maps.values(map), module, find(:maps.keys(map), module, found))

  defp find(fun, module, found) when is_function(fun),
    do: find(Function.info(fun, :env), module, found)

  defp find(_other, _module, found), do: found
end
