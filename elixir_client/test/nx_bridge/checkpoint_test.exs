defmodule NxBridge.CheckpointTest do
  use ExUnit.Case

  import NxBridge.Agreement

  alias NxBridge.Checkpoint

  @moduletag :tmp_dir
  doctest Checkpoint

  defp state do
    Nx.with_default_backend(Nx.BinaryBackend, fn ->
      %{
        "layer" => %{
          kernel: Nx.iota({8, 4}, type: :bf16, names: [:in, :out]),
          bias: Nx.s4([-8, 7])
        },
        "moments" => {Nx.vectorize(Nx.iota({4, 2}, type: :f64), :run), Nx.tensor(3)}
      }
    end)
  end

  defp rules(spec), do: [{~r/kernel$/, spec}]
  defp sharded, do: NxBridge.shard(state(), NxBridge.mesh(data: 4), rules(%{in: :data}))
  defp kernel_sharding(state), do: NxBridge.sharding(state["layer"].kernel)

  test "a checkpoint moves to another mesh without passing through Elixir", %{tmp_dir: folder} do
    saved = sharded()
    mesh = NxBridge.mesh([a: 2, b: 2], devices: [7, 5, 3, 1])
    events = [[:nx_bridge, :transfer]]
    watch = :telemetry_test.attach_event_handlers(self(), events)

    assert Checkpoint.save(saved, folder) == :ok

    restored =
      Checkpoint.restore(folder, Nx.to_template(saved),
        mesh: mesh,
        rules: rules(%{out: [:b, :a]})
      )

    :telemetry.detach(watch)
    refute_received {[:nx_bridge, :transfer], _, _, _}
    assert kernel_sharding(restored) == %NxBridge.Sharding{mesh: mesh, spec: %{1 => [:b, :a]}}
    assert_agrees(restored, state(), 0)
  end

  test "without a mesh, tensors go where the template's are", %{tmp_dir: folder} do
    Checkpoint.save(state(), folder)
    assert kernel_sharding(Checkpoint.restore(folder, sharded())) == kernel_sharding(sharded())
    restored = Checkpoint.restore(folder, state())
    assert kernel_sharding(restored) == nil
    assert_agrees(restored, state(), 0)
  end

  test "use_spmd's mesh and rules apply", %{tmp_dir: folder} do
    on_exit(fn -> NxBridge.use_spmd(false) end)
    NxBridge.use_spmd(NxBridge.mesh(data: 2), rules: rules(%{1 => :data}))
    Checkpoint.save(state(), folder)
    assert kernel_sharding(Checkpoint.restore(folder, state())).spec == %{1 => [:data]}
  end

  test "a lone tensor is a container, and a relative path follows the VM", %{tmp_dir: folder} do
    NxBridge.stats()
    File.cd!(folder, fn -> Checkpoint.save(Nx.iota({2}), "here") end)
    assert Nx.to_list(Checkpoint.restore(Path.join(folder, "here"), Nx.iota({2}))) == [0, 1]
  end

  test "a wrong template is refused by path", %{tmp_dir: folder} do
    Checkpoint.save(state(), folder)
    template = put_in(state()["layer"].kernel, Nx.template({8, 5}, :bf16))
    message = ~r{'layer/kernel' is bf16\[8\]\[4\] there and bf16\[8\]\[5\] in the template}
    assert_raise NxBridge.Error, message, fn -> Checkpoint.restore(folder, template) end
  end

  test "what cannot be saved is refused, and the last checkpoint stays", %{tmp_dir: folder} do
    Checkpoint.save(state(), folder)
    gone = sharded()
    Nx.backend_deallocate(gone["layer"].kernel)

    for {container, message} <- [
          {gone, ~r"the tensor at layer/kernel was deallocated"},
          {%{w: Nx.template({2}, :f32)}, ~r"the tensor at w, .* has no data"},
          {%{"w" => 1, w: 2}, ~r/distinct, textual path/},
          {%{}, ~r/expected tensors/}
        ] do
      assert_raise ArgumentError, message, fn -> Checkpoint.save(container, folder) end
    end

    assert_agrees(Checkpoint.restore(folder, state()), state(), 0)
  end

  test "bad options are refused", %{tmp_dir: folder} do
    for {opts, message} <- [
          {[mseh: 1], ~r/unknown keys/},
          {[rules: rules(%{})], ~r/needs a mesh/}
        ] do
      assert_raise ArgumentError, message, fn -> Checkpoint.restore(folder, state(), opts) end
    end
  end

  test "a missing safetensors file is named", %{tmp_dir: folder} do
    path = Path.join(folder, "absent.safetensors")
    error = assert_raise NxBridge.Error, fn -> Checkpoint.load_safetensors(path) end
    assert {error.reason, error.message =~ path} == {:bad_file, true}
  end

  @tag :capture_log
  test "a save that is killed leaves the previous checkpoint whole", %{tmp_dir: folder} do
    clients = Application.get_env(:nx_bridge, :clients, [])
    Application.put_env(:nx_bridge, :clients, [{:doomed, [platform: :cpu]} | clients])
    on_exit(fn -> Application.put_env(:nx_bridge, :clients, clients) end)

    Checkpoint.save(state(), folder)

    large =
      Nx.from_binary(:crypto.strong_rand_bytes(100_000_000), :u8,
        backend: {NxBridge.Backend, client: :doomed}
      )

    pid = NxBridge.stats(:doomed).os_pid

    saving =
      Task.async(fn -> assert_raise NxBridge.Error, fn -> Checkpoint.save(large, folder) end end)

    assert Enum.find(1..20_000, fn _ ->
             Process.sleep(1)
             Enum.any?(File.ls!(folder), &String.starts_with?(&1, "arrays-2"))
           end)

    System.cmd("sh", ["-c", "kill -9 #{pid}"])
    Task.await(saving, 30_000)

    assert_agrees(Checkpoint.restore(folder, state()), state(), 0)
    Checkpoint.save(state(), folder)
    assert Enum.sort(File.ls!(folder)) == ["arrays-2", "checkpoint.json"]
  end
end
