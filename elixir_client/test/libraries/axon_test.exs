defmodule NxBridge.Libraries.AxonTest do
  use ExUnit.Case

  import NxBridge.Agreement
  import NxBridge.Examples

  @moduletag :axon
  @compile {:no_warn_undefined, [Axon, Axon.Loop, Axon.ModelState, Polaris.Optimizers]}

  setup_all do: run_example("axon_models.exs")

  for name <- [:mlp, :cnn, :lstm] do
    test "the #{name} learns", %{accuracies: accuracies} do
      assert accuracies[unquote(name)] > 0.9
    end

    test "the #{name} takes the evaluator's steps", context do
      assert_same_steps(context.models[unquote(name)], context.batches)
    end
  end

  test "an LSTM that loops takes the evaluator's steps", context do
    context.input
    |> Axon.lstm(2, unroll: :dynamic, seed: 1)
    |> elem(0)
    |> Axon.nx(& &1[[.., -1]])
    |> Axon.softmax()
    |> assert_same_steps(context.batches)
  end

  defp assert_same_steps(model, batches) do
    batches =
      for {x, y} <- Enum.take(batches, 2),
          do: Nx.backend_copy({x[0..3], y[0..3]}, Nx.BinaryBackend)

    optimizer = Polaris.Optimizers.sgd(learning_rate: 0.5, momentum: 0.9)
    loop = Axon.Loop.trainer(model, :categorical_cross_entropy, optimizer, seed: 0, log: 0)
    train = &Axon.Loop.run(loop, batches, Axon.ModelState.empty(), compiler: &1)
    assert_agrees(train.(NxBridge), train.(Nx.Defn.Evaluator))
  end
end
