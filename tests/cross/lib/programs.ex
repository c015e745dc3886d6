defmodule Cross.Programs do
  @moduledoc false
  # Small programs on s32 tensors, written without Nx.

  alias NxBridge.Link.Msgpack

  @doc "`x + y`"
  def add(size) do
    [x, y, sum] = for id <- 0..2, do: value(id, [size])
    encode([[x, y], [node(:add, [0, 1], [sum])], [2]])
  end

  @doc "Gives `x` to Elixir, and returns the answer plus `x`."
  def ask do
    [x, answer, sum] = for id <- 0..2, do: value(id, [1])
    callback = node(:callback, [0], [answer], %{index: 0, name: "ask"})
    encode([[x], [callback, node(:add, [0, 1], [sum])], [2]])
  end

  @doc "Adds `x` to itself `length` times, which is slow to compile."
  def chain(length) do
    nodes = for id <- 1..length, do: node(:add, [id - 1, 0], [value(id, [1])])
    encode([[value(0, [1])], nodes, [length]])
  end

  @doc "Never ends if the scalar `x` is not 0."
  def endless do
    [x, a, b, c, d, sum, y, z] = for id <- 0..7, do: value(id, [])
    graphs = [[[a, b], [], [1]], [[c, d], [node(:add, [3, 4], [sum])], [3, 5]]]
    encode([[x], [node(:while, [0, 0], [y, z], %{}, graphs)], [7]])
  end

  @doc "`size` copies of the vector of one element `x`."
  def fill(size) do
    encode([[value(0, [1])], [node(:broadcast, [0], [value(1, [size])], %{axes: [0]})], [1]])
  end

  defp value(id, shape), do: [id, :s32, shape]

  defp node(op, inputs, outputs, attrs \\ %{}, graphs \\ []),
    do: [op, inputs, outputs, attrs, graphs, ""]

  defp encode(body), do: ["NXBRIDGE", <<1::32>> | Msgpack.encode(%{body: body})]
end
