defmodule NxBridge.Tracing do
  @moduledoc false
  # Marks the traces that NxBridge will compile, and holds their mesh. It is a key of our own
  # because `Nx.Defn.Compiler.current/0` is wrong after a nested call (Nx 0.12 and 0.13).

  alias NxBridge.Mesh

  @spec run(Mesh.t() | nil, (-> result)) :: result when result: term()
  def run(mesh, fun) do
    previous = Process.put(__MODULE__, {:mesh, mesh})

    try do
      fun.()
    after
      if previous, do: Process.put(__MODULE__, previous), else: Process.delete(__MODULE__)
    end
  end

  @spec ours?() :: boolean()
  def ours?, do: Process.get(__MODULE__) != nil

  @doc "The mesh of the call being traced, if it has one."
  @spec mesh() :: Mesh.t() | nil
  def mesh, do: with({:mesh, mesh} <- Process.get(__MODULE__), do: mesh)
end
