defmodule NxBridge.PlanTest do
  # Not async: it counts compiles, and calls use_spmd.
  use ExUnit.Case

  import Nx.Defn
  import NxBridge.Agreement

  # Slow arithmetic and quick links make even these small tensors worth splitting.
  @eager [flops: 1.0e6, memory_bandwidth: 1.0e7, link_bandwidth: 1.0e7, latency: 1.0e-9]

  defn predict(params, x), do: x |> Nx.dot(params.up) |> Nx.tanh() |> Nx.dot(params.down)

  defn step(params, x) do
    {loss, grads} = value_and_grad(params, &Nx.mean((predict(&1, x) - x) ** 2))
    {loss, %{up: params.up - 0.1 * grads.up, down: params.down - 0.1 * grads.down}}
  end

  defn repeat(params, x) do
    {x, _params} =
      while {x, params}, i <- 0..2 do
        {if(i == 1, do: x * 2, else: predict(params, x)), params}
      end

    {x, rows} = NxBridge.scan(x, Nx.stack([x, -x]), &{Nx.tanh(&1 + &2), &1 * 2})
    {x, rows}
  end

  defp wave(shape), do: shape |> Nx.iota(type: :f32) |> Nx.sin() |> Nx.divide(4)

  defp args(batch, width, hidden, make \\ &wave/1),
    do: [%{up: make.({width, hidden}), down: make.({hidden, width})}, make.({batch, width})]

  defp templates(batch, width, hidden), do: args(batch, width, hidden, &Nx.template(&1, :f32))

  defp spec(tensor), do: NxBridge.sharding(tensor).spec

  test "a planned loop gives the evaluator's numbers, keeps its layouts and compiles once" do
    [params, x] = args(4, 8, 64)
    {_loss, expected} = evaluate(&step(elem(step(&1, &2), 1), &2), [params, x])
    step = NxBridge.jit(&step/2, mesh: [a: 2, b: 2], rules: :auto, hardware: @eager)

    before = NxBridge.stats().compiles
    {_loss, first} = step.(params, x)
    {_loss, second} = step.(first, x)

    assert NxBridge.stats().compiles == before + 1
    assert spec(first.up) != %{}
    assert {spec(second.up), spec(second.down)} == {spec(first.up), spec(first.down)}
    assert_agrees(second, expected)
  end

  test "a product whose sum is split ends in a reduce-scatter, which is predicted and explained" do
    for mesh <- [[a: 4], [a: 2, b: 2], [a: 2, b: 4]] do
      {args, opts} = {args(256, 32, 32), [mesh: mesh, rules: :fsdp, hardware: @eager]}
      %{collectives: collectives} = NxBridge.explain(&step/2, args, opts)

      assert Enum.any?(collectives, &(&1.op == :reduce_scatter))
      assert Enum.all?(collectives, & &1.inserted?)

      assert_in_delta NxBridge.plan(&step/2, args, opts).collective_bytes,
                      Enum.sum(for each <- collectives, do: each.count * each.bytes),
                      16

      assert_agrees(NxBridge.jit_apply(&step/2, args, opts), evaluate(&step/2, args))
    end
  end

  test "products of any shape and type are right under whichever plan they get" do
    :rand.seed(:exsss, 7)

    for _ <- 1..12 do
      [batch, rows, width, hidden] = for _ <- 1..4, do: Enum.random([2, 4, 7, 8, 16])
      {type, tolerance} = Enum.random(f32: 1.0e-5, bf16: 3.0e-2)
      make = &Nx.as_type(wave(&1), type)
      args = [hd(args(1, width, hidden, make)), make.({batch, rows, width})]
      mesh = Enum.random([[a: 4], [a: 2, b: 2], [a: 4, b: 2], [a: 2, b: 2, c: 2]])
      opts = [mesh: mesh, rules: :auto, hardware: @eager]
      assert_agrees(NxBridge.jit_apply(&step/2, args, opts), evaluate(&step/2, args), tolerance)
    end
  end

  test "state that is a bare tensor compiles once too" do
    halve = NxBridge.jit(&Nx.divide(&1, 2), mesh: [a: 4], rules: :auto, hardware: @eager)
    before = NxBridge.stats().compiles
    assert halve.(halve.(Nx.iota({8}, type: :f32))) |> Nx.to_list() == Enum.map(0..7, &(&1 / 4))
    assert NxBridge.stats().compiles == before + 1
  end

  test "loops, branches and scans are planned through" do
    assert_compiles_alike(&repeat/2, args(4, 8, 16), mesh: [a: 4], rules: :auto, hardware: @eager)
  end

  test "a vocabulary that does not divide is split, in training and in choosing a token" do
    step = fn %{table: table}, ids ->
      logits = &Nx.dot(Nx.take(&1, ids), [1], &1, [1])
      picked = &Nx.take_along_axis(logits.(&1), Nx.new_axis(ids, 1), axis: 1)
      loss = &Nx.subtract(Nx.sum(Nx.logsumexp(logits.(&1), axes: [1])), Nx.sum(picked.(&1)))

      {%{table: Nx.subtract(table, grad(table, loss))}, picked.(table),
       Nx.argmax(logits.(table), axis: 1)}
    end

    args = [%{table: wave({101, 3})}, Nx.tensor([100, 0, 26])]

    {state, _, _} =
      stepped = NxBridge.jit_apply(step, args, mesh: [a: 4], rules: :auto, hardware: @eager)

    assert spec(state.table) == %{0 => [:a]}
    assert_agrees(stepped, evaluate(step, args))
  end

  test "quantized weights are planned, and read, as they are stored" do
    params = NxBridge.quantize(hd(args(2, 64, 256)), type: :s8)
    {args, opts} = {[params, wave({2, 64})], [mesh: [a: 2], rules: :auto, hardware: @eager]}
    plan = NxBridge.plan(&predict/2, args, opts)

    assert [%{up: %{1 => [:a]}, down: %{0 => [:a]}}, _x] = plan.input_shardings
    # Each device has half of two matrices, at a little over a byte for each element.
    assert plan.bytes_per_device < 1.5 * 64 * 256
    assert NxBridge.explain(&predict/2, args, opts).rewrites.weight_kernel == 2

    assert_agrees(
      NxBridge.jit_apply(&predict/2, args, opts),
      NxBridge.jit_apply(&predict/2, args),
      1.0e-4
    )
  end

  test "a large batch is split, and so are large weights beside a small one" do
    plan = NxBridge.plan(&step/2, templates(65_536, 64, 256), mesh: [a: 4])
    assert [_params, %{0 => [:a]}] = plan.input_shardings

    plan = NxBridge.plan(&step/2, templates(8, 1024, 4096), mesh: [a: 4])
    assert [%{up: %{1 => [:a]}, down: %{0 => [:a]}}, _x] = plan.input_shardings
    # One sum of the 8 × 1024 outputs.
    assert_in_delta plan.collective_bytes, 8 * 1024 * 4, 16
  end

  test "the plan follows the hardware, whose devices need not exist" do
    args = templates(4096, 1024, 4096)
    quick = NxBridge.plan(&step/2, args, devices: 64, hardware: :h100)
    slow = NxBridge.plan(&step/2, args, devices: 64, hardware: [like: :h100, latency: 1])

    assert length(quick.mesh.devices) == 64
    assert quick.collective_bytes > 0
    assert slow.collective_bytes == 0
    assert slow.seconds > quick.seconds
  end

  test "hand rules, split arguments and constrain are kept" do
    [params, x] = args(4, 8, 64)
    x = NxBridge.shard(x, [a: 4], %{1 => :a})
    fun = &NxBridge.constrain(predict(&1, &2), %{0 => :a})

    explanation =
      NxBridge.explain(fun, [params, x], rules: [{~r/up/, %{}}, :auto], hardware: @eager)

    specs = Map.new(explanation.arguments, &{&1.name, &1.spec})

    assert %{"argument 1 at up" => up, "argument 2" => %{1 => [:a]}} = specs
    assert up == %{}
    assert [%{spec: %{0 => [:a]}}] = explanation.results
  end

  test "a limit that copies would break splits the weights, and one that nothing meets says why" do
    args = templates(8, 256, 1024)
    opts = [mesh: [a: 4], hardware: [latency: 1], donate: [0]]
    weights = 2 * 256 * 1024 * 4

    assert NxBridge.plan(&step/2, args, opts).bytes_per_device > weights

    assert NxBridge.plan(&step/2, args, [memory_limit: weights] ++ opts).bytes_per_device <=
             weights

    for call <- [&NxBridge.plan/3, &NxBridge.compile/3] do
      error =
        assert_raise NxBridge.Error, fn ->
          call.(&step/2, args, [memory_limit: 1000, rules: :auto] ++ opts)
        end

      assert error.reason == :out_of_memory

      assert error.message =~
               ~r/the least is \d+ bytes.*f32\[256\]\[1024\] like argument 1 at up/s
    end
  end

  test "a plan prints as options that give its layouts" do
    layer = hd(templates(8, 1024, 4096))
    fun = fn layers, x -> Enum.reduce(Map.values(layers), x, &predict/2) end
    args = [%{"layer.0" => layer, "layer.1" => layer}, Nx.template({8, 1024}, :f32)]
    plan = NxBridge.plan(fun, args, devices: 2)
    {opts, _binding} = Code.eval_string(to_string(plan))

    assert opts[:mesh] == plan.mesh

    assert {"(^|/)up$", %{1 => [:x]}} in for(
             {regex, spec} <- plan.rules,
             do: {regex.source, spec}
           )

    assert NxBridge.plan(fun, args, opts).input_shardings == plan.input_shardings
  end

  test "rules: :fsdp splits the large parameters, in a call, under use_spmd and in shard" do
    [params, x] = args(4, 16, 64)
    on_exit(fn -> NxBridge.use_spmd(false) end)
    NxBridge.use_spmd([a: 4], rules: :fsdp)
    {_loss, stepped} = NxBridge.jit(&step/2).(params, x)
    NxBridge.use_spmd(false)

    assert Map.values(spec(stepped.up)) == [[:a]] and Map.values(spec(stepped.down)) == [[:a]]
    assert_agrees(stepped, elem(evaluate(&step/2, [params, x]), 1))

    sharded = NxBridge.shard(Map.put(params, :bias, wave({64})), [a: 2, b: 2], rules: :fsdp)
    assert {spec(sharded.down), spec(sharded.bias)} == {%{0 => [:a, :b]}, %{}}
    assert spec(NxBridge.shard(wave({3, 1009}), [a: 4], rules: :fsdp)) == %{1 => [:a]}
  end

  test "mistaken options are named" do
    plan = &NxBridge.plan(fn x -> x end, [Nx.template({4}, :f32)], &1)
    assert_raise ArgumentError, ~r/expected rules/, fn -> plan.(rules: [:auto, {~r/x/, %{}}]) end
    assert_raise ArgumentError, ~r/not both/, fn -> plan.(mesh: [a: 2], devices: 2) end
    assert_raise ArgumentError, ~r/:hardware/, fn -> plan.(hardware: [flops: 0]) end
    assert_raise NxBridge.Error, ~r/unknown hardware 'h10'/, fn -> plan.(hardware: :h10) end
    assert_raise NxBridge.Error, ~r/no figure 'flop'/, fn -> plan.(hardware: [flop: 1]) end
  end
end
