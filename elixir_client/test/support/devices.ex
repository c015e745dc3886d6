defmodule NxBridge.Devices do
  @moduledoc false
  # A mesh imitated with plain Nx on one device, as the reference for collectives. Each device's
  # block is a row of the whole tensor, in mesh order.

  @doc "Every collective, as `{name, options}`, for a group of `size` devices."
  def collectives(size) do
    devices = Enum.to_list(0..(size - 1))

    pairs =
      devices |> Enum.shuffle() |> Enum.zip(Enum.shuffle(devices)) |> Enum.take(max(size - 1, 1))

    for(op <- [:sum, :mean, :product, :min, :max], do: {:all_reduce, [op: op]}) ++
      [
        all_gather: [axis: Enum.random(-2..1)],
        reduce_scatter: [axis: 0],
        all_to_all: [split_axis: 0, concat_axis: Enum.random(0..1)],
        permute: [shift: Enum.random(-size..size)],
        permute: [pairs: pairs],
        send_recv: [from: Enum.random(devices), to: Enum.random(devices)],
        broadcast_from: Enum.random(devices)
      ]
  end

  @doc "Applies `fun` to each device's row of `args`, in a region, and stacks its results."
  def on_rows(args, mesh, fun) do
    spec = %{0 => Keyword.keys(mesh.axes)}

    body = fn blocks ->
      rows = Nx.Defn.Composite.traverse(blocks, &Nx.squeeze(&1, axes: [0]))
      Nx.Defn.Composite.traverse(fun.(rows), &Nx.new_axis(&1, 0))
    end

    NxBridge.shard_map(body, [args], mesh: mesh, in: spec, out: spec)
  end

  @doc "What the collective should give, on the rows of `x`."
  def imitate(x, mesh, axes, {name, opts}) do
    mesh
    |> groups(List.wrap(axes))
    |> Enum.flat_map(fn group ->
      Enum.zip(group, exchange(name, Enum.map(group, &x[&1]), opts))
    end)
    |> List.keysort(0)
    |> Enum.map(&elem(&1, 1))
    |> Nx.stack()
  end

  defp groups(mesh, axes) do
    {names, sizes} = Enum.unzip(mesh.axes)

    List.to_tuple(sizes)
    |> Nx.iota(names: names, backend: Nx.BinaryBackend)
    |> Nx.transpose(axes: (names -- axes) ++ axes)
    |> Nx.to_flat_list()
    |> Enum.chunk_every(Enum.product(for axis <- axes, do: mesh.axes[axis]))
  end

  defp exchange(:all_reduce, rows, op: op), do: to_all(rows, reduce(op, rows))
  defp exchange(:all_gather, rows, axis: axis), do: to_all(rows, Nx.concatenate(rows, axis: axis))
  defp exchange(:reduce_scatter, rows, axis: axis), do: split(reduce(:sum, rows), rows, axis)
  defp exchange(:broadcast_from, rows, source), do: to_all(rows, Enum.at(rows, source))

  defp exchange(:all_to_all, rows, split_axis: split, concat_axis: concat),
    do:
      rows
      |> Enum.map(&split(&1, rows, split))
      |> Enum.zip_with(&Nx.concatenate(&1, axis: concat))

  defp exchange(:permute, rows, shift: shift),
    do: Enum.with_index(rows, fn _, i -> Enum.at(rows, Integer.mod(i - shift, length(rows))) end)

  defp exchange(:permute, rows, pairs: pairs) do
    zeros = Nx.broadcast(Nx.tensor(0, type: hd(rows).type), hd(rows))

    for {from, to} <- pairs, reduce: to_all(rows, zeros) do
      received -> List.replace_at(received, to, Enum.at(rows, from))
    end
  end

  defp exchange(:send_recv, rows, from: from, to: to),
    do: List.replace_at(rows, to, Enum.at(rows, from))

  defp reduce(:mean, rows), do: Nx.mean(Nx.stack(rows), axes: [0])
  defp reduce(:min, rows), do: Nx.reduce_min(Nx.stack(rows), axes: [0])
  defp reduce(:max, rows), do: Nx.reduce_max(Nx.stack(rows), axes: [0])
  defp reduce(:sum, rows), do: Enum.reduce(rows, &Nx.add/2)
  defp reduce(:product, rows), do: Enum.reduce(rows, &Nx.multiply/2)
  defp reduce(:and, rows), do: Enum.reduce(rows, &Nx.bitwise_and/2)
  defp reduce(:or, rows), do: Enum.reduce(rows, &Nx.bitwise_or/2)

  defp to_all(rows, tensor), do: Enum.map(rows, fn _ -> tensor end)

  defp split(tensor, rows, axis) do
    size = div(Nx.axis_size(tensor, axis), length(rows))
    Enum.with_index(rows, fn _, i -> Nx.slice_along_axis(tensor, i * size, size, axis: axis) end)
  end

  @doc "Halves from -2 to 2, drawn from the process's seed. Zeros and ties are common."
  def random(shape, type \\ :f32) do
    for(_ <- 1..Tuple.product(shape), do: Enum.random(-4..4) / 2)
    |> Nx.tensor(type: type, backend: Nx.BinaryBackend)
    |> Nx.reshape(shape)
  end

  @doc "A scalar in which every element of a container counts differently, and not linearly."
  def score(container) do
    Nx.Defn.Composite.reduce(container, 0, fn x, total ->
      x |> Nx.add(Nx.iota(x.shape)) |> Nx.sin() |> Nx.sum() |> Nx.add(total)
    end)
  end
end
