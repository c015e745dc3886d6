defmodule NxBridge.Link.GroupTest do
  use ExUnit.Case

  import Nx.Defn
  import NxBridge.{Agreement, Devices}

  alias Nx.Defn.Kernel, as: K
  alias NxBridge.{Checkpoint, Collective, Error, MemoryLimits, Servers}

  @rules [{~r/^w/, %{0 => :data}}]
  @f64 [type: :f64, backend: Nx.BinaryBackend]

  setup_all do
    data = Path.join(System.tmp_dir!(), "nx_bridge-hosts-#{System.pid()}")
    File.mkdir_p!(data)
    on_exit(fn -> File.rm_rf!(data) end)
    hosts = Servers.group(:two_by_two, 2, ["--devices", 2, "--data-dir", data])
    Servers.group(:four_by_one, 4, ["--devices", 1, "--data-dir", data])
    %{data: data, hosts: hosts}
  end

  setup context do
    :rand.seed(:exsss, 7)
    client = context[:client] || :two_by_two
    %{client: client, mesh: NxBridge.mesh([data: 4], client: client)}
  end

  defn step(params, x, y) do
    gradients =
      grad(params, fn %{w1: w1, w2: w2, b: b} ->
        Nx.mean((Nx.dot(Nx.tanh(Nx.dot(x, w1) + b), w2) - y) ** 2)
      end)

    %{
      w1: params.w1 - 0.1 * gradients.w1,
      w2: params.w2 - 0.1 * gradients.w2,
      b: params.b - 0.1 * gradients.b
    }
  end

  defp problem do
    params = %{w1: random({4, 8}), w2: random({8, 2}), b: random({8})}
    {params, for(_ <- 1..6, do: [random({8, 4}), random({8, 2})])}
  end

  defp train(params, batches, mesh) do
    rows = %{0 => :data}
    opts = [mesh: mesh, rules: @rules, input_shardings: [nil, rows, rows], donate: [0]]
    params = NxBridge.shard(params, mesh, rules: @rules)

    Enum.reduce(
      batches,
      params,
      &NxBridge.jit_apply(fn p, x, y -> step(p, x, y) end, [&2 | &1], opts)
    )
  end

  defp rows(tensor, mesh), do: NxBridge.shard(tensor, mesh, %{0 => :data})

  defp on(tensor, client, id),
    do: Nx.backend_copy(tensor, {NxBridge.Backend, client: client, device_id: id})

  defp report(x, pid) do
    K.hook(x, fn x -> send(pid, {:seen, Nx.to_flat_list(x)}) end)
  end

  test "every host plans alike, for links that are slower between hosts", %{client: client} do
    {params, [[x, y] | _]} = problem()
    hardware = [flops: 1.0e3, memory_bandwidth: 1.0e4, latency: 1.0e-9, network_bandwidth: 1.0e-3]

    opts = [
      mesh: NxBridge.mesh([hosts: 2, near: 2], client: client),
      rules: :auto,
      hardware: hardware
    ]

    plan = NxBridge.plan(&step/3, [params, x, y], opts)
    planned = NxBridge.jit(&step/3, opts).(params, x, y)

    specs = inspect(plan.input_shardings)
    assert specs =~ ":near" and not (specs =~ ":hosts")
    assert NxBridge.sharding(planned.w1).spec == hd(plan.input_shardings).w1
    assert_agrees(planned, evaluate(&step/3, [params, x, y]))
  end

  test "a planned gradient is reduce-scattered between hosts", %{client: client} do
    [w, x] = for shape <- [{32, 32}, {256, 32}], do: shape |> Nx.iota(type: :f32) |> Nx.sin()
    update = &Nx.subtract(&1, Nx.dot(&2, [0], Nx.tanh(Nx.dot(&2, &1)), [0]))
    mesh = NxBridge.mesh([data: 4], client: client)
    {args, opts} = {[w, rows(x, mesh)], [mesh: mesh, rules: :fsdp, hardware: [latency: 1.0e-9]]}

    assert Enum.any?(
             NxBridge.explain(update, args, opts).collectives,
             &(&1.op == :reduce_scatter)
           )

    assert_agrees(NxBridge.jit_apply(update, args, opts), evaluate(update, [w, x]), 1.0e-3)
  end

  for client <- [:two_by_two, :four_by_one] do
    describe "#{client}:" do
      @describetag client: client

      test "axes that do not divide are uploaded, read and saved", %{client: client} do
        x = Nx.iota({5, 3}, type: :f32)
        grid = NxBridge.mesh([a: 2, b: 2], client: client)

        for spec <- [%{0 => [:a, :b]}, %{0 => :b, 1 => :a}] do
          sharded = NxBridge.shard(x, grid, spec)
          assert_agrees(Nx.negate(sharded), Nx.negate(x))
          assert Nx.to_flat_list(sharded, limit: 4) == [0, 1, 2, 3]
          assert_agrees(on(sharded, client, 1), x)
          Checkpoint.save(sharded, "uneven-#{client}")
          assert_agrees(Checkpoint.restore("uneven-#{client}", sharded), x)
        end
      end

      test "a pipeline's stages hand over within a host and between hosts", %{client: client} do
        loss = fn p, x -> Nx.mean(Enum.reduce(Tuple.to_list(p), x, &Nx.dot(&2, &1))) end
        [params, x] = args = [List.to_tuple(for _ <- 1..4, do: random({3, 3})), random({4, 3})]
        axes = if client == :two_by_two, do: [stage: 4], else: [stage: 2, model: 2]
        opts = [mesh: NxBridge.mesh(axes, client: client), pipeline: :stage, microbatches: 2]
        opts = [rules: if(axes[:model], do: [{~r/^[02]$/, %{1 => :model}}])] ++ opts
        expected = evaluate(fn p, x -> Nx.Defn.value_and_grad(p, &loss.(&1, x)) end, args)
        assert_agrees(NxBridge.value_and_grad(params, x, loss, opts), expected, 1.0e-4)
      end

      test "FSDP training equals training on one device", %{mesh: mesh} do
        {params, batches} = problem()
        trained = train(params, batches, mesh)
        assert NxBridge.sharding(trained.w1).spec == %{0 => [:data]}

        assert_agrees(
          trained,
          Enum.reduce(batches, params, &evaluate(fn p, x, y -> step(p, x, y) end, [&2 | &1]))
        )
      end

      test "every collective equals its imitation on one device", %{client: client} do
        for {shape, axes, size} <- [{[a: 4], :a, 4}, {[a: 2, b: 2], :a, 2}] do
          mesh = NxBridge.mesh(shape, client: client)
          {x, cases} = {random({4, size, 2}), collectives(size)}
          all = fn fun -> fn x -> Map.new(cases, &{inspect(&1), fun.(x, &1)}) end end

          exchange = fn x, {name, opts} ->
            on_rows(x, mesh, &apply(Collective, name, [&1, axes, opts]))
          end

          assert_agrees(
            NxBridge.jit_apply(all.(exchange), [x], mesh: mesh),
            evaluate(all.(&imitate(&1, mesh, axes, &2)), [x])
          )
        end
      end

      test "a tensor keeps its elements in every layout, and between them", %{client: client} do
        mesh = NxBridge.mesh([a: 2, b: 2], client: client, devices: [2, 0, 3, 1])
        half = NxBridge.mesh([a: 2], client: client, devices: [2, 3])
        single = NxBridge.mesh([a: 1], client: client, devices: [3])

        places = [
          &NxBridge.shard(&1, mesh, %{0 => :a, 2 => :b}),
          &NxBridge.shard(&1, mesh, %{1 => [:b, :a]}),
          &NxBridge.shard(&1, half, %{2 => :a}),
          &NxBridge.shard(&1, mesh, %{}),
          &NxBridge.shard(&1, single, %{}),
          &NxBridge.shard(&1, mesh, %{1 => :b}),
          &on(&1, client, 3),
          &NxBridge.shard(&1, half, %{})
        ]

        for shape <- [{2, 4, 6}, {4, 64, 64}] do
          x = Nx.iota(shape, @f64)

          Enum.reduce(places, x, fn place, previous ->
            for placed <- [place.(x), place.(previous)] do
              assert Nx.to_binary(placed) == Nx.to_binary(x)
              assert Nx.to_flat_list(placed, limit: 17) == Nx.to_flat_list(x, limit: 17)
            end

            place.(previous)
          end)
        end
      end

      test "a hook fires once, on one device and on a mesh", %{client: client, mesh: mesh} do
        test = self()
        fun = fn x -> x |> Nx.multiply(2) |> report(test) |> Nx.sum() end

        for x <- [on(Nx.iota({4}), client, 3), rows(Nx.iota({4}), mesh)] do
          assert Nx.to_number(NxBridge.jit_apply(fun, [x])) == 12
          assert_received {:seen, [0, 2, 4, 6]}
          refute_received {:seen, _}
        end
      end

      test "a checkpoint comes back in other layouts", %{client: client, mesh: mesh} do
        half = NxBridge.mesh([data: 2], client: client, devices: [2, 3])
        saved = %{w: random({4, 8}), half: random({4}), one: random({3}), step: Nx.tensor(7)}

        placed = %{
          saved
          | w: rows(saved.w, mesh),
            half: rows(saved.half, half),
            one: on(saved.one, client, 2)
        }

        Checkpoint.save_async(placed, "#{client}", step: 1)
        Checkpoint.save_safetensors(placed, "#{client}.safetensors")
        loaded = Checkpoint.load_safetensors("#{client}.safetensors", mesh: mesh)
        assert_agrees(loaded, Map.new(saved, fn {name, tensor} -> {"#{name}", tensor} end))
        assert Checkpoint.latest("#{client}", client: client) == 1

        for opts <- [
              [mesh: mesh, rules: [{~r/w/, %{1 => :data}}]],
              [mesh: half],
              [client: client]
            ] do
          restored = Checkpoint.restore("#{client}", saved, opts)
          assert_agrees(restored, saved)
          assert_agrees(Nx.add(restored.one, 1), Nx.add(saved.one, 1))
        end
      end
    end
  end

  test "eager operations, pieces and shard_jit work as on one host", %{client: client, mesh: mesh} do
    x = Nx.iota({4, 2}, backend: {NxBridge.Backend, client: client, device_id: 2})
    assert x |> Nx.reshape({8}) |> Nx.add(1) |> Nx.sum() |> Nx.to_number() == 36
    pieces = NxBridge.shards(Nx.add(rows(x, mesh), x))
    assert Enum.map(pieces, &Nx.to_flat_list/1) == [[0, 2], [4, 6], [8, 10], [12, 14]]

    negate =
      NxBridge.shard_jit(&Nx.negate/1, %Nx.Mesh{name: "m", shape: {4}},
        input_shardings: [%{0 => [0]}],
        client: client
      )

    results = negate.(Enum.map(pieces, &[&1]))
    assert Enum.flat_map(results, &Nx.to_flat_list/1) == Enum.map(0..7, &(-2 * &1))

    half = NxBridge.mesh([data: 2], client: client)
    assert x |> rows(half) |> Nx.sum() |> Nx.to_number() == 28
  end

  @tag skip: MemoryLimits.unavailable()
  test "a stage that fails on one host ends only its call", %{mesh: mesh} = context do
    for os_pid <- context.hosts, do: MemoryLimits.limit(os_pid, 2 ** 39)
    kept = rows(Nx.iota({4}), mesh)
    stages = NxBridge.mesh([stage: 2], client: context.client, devices: [0, 2])
    error = catch_error(MemoryLimits.run_greedy_pipeline(stages))
    assert %Error{reason: :out_of_memory, message: "a stage failed on host 0" <> _} = error
    assert Nx.to_number(Nx.sum(kept)) == 6
  end

  test "a hook in a region fires once on each device", %{mesh: mesh} do
    test = self()
    fun = fn x -> x |> report(test) |> on_rows(mesh, &report(&1, test)) end
    NxBridge.jit_apply(fun, [Nx.iota({4, 1})], mesh: mesh)
    assert_received {:seen, [0, 1, 2, 3]}
    for n <- 0..3, do: assert_received({:seen, [^n]})
    refute_received {:seen, _}
  end

  test "a hook can compute, and keep what it made", %{client: client, mesh: mesh} do
    {test, outer} = {self(), NxBridge.await(rows(Nx.iota({4}), mesh))}

    hook = fn x ->
      made = x |> on(client, 0) |> Nx.add(Nx.backend_copy(outer))
      send(test, {made, Nx.to_flat_list(made)})
    end

    for x <- [outer, on(outer, client, 0)] do
      NxBridge.jit_apply(&Nx.sum(K.hook(&1, hook)), [x])
      assert_received {made, [0, 2, 4, 6]}
      assert made |> rows(mesh) |> Nx.sum() |> Nx.to_number() == 12
    end
  end

  test "a hook that fails, or would need the other hosts, ends only its call", %{mesh: mesh} do
    x = rows(Nx.iota({4}), mesh)
    hooked = fn hook -> NxBridge.jit_apply(&Nx.sum(K.hook(&1, hook)), [x]) end
    assert_raise RuntimeError, "no", fn -> hooked.(fn _ -> raise "no" end) end

    assert_raise Error, ~r/pass the tensor to the hook/, fn ->
      hooked.(fn _ -> Nx.to_number(Nx.sum(x)) end)
    end

    assert Nx.to_number(Nx.sum(x)) == 6
  end

  test "many callers, some of them killed, keep the hosts in step", %{mesh: mesh} do
    sum = &Nx.add(&1, Nx.sum(&1))
    hooked = &sum.(K.hook(&1, fn _ -> :ok end))

    call = fn n ->
      x = rows(Nx.broadcast(n, {4}), mesh)
      x = NxBridge.jit_apply(sum, [x])
      x = NxBridge.jit_apply(hooked, [NxBridge.shard(x, mesh, %{})])
      x = NxBridge.jit_apply(sum, [rows(x, mesh)], timeout: 120_000)
      Nx.to_flat_list(x)
    end

    call.(0)
    doomed = for _ <- 1..20, do: spawn(fn -> Enum.each(1..1000, call) end)
    callers = for n <- 1..100, do: Task.async(fn -> call.(n) end)
    for pid <- doomed, do: Process.sleep(15) && Process.exit(pid, :kill)
    assert Task.await_many(callers, :infinity) == for(n <- 1..100, do: List.duplicate(125 * n, 4))
  end

  test "training resumes from its checkpoint after a host dies", %{data: data} do
    start = fn -> Servers.group(:mortal, 2, ["--devices", 2, "--data-dir", data]) end
    [_first, second] = start.()
    mesh = NxBridge.mesh([data: 4], client: :mortal)
    {params, batches} = problem()
    {early, late} = Enum.split(batches, 3)
    expected = Nx.backend_copy(train(params, batches, mesh))
    halfway = train(params, early, mesh)
    Checkpoint.save(halfway, "mortal")

    endless =
      Task.async(fn ->
        assert_raise(Error, fn -> train(halfway, Stream.cycle(late), mesh) end)
      end)

    assert Task.yield(endless, 300) == nil
    :os.cmd(~c"kill -KILL #{second}")
    assert Task.await(endless, 15_000).reason in [:disconnected, :lost, :startup]

    start.()
    restored = Checkpoint.restore("mortal", params, mesh: mesh, rules: @rules)
    assert_agrees(train(restored, late, mesh), expected, 0)
  end
end
