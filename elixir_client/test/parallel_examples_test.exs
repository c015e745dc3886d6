defmodule NxBridge.ParallelExamplesTest do
  use ExUnit.Case, async: true

  import NxBridge.{Agreement, Examples}

  test "a four-stage pipeline trains as one device does, each stage holding its own weights" do
    run = run_example("pipeline.exs")
    assert_agrees(run.trained, run.reference, 1.0e-3)
    assert_agrees(Nx.tensor(run.losses), Nx.tensor(run.reference_losses), 1.0e-4)
    assert List.last(run.losses) < hd(run.losses) / 10

    assert Enum.uniq(for shard <- NxBridge.shards(run.trained.kernel), do: shard.shape) == [
             {1, 16, 16}
           ]
  end

  for name <- ["mixture_of_experts", "ring_attention"] do
    test "#{name} gives one device's loss and gradients" do
      run = run_example(unquote(name) <> ".exs")
      assert_agrees(run.parallel, run.reference)
    end
  end
end
