defmodule Digits do
  @moduledoc """
  The data, the starting weights and the report of train_sharded.exs. This needs no Nx, so an
  array is `{type, shape, bytes}`.
  """

  @hidden 128

  def steps, do: 200

  @doc "The 8×8 digits that scikit-learn ships, as `{images, labels}`. Every sixth is held out."
  def data do
    {test, train} =
      csv_path()
      |> File.read!()
      |> :zlib.gunzip()
      |> String.split()
      |> Enum.map(fn line -> line |> String.split(",") |> Enum.map(&String.to_integer/1) end)
      |> Enum.with_index()
      |> Enum.split_with(fn {_row, index} -> rem(index, 6) == 0 end)

    # An even number of rows, for two data-parallel halves.
    %{train: arrays(Enum.take(train, 1496)), test: arrays(test)}
  end

  defp csv_path do
    python = System.get_env("NX_BRIDGE_PYTHON", "python3")
    script = "from importlib.util import find_spec; print(find_spec('sklearn').origin)"

    case System.cmd(python, ["-c", script], stderr_to_stdout: true) do
      {path, 0} -> path |> Path.dirname() |> Path.join("datasets/data/digits.csv.gz")
      _ -> raise "the digits come from scikit-learn, which #{python} lacks: run scripts/demo"
    end
  end

  defp arrays(rows) do
    pixels = for {row, _} <- rows, pixel <- Enum.take(row, 64), do: pixel / 16
    labels = for {row, _} <- rows, into: <<>>, do: <<List.last(row)>>
    {floats({length(rows), 64}, pixels), {:u8, {length(rows)}, labels}}
  end

  @doc "The kernel and bias of the hidden layer, then those of the output layer."
  def weights do
    :rand.seed(:exsss, 0)

    for shape <- [{64, @hidden}, {@hidden}, {@hidden, 10}, {10}] do
      floats(shape, for(_ <- 1..Tuple.product(shape), do: 0.1 * :rand.normal()))
    end
  end

  defp floats(shape, values),
    do: {:f32, shape, for(value <- values, into: <<>>, do: <<value::float-32-native>>)}

  @doc "Prints a finished run. `sharded` and `single` each have `:losses` and flat `:weights`."
  def report(%{layout: layout, collectives: collectives, sharded: sharded, single: single} = run) do
    IO.puts("Handwritten digits, on a mesh of 2 (data) × 4 (model) devices\n\nLayout")
    names = ["hidden kernel", "hidden bias", "output kernel", "output bias", "images", "labels"]

    for {name, {shape, spec}} <- Enum.zip(names, layout) do
      how = if spec == %{}, do: "replicated", else: "split by #{inspect(spec)}"

      IO.puts(
        "  #{String.pad_trailing(name, 15)}#{String.pad_trailing(inspect(shape), 12)}#{how}"
      )
    end

    IO.puts("\nCollectives in each step")
    for {name, shapes} <- collectives, do: IO.puts("  #{name} of #{shapes}")

    IO.puts("\nLoss")

    for step <- [1, 10, 50, 100, steps()] do
      loss = :erlang.float_to_binary(Enum.at(sharded.losses, step - 1), decimals: 4)
      IO.puts("  step #{String.pad_leading("#{step}", 3)}  #{loss}")
    end

    difference = sharded.weights |> Enum.zip_with(single.weights, &abs(&1 - &2)) |> Enum.max()
    IO.puts("\nTest accuracy: #{Float.round(100 * run.accuracy, 1)}%")
    :io.format("Largest difference from the weights trained on one device: ~.2e~n", [difference])
  end
end
