defmodule NxBridge.Link.Group.Blocks do
  @moduledoc false
  # Cuts a tensor's data into the blocks that each host holds, and joins them again. Blocks are
  # numbered in row-major order. The data is a sequence of equal runs, each within one block.

  @doc "For each of `count` hosts, the blocks of its devices: once each, in order."
  @spec cut(binary(), [pos_integer()], map(), tuple(), pos_integer()) :: [iodata()]
  def cut(data, shape, %{mesh: mesh, spec: spec}, places, count) do
    sizes = Map.new(mesh.axes, &List.to_tuple/1)
    parts = for names <- spec, do: Enum.product(Enum.map(names, &sizes[&1]))
    {_elements, runs, axes} = runs(shape, Enum.zip_with(shape, parts, &div/2))
    bytes = div(byte_size(data), runs)

    blocks =
      Enum.group_by(
        0..(runs - 1),
        &elem(locate(&1, axes), 0),
        &binary_part(data, &1 * bytes, bytes)
      )

    held =
      for {device, position} <- Enum.with_index(mesh.devices), device < tuple_size(places) do
        at = coordinates(position, mesh.axes)
        {elem(places, device), Enum.reduce(List.flatten(spec), 0, &(&2 * sizes[&1] + at[&1]))}
      end

    held = held |> Enum.uniq() |> Enum.sort()
    for host <- 0..(count - 1), do: for({^host, number} <- held, do: blocks[number])
  end

  @doc "The first `limit` elements from replies to `read_blocks`, or `:error` if some are missing."
  @spec join([{map(), binary()}], non_neg_integer() | nil) :: {:ok, binary()} | :error
  def join([{%{"shape" => shape, "block" => block, "width" => width}, _} | _] = replies, limit) do
    blocks = replies |> Enum.flat_map(&unpack/1) |> Map.new()
    {elements, runs, axes} = runs(shape, block)
    {bytes, total} = {width * elements, width * min(limit || runs * elements, runs * elements)}

    parts =
      for start <- 0..(total - 1)//max(bytes, 1) do
        {number, offset} = locate(div(start, bytes), axes)
        if data = blocks[number], do: binary_part(data, offset * bytes, min(bytes, total - start))
      end

    cond do
      nil in parts -> :error
      match?([_], parts) -> {:ok, hd(parts)}
      true -> {:ok, IO.iodata_to_binary(parts)}
    end
  end

  defp unpack({%{"blocks" => blocks}, payload}) do
    {blocks, _end} =
      Enum.map_reduce(blocks, 0, fn [number, size], at ->
        {{number, binary_part(payload, at, size)}, at + size}
      end)

    blocks
  end

  # The elements in a run, the number of runs, and `{size, block size}` in runs, last axis first.
  defp runs(shape, block) do
    {whole, split} =
      shape |> Enum.zip(block) |> Enum.reverse() |> Enum.split_while(fn {a, b} -> a == b end)

    inner = Enum.product(for {size, _} <- whole, do: size)

    case split do
      [] ->
        {inner, 1, []}

      [{size, part} | outer] ->
        axes = [{div(size, part), 1} | outer]
        {inner * part, Enum.product(for {size, _} <- axes, do: size), axes}
    end
  end

  # A run's block, and its position there.
  defp locate(_run, []), do: {0, 0}

  defp locate(run, [{size, part} | outer]) do
    {number, offset} = locate(div(run, size), outer)
    at = rem(run, size)
    {number * div(size, part) + div(at, part), offset * part + rem(at, part)}
  end

  defp coordinates(position, axes) do
    {at, _zero} =
      List.foldr(axes, {%{}, position}, fn [name, size], {at, rest} ->
        {Map.put(at, name, rem(rest, size)), div(rest, size)}
      end)

    at
  end
end
