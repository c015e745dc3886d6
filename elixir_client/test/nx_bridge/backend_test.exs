defmodule NxBridge.BackendTest do
  use ExUnit.Case, async: true

  alias NxBridge.Backend

  defmodule Unknown, do: defstruct([])

  defp resident(values, opts \\ []), do: Nx.tensor(values, backend: {Backend, opts})

  test "copying keeps the source, and transferring ends it" do
    x = resident([1, 2, 3])
    copy = Nx.backend_copy(x, {Backend, device_id: 3})
    assert Nx.backend_transfer(x) == Nx.tensor([1, 2, 3], backend: Nx.BinaryBackend)
    assert Nx.backend_deallocate(x) == :already_deallocated
    assert_raise ArgumentError, ~r/the tensor was deallocated/, fn -> Nx.to_list(x) end
    assert Nx.backend_transfer(copy, {Backend, device_id: 3}) == copy
    assert Nx.to_list(Nx.add(copy, 1)) == [2, 3, 4]
  end

  test "a deallocated argument is named" do
    x = resident([1])
    assert Nx.backend_deallocate(x) == :ok

    assert_raise ArgumentError, ~r"argument 2 at layer/bias was deallocated", fn ->
      NxBridge.jit(&Nx.add(&1, &2.layer.bias)).(1, %{layer: %{bias: x}})
    end
  end

  test "a template of the wrong shape, or in place of a tensor, is named" do
    sum = NxBridge.compile(&Nx.sum/1, [Nx.template({2}, :s32)])
    assert_raise ArgumentError, ~r/argument at position 1/, fn -> sum.(resident([1, 2, 3])) end
    assert_raise ArgumentError, ~r/argument 1 has no data/, fn -> sum.(Nx.template({2}, :s32)) end
  end

  describe "donation" do
    test "ends the donated arguments, by position or by path, read or not" do
      [a, b, c, unread] = for n <- 1..4, do: resident([n])
      fun = NxBridge.jit(&(&1 |> Nx.add(&2.b) |> Nx.add(&2.c)), donate: [0, ~r/^(b|unread)$/])
      assert Nx.to_list(fun.(a, %{b: b, c: c, unread: unread})) == [6]

      for gone <- [a, b, unread],
          do: assert_raise(ArgumentError, ~r/donated/, fn -> Nx.to_list(gone) end)

      assert_raise ArgumentError, ~r/argument 1 was donated/, fn ->
        fun.(a, %{b: c, c: c, unread: 0})
      end

      assert Nx.to_list(c) == [3]
    end

    test "of a tensor that the call also reads gives the right value" do
      x = Nx.add(resident([1, 2]), 1)
      assert Nx.to_list(NxBridge.jit(&Nx.multiply/2, donate: [0]).(x, x)) == [4, 9]
    end

    test "leaves every tensor that was made from the donated one" do
      mesh = NxBridge.mesh(data: 2)
      increment = NxBridge.jit(&Nx.add(&1, 1), donate: [0])

      for size <- [4, 4096], wait <- [& &1, &NxBridge.await/1] do
        x = wait.(Nx.add(Nx.iota({size}, backend: Backend), 1))
        sharded = NxBridge.jit(& &1).(NxBridge.shard(x, mesh, %{0 => :data}))
        replicated = NxBridge.shard(x, mesh, %{})

        derived = [
          Nx.reshape(x, {2, :auto}),
          Nx.backend_copy(x, Backend),
          Nx.backend_copy(sharded, Backend),
          NxBridge.jit(& &1).(x),
          replicated
        ]

        [first, _second] = NxBridge.shards(sharded)
        NxBridge.await({increment.(x), increment.(sharded)})
        for tensor <- derived, do: assert(Nx.to_flat_list(tensor) == Enum.to_list(1..size))
        assert Nx.to_list(first) == Enum.to_list(1..div(size, 2))
      end
    end
  end

  test "to_batched repeats or discards the leftover" do
    x = resident([0, 1, 2, 3, 4])
    batches = &Enum.map(Nx.to_batched(x, 2, leftover: &1), fn batch -> Nx.to_list(batch) end)
    assert batches.(:repeat) == [[0, 1], [2, 3], [4, 0]]
    assert batches.(:discard) == [[0, 1], [2, 3]]
  end

  test "inspect downloads only what it prints" do
    x = NxBridge.shard(Nx.iota({1000, 100}, backend: Backend), NxBridge.mesh(a: 2), %{1 => :a})
    :telemetry.attach(self(), [:nx_bridge, :transfer], &__MODULE__.forward/4, self())
    assert inspect(x, limit: 3) =~ "[0, 1, 2, ...]"
    :telemetry.detach(self())
    assert_received {%{bytes: 16}, %{direction: :download, client: :default}}
  end

  def forward(_event, measurements, metadata, pid),
    do: if(self() == pid, do: send(pid, {measurements, metadata}))

  test "large arguments of another backend are uploaded" do
    x = Nx.iota({50_000}, type: :s64, backend: Nx.BinaryBackend)
    assert Nx.to_number(NxBridge.jit(&Nx.sum(Nx.add(&1, &2))).(x, x)) == 50_000 * 49_999
  end

  test "an unknown block runs its default, eagerly and compiled" do
    triple = &Nx.block(%Unknown{}, [&1], &1, fn %Unknown{}, x -> Nx.multiply(x, 3) end)
    assert Nx.to_list(triple.(resident([1, 2]))) == [3, 6]
    assert Nx.to_list(NxBridge.jit(triple).(resident([1, 2]))) == [3, 6]
  end

  test "a mesh gives one partition, and a backend that keeps layouts" do
    mesh = NxBridge.mesh(data: 2)
    assert Enum.map(NxBridge.__partitions_options__([]), & &1[:device_id]) == Enum.to_list(0..7)
    assert NxBridge.__partitions_options__(mesh: mesh) == [[mesh: mesh]]
    x = NxBridge.shard(Nx.iota({2}), mesh, %{0 => :data})
    copy = Nx.backend_copy(x, Nx.Defn.to_backend(compiler: NxBridge, mesh: mesh))
    assert NxBridge.sharding(copy) == NxBridge.sharding(x)
  end
end
