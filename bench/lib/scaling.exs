defmodule Bench.Scaling do
  @moduledoc false
  # How the time grows when the work is ten times as large. Each case returns the function to time.

  import Bench.Comparison, only: [duration: 1, median: 1, seconds: 1]

  def all do
    for {name, size, rounds, prepare} <- [
          {"nodes", 500, 7, &nodes/1},
          {"tensors", 100, 15, &tensors/1},
          {"bytes", 40_000_000, 15, &bytes/1},
          {"live handles", 5_000, 7, &handles/1}
        ] do
      {"Ten times the #{name}, time ratio", {:at_most, 12},
       fn -> growth(prepare, size, rounds) end}
    end
  end

  defp growth(prepare, size, rounds) do
    funs = [prepare.(size), prepare.(10 * size)]
    Enum.each(funs, & &1.())

    # In turns, since the machine's speed drifts. `stats` waits for the last round's frees.
    {small, large} =
      Enum.unzip(
        for _round <- 1..rounds do
          List.to_tuple(
            for fun <- funs, do: :erlang.garbage_collect() && NxBridge.stats() && seconds(fun)
          )
        end
      )

    {median(Enum.zip_with(large, small, &//2)),
     "#{size}: #{duration(median(small))}; #{10 * size}: #{duration(median(large))}"}
  end

  # All that NxBridge does for a graph: tracing, encoding, decoding and lowering.
  defp nodes(count) do
    chain = &Enum.reduce(1..div(count, 2), &1, fn _, x -> x |> Nx.add(&1) |> Nx.tanh() end)
    fn -> NxBridge.to_mlir_module(chain, [Nx.template({8}, :f32)], cache: false) end
  end

  defp tensors(count) do
    args = Map.new(1..count, &{&1, Nx.tensor([&1])})
    negate = NxBridge.jit(&Map.new(&1, fn {key, x} -> {key, Nx.negate(x)} end))
    fn -> NxBridge.await(Enum.reduce(1..10, args, fn _, args -> negate.(args) end)) end
  end

  defp bytes(count) do
    data = :binary.copy(<<0::8000>>, div(count, 1000))
    fn -> data |> Nx.from_binary(:u8) |> Nx.backend_transfer() end
  end

  defp handles(count) do
    x = Nx.tensor([1])
    fn -> NxBridge.await(List.to_tuple(for _ <- 1..count, do: Nx.negate(x))) end
  end
end
