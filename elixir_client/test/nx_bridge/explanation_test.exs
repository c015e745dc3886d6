defmodule NxBridge.ExplanationTest do
  use ExUnit.Case, async: true

  test "it lists layouts, tells inserted collectives from written ones, and adds up memory" do
    fun = fn %{kernel: kernel}, x ->
      shift = &NxBridge.Collective.permute(&1, :model, shift: 1)

      %{
        y: Nx.dot(x, kernel),
        next: NxBridge.shard_map(shift, [x], in: %{1 => :model}, out: %{1 => :model})
      }
    end

    args = [%{kernel: Nx.template({8, 3}, :f32)}, Nx.template({5, 8}, :f32)]
    opts = [mesh: [model: 4], input_shardings: [%{0 => :model}, %{1 => :model}]]
    explanation = NxBridge.explain(fun, args, opts)

    assert explanation.arguments == [
             %{
               name: "argument 1 at kernel",
               type: "f32[8][3]",
               spec: %{0 => [:model]},
               bytes: 24
             },
             %{name: "argument 2", type: "f32[5][8]", spec: %{1 => [:model]}, bytes: 40}
           ]

    assert Enum.sort(for r <- explanation.results, do: {r.name, r.spec, r.bytes}) ==
             [{"result at next", %{1 => [:model]}, 40}, {"result at y", %{}, 60}]

    assert for(c <- explanation.collectives, do: {c.op, c.bytes, c.inserted?}) ==
             [{:all_reduce, 60, true}, {:collective_permute, 40, false}]

    assert %{arguments: 64, results: 100, temporaries: temporaries} = explanation.memory
    assert explanation.memory.total == 164 + temporaries
    assert inspect(explanation) =~ ~r/all_reduce +f32\[5,3\] +partitioner +1 +60 bytes/
  end

  test "sharded arguments give their layouts, and donation saves memory" do
    x = NxBridge.shard(Nx.iota({64}, type: :f32), [data: 2], %{0 => :data})
    explanation = NxBridge.explain(&Nx.negate/1, [x], donate: [0])
    assert %{collectives: [], memory: %{reused: 128, total: 128}} = explanation
    assert Nx.to_number(x[63]) == 63
  end

  test "a call on one device has no specs" do
    explanation = NxBridge.explain(&Nx.negate/1, [Nx.template({2}, :bf16)])
    assert [%{spec: nil, bytes: 4}] = explanation.results
    assert to_string(explanation) =~ "No collectives"
  end

  test "lists only the caller's arguments for a function with a hook" do
    fun = &Nx.Defn.Kernel.hook(Nx.add(&1, 1), :seen, fn _ -> :ok end)
    assert [%{bytes: 12}] = NxBridge.explain(fun, [Nx.template({3}, :f32)]).arguments
  end

  test "counts the rewrites that fired, which optimize: false leaves out" do
    fun = &Nx.transpose(Nx.dot(&1, &1))
    args = [Nx.template({3, 3}, :f32)]
    assert NxBridge.explain(fun, args).rewrites == %{swapped_product: 1}
    assert NxBridge.explain(fun, args, optimize: false).rewrites == %{}
  end
end
