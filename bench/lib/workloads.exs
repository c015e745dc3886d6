defmodule Bench.Workloads do
  @moduledoc false
  # What is timed beside JAX. `jax` names the twin in bench/models.py. `setup` returns the function
  # to time and its arguments. With `carry`, each call's first result is the next one's first
  # argument. `elsewhere` is the plain function, for other compilers.

  alias Bench.Models
  alias NxBridge.Collective

  defstruct [:name, :jax, :target, :setup, :mesh, :elsewhere, carry: false, small: false]

  def all(devices) do
    parallel =
      for count <- [4, 8],
          count <= devices,
          kind <- ~w(data fsdp tensor pipeline)a,
          do: parallel(kind, count)

    collectives = if devices >= 4, do: collectives(), else: []
    single() ++ parallel ++ collectives ++ gpt2() ++ overheads()
  end

  defp single do
    [
      training(
        "Transformer step",
        "transformer",
        1.03,
        &Models.transformer/2,
        &Models.transformer_args/0
      ),
      training("CNN step", "cnn", 1.03, &Models.cnn/2, fn ->
        params = Models.weights(c1: {3, 3, 3, 16}, c2: {3, 3, 16, 32}, w: {2048, 10})
        [params, Models.random({64, 32, 32, 3}), Models.labels({64}, 10)]
      end),
      plain("1024² matmul", "matmul", 1.03, &{Nx.dot(&1, &2)}, fn ->
        [Models.random({1024, 1024}), Models.random({1024, 1024})]
      end),
      training("MLP step", "mlp", 1.1, &Models.mlp/2, fn ->
        params = Models.weights(w1: {784, 256}, w2: {256, 256}, w3: {256, 10})
        [params, Models.random({128, 784}), Models.labels({128}, 10)]
      end),
      %{
        plain("Adam update, 100 tensors", "adam", 1.3, &Models.adam/2, &adam_args/0)
        | carry: true,
          small: true
      },
      plain("Cumulative sum of 200,000", "cumsum", 1.2, &{Nx.cumulative_sum(&1)}, fn ->
        [Models.random({200_000})]
      end),
      plain("512² SVD", "svd", 1.2, &Nx.LinAlg.svd/1, fn -> [Models.random({512, 512})] end)
    ]
  end

  defp adam_args do
    tensors = fn scale -> Map.new(1..100, &{"t#{&1}", Models.random({16, 16}, scale)}) end
    [{tensors.(1.0), tensors.(0.0), tensors.(0.0)}, tensors.(1.0)]
  end

  defp plain(name, jax, target, fun, args, opts \\ []) do
    setup = fn -> {NxBridge.jit(fun, opts), args.()} end

    %__MODULE__{
      name: name,
      jax: jax,
      target: target,
      setup: setup,
      mesh: opts[:mesh],
      elsewhere: if(!opts[:mesh], do: fun)
    }
  end

  defp training(name, jax, target, model, args, opts \\ []),
    do: %{plain(name, jax, target, Models.step(model), args, [donate: [0]] ++ opts) | carry: true}

  defp parallel(kind, count) do
    {axes, rules, batch} = layout(kind, count)
    mesh = NxBridge.mesh(axes)
    rules = rules ++ [{~r/embed|head|blocks/, %{}}]
    pipeline = [axis: :stage, batch_axis: :data, microbatches: 4]

    {jax, model, arrange} =
      if kind == :pipeline,
        do: {"pipelined", &Models.pipelined(&1, &2, pipeline), &Models.stacked/1},
        else: {"transformer", &Models.transformer/2, & &1}

    args = fn ->
      [params | data] = Models.transformer_args()

      [
        NxBridge.shard(arrange.(params), mesh, rules)
        | Enum.map(data, &NxBridge.shard(&1, mesh, batch))
      ]
    end

    training("Transformer step, #{kind}, #{count} devices", jax, 1.05, model, args,
      mesh: mesh,
      rules: rules
    )
  end

  defp layout(:data, count), do: {[data: count], [], %{0 => :data}}

  defp layout(:fsdp, count),
    do: {[data: count], [{~r/embed|head|blocks/, %{0 => :data}}], %{0 => :data}}

  defp layout(:tensor, count),
    do:
      {[model: count], [{~r/\/(q|k|v|up)$/, %{1 => :model}}, {~r/\/(o|down)$/, %{0 => :model}}],
       %{}}

  defp layout(:pipeline, count),
    do: {[stage: 4, data: div(count, 4)], [{~r/blocks/, %{0 => :stage}}], %{0 => :data}}

  defp collectives do
    mesh = NxBridge.mesh(data: 4)
    rows = %{0 => :data}

    for {name, fun} <- [
          all_reduce: &Collective.all_reduce(&1, :data),
          all_gather: &Collective.all_gather(&1, :data, axis: 0),
          reduce_scatter: &Collective.reduce_scatter(&1, :data, axis: 0),
          all_to_all: &Collective.all_to_all(&1, :data, split_axis: 1, concat_axis: 0),
          permute: &Collective.permute(&1, :data, shift: 1),
          send_recv: &Collective.send_recv(&1, :data, from: 0, to: 1),
          broadcast_from: &Collective.broadcast_from(&1, :data, 0)
        ] do
      region = &{NxBridge.shard_map(fun, [&1], in: [rows], out: rows)}
      args = fn -> [NxBridge.shard(Models.random({4096, 1024}), mesh, rows)] end
      plain("#{name}, 16 MiB, 4 devices", to_string(name), 1.05, region, args, mesh: mesh)
    end
  end

  defp gpt2 do
    for {name, jax, build} <- [
          {"distilgpt2 forward, 64 tokens", "gpt2_forward", &gpt2_forward/2},
          {"distilgpt2, 32 generated tokens", "gpt2_generate", &gpt2_generate/2}
        ],
        Code.ensure_loaded?(Bumblebee) do
      %__MODULE__{
        name: name,
        jax: jax,
        target: 1.1,
        setup: {:with_folder, &build.(&1, load_gpt2(&1))}
      }
    end
  end

  # Through `apply/3`, since Bumblebee may be absent.
  def load_gpt2(folder), do: elem(apply(Bumblebee, :load_model, [{:local, folder}]), 1)

  defp gpt2_forward(_folder, gpt2) do
    {_init, predict} = apply(Axon, :build, [gpt2.model])
    forward = NxBridge.jit(&{predict.(&1, %{"input_ids" => &2}).logits})
    {&forward.(gpt2.params, &1), [Models.labels({1, 64}, 50_000)]}
  end

  defp gpt2_generate(folder, gpt2) do
    {:ok, config} = apply(Bumblebee, :load_generation_config, [{:local, folder}])
    config = %{config | max_new_tokens: 32}
    generate = apply(Bumblebee.Text.Generation, :build_generate, [gpt2.model, gpt2.spec, config])

    generate =
      NxBridge.jit(&{generate.(&1, %{"input_ids" => &2, "seed" => Nx.tensor([0])}).token_ids})

    {&generate.(gpt2.params, &1), [Nx.tensor([[464, 3139, 286, 4881, 318]])]}
  end

  defp overheads do
    pair = fn -> [Models.random({8}), Models.random({8})] end
    chain = fn x, y -> {Enum.reduce(1..50, x, fn _, x -> x |> Nx.add(y) |> Nx.tanh() end)} end
    numbers = &{Enum.reduce(1..50, &1, fn _, x -> x |> Nx.multiply(0.5) |> Nx.add(1.0) end)}
    add = NxBridge.jit(&Nx.add/2)

    # A new constant each time keeps every cache out of it.
    first_call = fn params, x, labels ->
      step = Models.step(&Models.transformer/2, 0.01 + :rand.uniform() * 1.0e-5)
      NxBridge.jit_apply(step, [params, x, labels])
    end

    [
      %__MODULE__{
        name: "Chain of 100 tiny eager ops",
        jax: "chain",
        target: 2.5,
        setup: fn -> {chain, pair.()} end,
        elsewhere: chain,
        small: true
      },
      %__MODULE__{
        name: "Chain of 100 tiny eager ops with numbers",
        jax: "numbers",
        target: 2.5,
        setup: fn -> {numbers, [Models.random({8})]} end,
        elsewhere: numbers,
        small: true
      },
      %__MODULE__{
        name: "Tiny call, then a read",
        jax: "read",
        target: 6,
        setup: fn -> {&{tap(add.(&1, &2), fn sum -> Nx.to_binary(sum) end)}, pair.()} end,
        elsewhere: &{Nx.add(&1, &2)},
        small: true
      },
      %__MODULE__{
        name: "First call of the transformer",
        jax: "first_call",
        target: 1.2,
        setup: fn -> {first_call, Models.transformer_args()} end
      }
    ]
  end
end
