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

  defp value(id, shape), do: [id, :s32, shape]

  defp node(op, inputs, outputs, attrs \\ %{}, graphs \\ []),
    do: [op, inputs, outputs, attrs, graphs, ""]

  defp encode(body), do: ["NXBRIDGE", <<1::32>> | Msgpack.encode(%{body: body})]
end
