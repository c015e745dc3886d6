defmodule NxBridge.Libraries.BumblebeeRewritesTest do
  # Bumblebee's own architectures, with small layers.
  use ExUnit.Case, async: true

  import NxBridge.Rewrites

  @moduletag :bumblebee
  @compile {:no_warn_undefined, [Axon, Axon.ModelState, Bumblebee, Bumblebee.Text.Generation]}
  @compile {:no_warn_undefined, [Axon.Activations, Axon.Quantization]}

  @ids Nx.s32([[0, 0, 5, 9, 3, 7], [4, 8, 1, 2, 6, 5]])
  @inputs %{"input_ids" => @ids, "attention_mask" => Nx.min(@ids, 1)}

  defp model(module, architecture, options) do
    options = [architecture: architecture, vocab_size: 20, hidden_size: 16] ++ options
    built(Bumblebee.configure(module, [intermediate_size: 24] ++ options))
  end

  defp built(%module{} = spec) do
    model = Bumblebee.build_model(spec)
    {init, predict} = Axon.build(model)
    args = [module.input_template(spec), Axon.ModelState.empty()]

    params =
      Nx.Defn.debug_expr_apply(init, args)
      |> Nx.Defn.Composite.traverse(0, &{wave(&1.shape, :f32, &2), &2 + 1})
      |> elem(0)

    {spec, model, predict, params}
  end

  defp generating({spec, model, _predict, params}, inputs \\ @inputs, opts \\ []) do
    options = [max_new_tokens: 5, pad_token_id: 0, decoder_start_token_id: 1]
    config = Bumblebee.configure(Bumblebee.Text.GenerationConfig, options)
    generate = Bumblebee.Text.Generation.build_generate(model, spec, config)
    seed = Nx.broadcast(Nx.s64(0), {Nx.axis_size(inputs["input_ids"], 0)})
    against_plain(generate, [params, Map.put(inputs, "seed", seed)], opts)
  end

  defp llama(blocks \\ 1) do
    options = [num_blocks: blocks, num_attention_heads: 4, num_key_value_heads: 2]
    model(Bumblebee.Text.Llama, :for_causal_language_modeling, options)
  end

  # Its matrices are large enough for our kernels.
  defp wide_llama(blocks) do
    sizes = [vocab_size: 20, hidden_size: 256, intermediate_size: 256, num_blocks: blocks]
    options = [architecture: :for_causal_language_modeling, num_attention_heads: 4] ++ sizes
    {spec, model, predict, params} = built(Bumblebee.configure(Bumblebee.Text.Llama, options))
    {spec, model, predict, NxBridge.jit_apply(&shrunk/1, [params])}
  end

  defp shrunk(params),
    do: Nx.Defn.Composite.traverse(params, &if(Nx.rank(&1) == 2, do: Nx.divide(&1, 16), else: &1))

  defp assert_same_once_packed(fun, args) do
    args = Enum.map(args, &Nx.backend_copy(&1, NxBridge.Backend))
    assert [_one] = Enum.uniq(for _ <- 1..10, do: Nx.to_binary(NxBridge.jit_apply(fun, args)))
  end

  test "Llama generates the same tokens from a cache of shared heads" do
    rewrites = generating(llama())
    assert %{attention: 2, shared_heads: 2, shared_cache: 1, narrowed_product: 1} = rewrites
    assert %{hoisted: 1, normalization_kernel: 6, rotation_kernel: 4} = rewrites
  end

  test "a quantized Llama reads its weights as stored, for the prompt and for each token" do
    quantized = put_elem(llama(), 3, NxBridge.quantize(elem(llama(), 3)))
    assert %{weight_kernel: 16, quantized_rows: 2} = generating(quantized)
  end

  test "a deep Llama compiles one layer for the prompt and one for each token" do
    {_spec, _model, predict, params} = deep = llama(6)
    params = NxBridge.quantize(params)

    assert %{rolled_layers: 12, stacked_cache: _, listed_weights: _, precomputed: _} =
             generating(put_elem(deep, 3, params))

    assert %{rolled_layers: 6} = against_plain(&predict.(&1, &2).logits, [params, @inputs])
  end

  test "a deep Llama in bf16 passes its state from layer to layer once" do
    {spec, _model, _predict, params} = wide_llama(4)
    {_init, predict} = spec |> Bumblebee.build_model(type: :bf16) |> Axon.build()
    args = [Nx.Defn.Composite.traverse(params, &Nx.as_type(&1, :bf16)), @inputs]

    assert %{rolled_layers: 4, widened_carry: 1} =
             against_plain(&predict.(&1, &2).logits, args, tolerance: 0.05)
  end

  test "the layers of Axon.Quantization take their activations and residuals" do
    {_spec, model, _predict, params} = wide_llama(1)
    {model, params} = Axon.Quantization.quantize(model, params)
    {_init, predict} = Axon.build(model)

    # The queries, keys and values are cut into heads, so four products keep their rows.
    assert %{weight_kernel: 7, reshaped_product: 4} =
             against_plain(&predict.(&1, &2).logits, [params, @inputs])
  end

  test "Llama has the same logits and gradients, at padded positions too" do
    {_spec, _model, predict, params} = llama()

    fun = fn params, inputs ->
      logits = &predict.(%{params | data: &1}, inputs).logits
      Nx.Defn.value_and_grad(params.data, logits, &Nx.mean(Nx.sin(&1)))
    end

    # One product for the gradient of each of a layer's seven matrices.
    assert %{attention: 1, attention_gradient: 1, swapped_product: 7} =
             against_plain(fun, [params, @inputs])
  end

  test "a Llama's training step spares zeros and repeats cheap values, if it is large" do
    options = [architecture: :for_causal_language_modeling, vocab_size: 512, hidden_size: 16]
    options = [num_blocks: 3, num_attention_heads: 2, intermediate_size: 2048] ++ options
    {_spec, _model, predict, params} = built(Bumblebee.configure(Bumblebee.Text.Llama, options))

    fun = fn params, ids ->
      Nx.Defn.grad(params.data, fn data ->
        logits = predict.(%{params | data: data}, %{"input_ids" => ids}).logits
        scores = Axon.Activations.log_softmax(logits[[.., 0..-2//1]])
        Nx.mean(Nx.take_along_axis(scores, Nx.new_axis(ids[[.., 1..-1//1]], -1), axis: -1))
      end)
    end

    params = NxBridge.jit_apply(&shrunk/1, [params])
    assert %{sparse_gradient: _, recomputed: _} = against_plain(fun, [params, Nx.iota({4, 128})])
    small = against_plain(fun, [params, @ids])
    assert Map.take(small, [:sparse_gradient, :recomputed]) == %{}
  end

  test "where there is no kernel, a quantized Llama dequantizes inside its loop" do
    quantized = put_elem(llama(), 3, NxBridge.quantize(elem(llama(), 3)))
    many = %{"input_ids" => Nx.tile(@ids, [33, 1])}
    assert %{dequantized_in_place: 8} = generating(quantized, many, mesh: [data: 2])
  end

  test "BERT keeps its attention in blocks under dropout and a head mask" do
    options = [num_blocks: 1, num_attention_heads: 2, max_positions: 8]
    {_spec, model, _predict, params} = model(Bumblebee.Text.Bert, :base, options)
    {init, predict} = Axon.build(model, mode: :train)
    inputs = Map.put(@inputs, "attention_head_mask", Nx.f32([[0.5, 2.0]]))
    floats = Map.reject(params.data, fn {name, _} -> name =~ "dropout" end)

    params =
      Axon.ModelState.update(NxBridge.jit_apply(init, [inputs, Axon.ModelState.empty()]), floats)

    fun = fn params, inputs ->
      output = &predict.(Axon.ModelState.update(params, &1), inputs).prediction.hidden_state

      Nx.Defn.value_and_grad(
        Axon.ModelState.trainable_parameters(params),
        output,
        &Nx.sum(Nx.sin(&1))
      )
    end

    assert %{attention: 1, attention_gradient: 1, random_bits: 4} =
             against_plain(fun, [params, inputs])
  end

  test "a Llama's weights may be packed for a short input, which changes no bit of its logits" do
    {_spec, _model, predict, params} = wide_llama(4)
    fun = &predict.(&1, &2).logits
    assert %{packed_once: 28} = against_plain(fun, [params, @inputs])
    assert_same_once_packed(fun, [params, @inputs])

    refute generating(wide_llama(1), Map.new(@inputs, fn {k, x} -> {k, x[[0..0]]} end))[
             :packed_once
           ]
  end

  test "ResNet gives the same features with its batch norms folded" do
    options = [embedding_size: 32, hidden_sizes: [128], depths: [1]]
    spec = Bumblebee.configure(Bumblebee.Vision.ResNet, [architecture: :base] ++ options)
    {_spec, _model, predict, params} = built(spec)
    params = Nx.Defn.Composite.traverse(params, &if(Nx.rank(&1) == 1, do: Nx.abs(&1), else: &1))
    args = [params, %{"pixel_values" => wave({1, 16, 16, 3})}]

    fun = &predict.(&1, &2).hidden_state

    assert %{convolution_kernel: 5, folded_into_kernel: 20, packed_once: 4} =
             against_plain(fun, args)

    assert_same_once_packed(fun, args)
  end

  test "T5 generates the same tokens, with a bias and a cache for cross-attention" do
    options = [attention_head_size: 4, encoder_num_blocks: 1, decoder_num_blocks: 1]

    assert %{attention: 3, first_step_branch: 1, transposed_cache: 1} =
             generating(model(Bumblebee.Text.T5, :for_conditional_generation, options))
  end
end
