# Runs rows of `scripts/bench models` on NxBridge, as a user of Bumblebee would write them.
# worker.py has the requests that it answers.

defmodule Bench.Ours do
  @moduledoc false

  import Nx.Defn

  def serve(state) do
    with line when is_binary(line) <- IO.gets("") do
      {reply, state} =
        try do
          answer(Jason.decode!(line, keys: :atoms), state)
        catch
          {:unsupported, what} -> {%{unsupported: what}, state}
        end

      :erlang.garbage_collect()
      NxBridge.stats()
      IO.puts("\nreply " <> Jason.encode!(reply))
      serve(state)
    end
  end

  defp answer(%{op: "load"} = request, _state) do
    client = if request.device == "cuda", do: [preallocate: false], else: []
    Application.put_env(:nx_bridge, :clients, default: [platform: :"#{request.device}"] ++ client)

    {loader, opts} =
      case request.weights do
        "bf16" -> {Bumblebee, type: :bf16}
        "s8" -> {NxBridge.Bumblebee, quantize: :s8, progress: false}
        "s4" -> {NxBridge.Bumblebee, quantize: :s4, progress: false}
        _f32 -> {Bumblebee, []}
      end

    opts = if request.model == "minilm", do: [architecture: :base] ++ opts, else: opts
    {:ok, info} = loader.load_model({:local, request.path}, opts)
    info = narrow(info, request.weights)
    NxBridge.await(info.params)
    {%{}, %{info: info, path: request.path, call: nil}}
  end

  defp answer(%{op: "prepare"} = row, state) do
    inputs = row.inputs |> Safetensors.read!() |> Map.new(&input/1)
    Process.delete(:outputs)
    {%{}, %{state | call: call(row, state, NxBridge.await(inputs))}}
  end

  # The last call's outputs are dropped first, as the peers' are. `serve/1` would keep them alive if
  # they were in the state.
  defp answer(%{op: "time", count: count}, %{call: call} = state) do
    Process.delete(:outputs)
    :erlang.garbage_collect()
    NxBridge.stats()

    {microseconds, outputs} =
      :timer.tc(fn -> Enum.reduce(1..count, nil, fn _, _ -> NxBridge.await(call.()) end) end)

    Process.put(:outputs, outputs)
    {%{seconds: microseconds / 1.0e6 / count}, state}
  end

  defp answer(%{op: "save", path: path}, state) do
    widen = &if(Nx.Type.float?(&1.type), do: Nx.as_type(&1, :f32), else: &1)
    outputs = Map.delete(Process.get(:outputs), "grads")
    Safetensors.write!(path, Map.new(outputs, fn {name, x} -> {name, widen.(x)} end))
    {%{}, state}
  end

  defp answer(%{op: "device_peak"}, state),
    do: {%{bytes: hd(NxBridge.stats().devices).peak_allocated_bytes}, state}

  defp answer(%{op: "profile", path: path}, state) do
    NxBridge.profile(path, fn -> NxBridge.await(state.call.()) end)
    {%{}, state}
  end

  defp narrow(info, "axon") do
    {model, params} = Axon.Quantization.quantize(info.model, info.params)
    %{info | model: model, params: params}
  end

  defp narrow(info, _type), do: info

  # Bumblebee takes channels last.
  defp input({"pixel_values", x}), do: {"pixel_values", Nx.transpose(x, axes: [0, 2, 3, 1])}
  defp input({"input_features", x}), do: {"input_features", Nx.transpose(x, axes: [0, 2, 1])}
  defp input({name, ids}), do: {name, Nx.as_type(ids, :s32)}

  defp call(%{task: "perplexity"} = row, %{info: info}, inputs) do
    {_init, predict} = Axon.build(info.model)
    loss = compiled(&Nx.reshape(loss(predict.(&1, &2).logits, &2["input_ids"]), {1}), row)

    narrow =
      for type <- [:s8, :s4], do: {to_string(type), NxBridge.quantize(info.params, type: type)}

    fn -> Map.new([{"f32", info.params} | narrow], fn {k, p} -> {k, loss.(p, inputs)} end) end
  end

  defp call(%{task: "generate"} = row, %{info: %{params: params} = info} = state, inputs) do
    {:ok, config} = Bumblebee.load_generation_config({:local, state.path})

    # Bumblebee counts a decoder's prompt among the new tokens, but for its first.
    count = row.new_tokens + if(ids = inputs["decoder_input_ids"], do: Nx.size(ids) - 1, else: 0)

    config =
      Bumblebee.configure(config,
        max_new_tokens: count,
        forced_token_ids: [],
        suppressed_token_ids: List.wrap(config.eos_token_id)
      )

    generate =
      compiled(Bumblebee.Text.Generation.build_generate(info.model, info.spec, config), row)

    inputs = Map.put(inputs, "seed", Nx.s64([0]))
    fn -> %{"tokens" => generate.(params, inputs).token_ids} end
  end

  defp call(%{task: "dropout"} = row, %{info: info}, inputs) do
    {init, predict} = Axon.build(info.model, mode: :train)
    params = init.(inputs, info.params)
    fun = compiled(&outputs(row.task, predict, &1, &2), row)
    fn -> fun.(params, inputs) end
  end

  defp call(row, %{info: %{params: params, model: model}}, inputs) do
    {_init, predict} = Axon.build(model)
    fun = compiled(&outputs(row.task, predict, &1, &2), row)
    fn -> fun.(params, inputs) end
  end

  defp outputs("forward", predict, params, inputs),
    do: %{"logits" => predict.(params, inputs).logits[[.., -1]]}

  defp outputs("classify", predict, params, inputs),
    do: %{"logits" => predict.(params, inputs).logits}

  defp outputs("embed", predict, params, inputs),
    do: %{"hidden" => predict.(params, inputs).hidden_state}

  defp outputs("dropout", predict, params, inputs) do
    hidden = &predict.(Axon.ModelState.update(params, &1), inputs).prediction.hidden_state

    %{
      "grads" => grad(Axon.ModelState.trainable_parameters(params), &Nx.mean(Nx.sin(hidden.(&1))))
    }
  end

  defp outputs("gradient", predict, params, inputs) do
    {loss, grads} =
      value_and_grad(params.data, fn data ->
        loss(predict.(%{params | data: data}, inputs).logits, inputs["input_ids"])
      end)

    %{
      "loss" => Nx.reshape(loss, {1}),
      "first_query" => grads["decoder.blocks.0.self_attention.query"]["kernel"],
      "last_norm" => grads["output_norm"]["weight"],
      "grads" => grads
    }
  end

  defnp loss(logits, ids) do
    log_probs = Axon.Activations.log_softmax(logits[[.., 0..-2//1]])
    -Nx.mean(Nx.take_along_axis(log_probs, Nx.new_axis(ids[[.., 1..-1//1]], -1), axis: -1))
  end

  defp compiled(fun, row) do
    opts = if row.optimize, do: [], else: [optimize: false]
    opts = if row.memory_limit, do: [memory_limit: row.memory_limit] ++ opts, else: opts
    NxBridge.jit(fun, opts)
  rescue
    error in ArgumentError -> throw({:unsupported, error.message |> String.split(": ") |> hd()})
  end
end

Logger.configure(level: :error)
Nx.global_default_backend(NxBridge.Backend)
Nx.Defn.global_default_options(compiler: NxBridge)
Bench.Ours.serve(nil)
