# Bumblebee's distilgpt2: logits and greedy generation on one device, then tensor-parallel on
# four. Run it from a project that depends on :nx_bridge and :bumblebee. Set GPT2_FOLDER to use a
# copy of the model that is already on disk.
#
#     NX_BRIDGE_DEVICES=4 mix run gpt2.exs

Nx.default_backend(NxBridge.Backend)
Nx.Defn.default_options(compiler: NxBridge)

folder = System.get_env("GPT2_FOLDER")
repository = if folder, do: {:local, folder}, else: {:hf, "distilbert/distilgpt2"}
{:ok, gpt2} = Bumblebee.load_model(repository)
{:ok, config} = Bumblebee.load_generation_config(repository)
config = Bumblebee.configure(config, max_new_tokens: 12)

# "The capital of France is"
inputs = %{"input_ids" => Nx.tensor([[464, 3139, 286, 4881, 318]])}

logits = Axon.predict(gpt2.model, gpt2.params, inputs).logits[0][-1]
IO.inspect(Nx.to_number(Nx.argmax(logits)), label: "likeliest next token")

generate = Nx.Defn.jit(Bumblebee.Text.Generation.build_generate(gpt2.model, gpt2.spec, config))
inputs = Map.put(inputs, "seed", Nx.s64([0]))
tokens = Nx.to_flat_list(generate.(gpt2.params, inputs).token_ids)
IO.inspect(tokens, label: "one device")

# Each block's first layers are split by column and its last by row, so that a device works on
# its own attention heads and hidden units, and each pair of layers needs one all_reduce.
mesh = NxBridge.mesh(model: 4)

rules = [
  {~r/(query|key|value|intermediate)\/(kernel|bias)$/, %{-1 => :model}},
  {~r/(self_attention|ffn)\.output\/kernel$/, %{0 => :model}}
]

sharded = NxBridge.shard(gpt2.params, mesh, rules)
NxBridge.visualize(sharded.data["decoder.blocks.0.ffn.intermediate"]["kernel"])

parallel_tokens = Nx.to_flat_list(generate.(sharded, inputs).token_ids)
IO.inspect(parallel_tokens, label: "four devices")
