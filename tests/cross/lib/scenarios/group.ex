defmodule Cross.Group do
  @moduledoc false
  # What is particular to a group: here two hosts with two devices each.

  use Cross.Scenario

  alias Cross.Programs
  alias NxBridge.Link
  alias NxBridge.Link.{Client, Tensors}

  @mesh %{axes: [[:a, 2], [:b, 2]], devices: [3, 0, 1, 2]}

  scenario "tensors come back whole or in part from every layout" do
    link = link()
    numbers = Enum.to_list(1..96)

    for spec <- [
          [[], [], []],
          [[:a], [], [:b]],
          [[], [:b, :a], []],
          [[:b], [:a], []],
          [[], [], [:b]]
        ] do
      handle = Tensors.put!(link, [:s32, [4, 4, 6]], %{mesh: @mesh, spec: spec}, pack(numbers))

      for count <- [1, 4, 25, 95, 96],
          do: assert(read(link, handle, count) == Enum.take(numbers, count))
    end
  end

  scenario "a client must list every host, and wait for the one before it" do
    [first, second] = hosts = Application.fetch_env!(:nx_bridge, :clients)[:cross][:connect]
    link()
    assert failure(fn -> connect(connect: first) end).message =~ "one of a group of 2"
    assert failure(fn -> connect(connect: hosts) end).message =~ "one client at a time"

    Client.stop(:cross)
    next = connect(connect: [second, first])

    assert read(next, put(next, [1, 2, 3, 4], %{mesh: @mesh, spec: [[:a, :b]]}), 4) == [
             1,
             2,
             3,
             4
           ]

    Client.stop(:other)
  end

  @doc "For pytest, which counts the bytes."
  def round_trip do
    link = link()
    data = :crypto.strong_rand_bytes(4_000_000)
    assert read_binary(link, put(link, data, %{mesh: @mesh, spec: [[:a, :b]]}), 1_000_000) == data
  end

  @doc "For pytest, which looks in the disk cache."
  def compile_slowly, do: compile(link(), Programs.chain(1000))

  @doc "For pytest, which then kills a host."
  def wait_for_ever do
    link = link()

    {endless, x} =
      {compile(link, Programs.endless()), Tensors.put!(link, [:s32, []], 0, pack([1]))}

    calls = [
      fn -> run_aside(link, endless, [x], timeout: 60_000) end,
      fn -> read(link, run(link, endless, [x])) end
    ]

    callers = for call <- calls, do: Task.async(fn -> failure(call) end)
    for {_task, result} <- Task.yield_many(callers, 500), do: assert(result == nil)
    IO.puts("\nwaiting")
    for error <- Task.await_many(callers, 15_000), do: assert(error.reason == :disconnected)
    failure(fn -> Link.fetch!(:cross) end)
  end
end
