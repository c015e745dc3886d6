defmodule NxBridge.DemoTest do
  use ExUnit.Case

  import NxBridge.Examples

  setup_all do: %{run: run_example("train_sharded.exs").run}

  test "the sharded model learns what one device learns", %{run: run} do
    assert run.accuracy > 0.95
    assert {{64, 128}, %{1 => [:model]}} in run.layout
    assert Enum.any?(run.collectives, fn {op, _shapes} -> op == :all_reduce end)

    for {a, b} <- Enum.zip(run.sharded.weights, run.single.weights),
        do: assert_in_delta(a, b, 1.0e-4)
  end

  test "the exported programs are current: if not, run scripts/demo --export", %{run: run} do
    exported = run_example("digits/without_nx.exs").run

    assert exported.layout == run.layout
    assert_in_delta exported.accuracy, run.accuracy, 0.01

    for kind <- [:sharded, :single],
        {a, b} <- Enum.zip(exported[kind].losses, run[kind].losses),
        do: assert_in_delta(a, b, 1.0e-4)
  end
end
