# The Elixir half of architectures.py. Outputs are compared with PyTorch's, and the rest with
# `optimize: false`. A difference is the largest, as a share of the largest element.

defmodule Bench.Architectures do
  @moduledoc false

  alias Bumblebee.Text.{Generation, GenerationConfig}
  alias Nx.Defn.Composite

  @tolerance 1.0e-3

  @doc "Prints a model's row, and gives whether all of it agrees."
  @spec check(Path.t()) :: boolean()
  def check(folder) do
    {:ok, %{model: model, params: params} = info} = Bumblebee.load_model({:local, folder})
    {expected, inputs} = Map.pop!(Safetensors.read!(Path.join(folder, "case")), "expected")
    {_init, predict} = Axon.build(model)
    forward = &unpadded(output(predict.(&1, &2)), &2)

    gradient = fn params, inputs ->
      Nx.Defn.grad(params.data, &Nx.mean(Nx.sin(forward.(%{params | data: &1}, inputs))))
    end

    differences = [
      difference(NxBridge.jit_apply(forward, [params, inputs]), unpadded(expected, inputs)),
      unoptimized(gradient, [params, inputs]),
      unoptimized(forward, [NxBridge.quantize(params, type: :s8), inputs]),
      generation(info, inputs)
    ]

    rewrites = NxBridge.explain(forward, [params, inputs]).rewrites

    counts =
      for name <- [:attention, :weight_kernel, :rolled_layers], do: Map.get(rewrites, name, 0)

    cells = for each <- differences, do: each && :io_lib.format("~.2e", [each / 1])
    IO.puts("| #{Enum.join([Path.basename(folder) | counts] ++ cells, " | ")} |")
    Enum.all?(differences, &(&1 == nil or &1 < @tolerance))
  end

  defp output(outputs), do: Map.get(outputs, :logits) || outputs.hidden_state

  # The libraries number the positions of padding differently.
  defp unpadded(output, %{"attention_mask" => mask}),
    do: Nx.multiply(output, Nx.new_axis(mask, -1))

  defp unpadded(output, _inputs), do: output

  defp generation(%{spec: spec} = info, inputs)
       when spec.architecture in [:for_causal_language_modeling, :for_conditional_generation] do
    settings = [max_new_tokens: 9, pad_token_id: 0, bos_token_id: 1, decoder_start_token_id: 2]
    settings = Bumblebee.configure(GenerationConfig, [eos_token_id: 2] ++ settings)
    generate = Generation.build_generate(info.model, spec, settings)

    prompts =
      Map.new(["input_ids", "attention_mask"], &{&1, Nx.reverse(inputs[&1], axes: [1])})
      |> Map.put("seed", Nx.iota({Nx.axis_size(inputs["input_ids"], 0)}, type: :s64))

    unoptimized(&Nx.as_type(generate.(&1, &2).token_ids, :f32), [info.params, prompts])
  end

  defp generation(_info, _inputs), do: nil

  defp unoptimized(fun, args),
    do: difference(NxBridge.jit_apply(fun, args), NxBridge.jit_apply(fun, args, optimize: false))

  defp difference(ours, theirs) do
    [ours, theirs] = for each <- [ours, theirs], do: Composite.flatten_list([each])
    largest(Enum.zip_with(ours, theirs, &Nx.subtract/2)) / largest(theirs)
  end

  # A NaN is an atom, which is larger than any number and cannot be divided.
  defp largest(tensors),
    do: Enum.max(for t <- tensors, do: Nx.to_number(Nx.reduce_max(Nx.abs(t))))
end

[root] = System.argv()
Logger.configure(level: :error)
Nx.global_default_backend(NxBridge.Backend)
Nx.Defn.global_default_options(compiler: NxBridge)

IO.puts("| Model | Attention | Products | Rolled layers | Outputs | Gradient | :s8 | Tokens |")
IO.puts(String.duplicate("|---", 8) <> "|")

agreed =
  for name <- Enum.sort(File.ls!(root)), do: Bench.Architectures.check(Path.join(root, name))

unless Enum.all?(agreed), do: System.halt(1)
