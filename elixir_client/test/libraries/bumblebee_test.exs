defmodule NxBridge.Libraries.BumblebeeTest do
  use ExUnit.Case

  import NxBridge.Agreement
  import NxBridge.Examples

  @moduletag :bumblebee
  @moduletag timeout: 600_000
  @compile {:no_warn_undefined, [Bumblebee, Bumblebee.Text, Jason]}

  # Text that is a list of token ids, since Bumblebee's own tokenizers need a NIF.
  defmodule IdTokenizer do
    defstruct []

    def config(tokenizer, _options), do: tokenizer

    def apply(_tokenizer, texts) do
      ids = Nx.u32(for text <- texts, do: Enum.map(String.split(text), &String.to_integer/1))
      lengths = Nx.broadcast(Nx.axis_size(ids, 1), {length(texts)})
      %{"input_ids" => ids, "attention_mask" => Nx.broadcast(Nx.u32(1), ids), "length" => lengths}
    end

    def decode(tokenizer, [first | _] = rows) when is_list(first),
      do: Enum.map(rows, &decode(tokenizer, &1))

    def decode(_tokenizer, ids), do: Enum.join(ids, " ")
  end

  @prompt "464 3139 286 4881 318"

  setup_all do
    script = Path.expand("../../../bench/gpt2_reference.py", __DIR__)
    arguments = [script, "--new-tokens", "12" | String.split(@prompt)]
    python = System.get_env("NX_BRIDGE_PYTHON", Path.expand("../../../.venv/bin/python", __DIR__))
    {json, 0} = System.cmd(python, arguments, env: [{"HF_HUB_DISABLE_PROGRESS_BARS", "1"}])
    reference = Jason.decode!(json, keys: :atoms)

    before = NxBridge.stats().compiles
    {:ok, _} = Bumblebee.load_model({:local, reference.folder}, backend: NxBridge.Backend)
    compiles = NxBridge.stats().compiles - before

    System.put_env("GPT2_FOLDER", reference.folder)
    Map.merge(run_example("gpt2.exs"), %{reference: reference, load_compiles: compiles})
  end

  test "loading takes at most ten compiles", context do
    assert context.load_compiles <= 10
  end

  test "the logits are plain JAX's", context do
    assert_agrees(context.logits, Nx.tensor(context.reference.logits))
  end

  test "greedy generation gives plain JAX's tokens", context do
    assert context.tokens == context.reference.tokens
  end

  test "tensor parallelism on four devices gives the same tokens", context do
    assert context.parallel_tokens == context.reference.tokens

    for {layer, shape} <- [{"self_attention.key", {768, 192}}, {"ffn.output", {768, 768}}] do
      kernel = context.sharded.data["decoder.blocks.5.#{layer}"]["kernel"]
      assert Enum.map(NxBridge.shards(kernel), &Nx.shape/1) == List.duplicate(shape, 4)
    end
  end

  test "a sharded model streams from a serving without moving", context do
    serving =
      Bumblebee.Text.generation(
        %{context.gpt2 | params: context.sharded},
        %IdTokenizer{},
        context.config,
        compile: [batch_size: 1, sequence_length: 5],
        defn_options: [compiler: NxBridge, mesh: context.mesh],
        preallocate_params: true,
        stream: true
      )

    start_supervised!({Nx.Serving, serving: serving, name: __MODULE__, partitions: true})
    ask = fn -> __MODULE__ |> Nx.Serving.batched_run(@prompt) |> Enum.join() end
    assert ask.() == Enum.join(context.reference.tokens, " ")

    compiles = NxBridge.stats().compiles
    assert ask.() == Enum.join(context.reference.tokens, " ")
    assert NxBridge.stats().compiles == compiles
  end
end
