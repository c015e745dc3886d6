defmodule NxBridge.OperationsTest do
  use ExUnit.Case, async: true

  import NxBridge.Agreement
  import NxBridge.OpFamilies, only: [sample: 2, sample: 3]

  alias Nx.Defn.{Composite, Tree}
  alias NxBridge.OpFamilies

  for {name, _fun, _args} <- OpFamilies.all() do
    test "#{name} agree with the evaluator, on one device and sharded" do
      {_name, fun, args} = List.keyfind(OpFamilies.all(), unquote(name), 0)
      assert_compiles_alike(fun, args)

      opts = [mesh: NxBridge.mesh(a: 2, b: 2), input_shardings: Enum.map(args, &even_axes/1)]
      assert_compiles_alike(fun, args, opts)
    end
  end

  test "the rules that steer the partitioner also run inside a region" do
    for {name, fun, args} <- OpFamilies.all(), name in ~w(contraction fourier windows)a do
      opts = [mesh: NxBridge.mesh(a: 2), in: Enum.map(args, fn _ -> %{} end), out: %{}]
      region = &NxBridge.shard_map(fun, Tuple.to_list(&1), opts)
      assert_agrees(NxBridge.jit_apply(region, [List.to_tuple(args)]), evaluate(fun, args))
    end
  end

  describe "the families use" do
    # These store or move data, and never become nodes.
    @not_operations ~w(init from_binary to_binary inspect to_batched backend_copy backend_transfer
                       backend_deallocate from_pointer to_pointer)a

    test "every callback of Nx.Backend" do
      callbacks = Keyword.keys(Nx.Backend.behaviour_info(:callbacks))
      assert (callbacks -- @not_operations) -- Enum.map(nodes(), & &1.op) == []
    end

    test "every syntax node that Nx.Defn.Expr documents" do
      {:docs_v1, _, _, _, %{"en" => doc}, _, _} = Code.fetch_docs(Nx.Defn.Expr)
      names = for [_, name] <- Regex.scan(~r/\* `(\w+)\(/, doc), do: String.to_atom(name)
      assert :while in names

      # They call back into Elixir, and have tests of their own.
      callbacks = ~w(hook attach_token io_call runtime_call)a
      assert (names -- callbacks) -- Enum.map(nodes(), & &1.op) == []
    end

    test "every block" do
      {:ok, modules} = :application.get_key(:nx, :modules)
      blocks = Enum.filter(modules, &String.starts_with?(inspect(&1), "Nx.Block."))
      assert Nx.Block.Take in blocks
      assert blocks -- for(%{op: :block, args: [%block{} | _]} <- nodes(), do: block) == []
    end
  end

  test "an unknown block runs its default expression" do
    fun = fn x ->
      Nx.block(%Range{first: 2, last: 3, step: 1}, [x], {x, x}, fn range, x ->
        {Nx.multiply(x, range.first), Nx.add(x, range.last)}
      end)
    end

    assert_agrees(NxBridge.jit_apply(fun, [Nx.tensor(5)]), {Nx.tensor(10), Nx.tensor(8)})
  end

  test "an unknown node is refused by name" do
    fun = &put_in(Nx.exp(&1).data.op, :teleport)

    assert_raise ArgumentError, ~r"cannot compile the Nx operation teleport/1", fn ->
      NxBridge.jit_apply(fun, [Nx.tensor(1.0)])
    end
  end

  test "vectorized axes and names go through every kind of op" do
    x = {2, 3, 4} |> sample(:f32) |> Nx.rename([nil, :row, :column]) |> Nx.vectorize(:outer)
    y = {3, 4} |> sample(:f32, 1) |> Nx.vectorize(:inner)
    start = Nx.vectorize(Nx.tensor([0, 2]), :outer)

    fun = fn x, y, start ->
      %{
        add: Nx.add(x, y),
        square: Nx.pow(x, 2),
        dot: Nx.dot(x, y),
        sum: Nx.sum(x),
        reduce: Nx.reduce(x, 0.0, [axes: [:row]], &Nx.subtract/2),
        argmax: Nx.argmax(x, axis: :column),
        cumulative: Nx.cumulative_sum(x, axis: 1),
        slice: Nx.slice(x, [0, start], [2, 2]),
        take: Nx.take(x, start, axis: 1),
        top_k: Nx.top_k(y, k: 2),
        window: Nx.window_max(x, {2, 2}),
        fft: Nx.fft(y),
        qr: Nx.LinAlg.qr(x),
        iota: Nx.iota({2}, vectorized_axes: x.vectorized_axes),
        constant: Nx.add(y, Nx.vectorize(Nx.tensor([1, 2, 3], backend: Nx.BinaryBackend), :inner))
      }
    end

    assert_compiles_alike(fun, [x, y, start])
  end

  test "Nx.Random gives the evaluator's bits" do
    fun = fn seed ->
      key = seed |> Nx.Random.key() |> Nx.Random.fold_in(3)

      uniform =
        for type <- [:bf16, :f16, :f32, :f64], do: Nx.Random.uniform(key, shape: {33}, type: type)

      integers =
        for type <- [:u8, :s16, :u32, :s64],
            do: Nx.Random.randint(key, 0, 100, shape: {5}, type: type)

      List.to_tuple([Nx.Random.shuffle(key, Nx.iota({20})) | uniform ++ integers])
    end

    args = [Nx.tensor(1_234_567_890_123, type: :s64)]
    assert_agrees(NxBridge.jit_apply(fun, args), evaluate(fun, args), 0)
  end

  test "comparisons of u64 with a signed type are exact" do
    u = Nx.tensor([0, 2 ** 63, 2 ** 64 - 1], type: :u64)
    s = Nx.tensor([[-1], [0], [2 ** 63 - 1]], type: :s64)
    ops = ~w(equal not_equal less less_equal greater greater_equal)a

    assert_compiles_alike(&{OpFamilies.each(ops, [&1, &2]), OpFamilies.each(ops, [&2, &1])}, [
      u,
      s
    ])
  end

  test "an eager division by a number is rounded once" do
    x = Nx.iota({200}, type: :f32, backend: Nx.BinaryBackend)
    assert_agrees(Nx.divide(Nx.backend_copy(x, NxBridge.Backend), 49), Nx.divide(x, 49), 0)
  end

  test "a whole quotient stays whole when it is rounded, under jit too" do
    x = Nx.iota({200, 1}, type: :f32) |> Nx.subtract(100) |> Nx.multiply(Nx.tensor([41, 47, 49]))

    fun = fn x, y ->
      quotient = Nx.divide(x, Nx.abs(y))
      {Nx.floor(quotient), Nx.ceil(quotient), Nx.as_type(quotient, :s32)}
    end

    assert_compiles_alike(fun, [x, Nx.f32([41, 47, 49])])
  end

  test "a large u64 stays large beside a signed type" do
    args = [Nx.tensor([0, 2 ** 63 + 1], type: :u64), Nx.tensor(7)]
    assert_compiles_alike(&{Nx.min(&1, &2), Nx.clip(&1, 1, &2)}, args)
  end

  test "a convolution counts each product once when a spatial axis is sharded" do
    fun = &Nx.conv(&1, &2, strides: 2, padding: [{1, 0}], kernel_dilation: 2)
    opts = [mesh: NxBridge.mesh(a: 2, b: 2), input_shardings: [%{2 => [:b]}, %{1 => [:a]}]]
    assert_compiles_alike(fun, [sample({3, 8, 4}, :f32), sample({2, 8, 2}, :f32)], opts)
  end

  test "a convolution with negative padding reads only its input" do
    args = [sample({3, 4, 4}, :f32), sample({2, 4, 2}, :f32)]
    assert_compiles_alike(&Nx.conv(&1, &2, padding: [{-1, 1}]), args)
  end

  test "a grouped convolution takes an input that is sharded by group" do
    args = [sample({2, 2, 2}, :f32), sample({2, 1, 2}, :f32)]
    opts = [mesh: NxBridge.mesh(a: 2, b: 2), input_shardings: [%{1 => [:a], 2 => [:b]}, %{}]]
    assert_compiles_alike(&Nx.conv(&1, &2, strides: 2, feature_group_size: 2), args, opts)
  end

  test "a convolution with batch groups counts sharded features once" do
    args = [sample({2, 4, 1}, :f32), sample({2, 4, 2}, :f32)]
    opts = [mesh: NxBridge.mesh(a: 2, b: 4), input_shardings: [%{1 => [:b]}, %{1 => [:a]}]]
    fun = &Nx.conv(&1, &2, strides: 2, padding: :same, batch_group_size: 2)
    assert_compiles_alike(fun, args, opts)
  end

  test "an integer does not pass through a narrow float on its way to a result" do
    args = [Nx.tensor([100_000, 2049]), Nx.tensor([0.001, 2048], type: :f16)]
    assert_compiles_alike(&{Nx.min(Nx.multiply(&1, &2), 200), Nx.greater(&1, &2)}, args)
  end

  test "a broadcast of a broadcast aligns the last axes" do
    fun = &(&1 |> Nx.broadcast({2, 3}) |> Nx.broadcast({1, 2, 3}))

    assert_agrees(
      NxBridge.jit_apply(fun, [Nx.tensor([1, 2, 3])]),
      Nx.tensor([[[1, 2, 3], [1, 2, 3]]])
    )
  end

  test "NaN survives a reduction between devices" do
    x = Nx.put_slice(sample({8, 8}, :f32), [5, 2], Nx.tensor([[:nan]]))
    fun = &OpFamilies.each(~w(reduce_max reduce_min all any)a, [&1, [axes: [0]]])
    assert_compiles_alike(fun, [x], mesh: NxBridge.mesh(a: 4), input_shardings: [%{0 => [:a]}])
  end

  test "an update may be read from the tensor that it overwrites" do
    shifts = [
      fn _flat, x, _i -> Nx.put_slice(x, [1, 0], x[0..3]) end,
      fn _flat, x, i ->
        Nx.put_slice(x, [Nx.add(i, 1), 0], Nx.multiply(Nx.reverse(x)[1..4], 2))
      end,
      fn _flat, x, i -> Nx.put_slice(x, [1, 0], Nx.slice(x, [i, 0], [4, 5])) end,
      fn flat, x, i -> Nx.put_slice(x, [1, 0], Nx.reshape(Nx.slice(flat, [i], [20]), {4, 5})) end,
      fn _flat, x, _i -> Nx.indexed_put(x, Nx.add(Nx.iota({4, 1}), 1), x[0..3]) end,
      fn _flat, x, _i -> Nx.indexed_add(x, Nx.tensor([[1], [3], [2], [4]]), x[0..3]) end
    ]

    for shift <- shifts do
      assert_compiles_alike(&shift.(&1, Nx.reshape(&1, {7, 5}), &2), [
        sample({35}, :f32),
        Nx.tensor(0)
      ])
    end
  end

  test "a start out of range is clamped on a sharded axis" do
    fun = &Nx.put_slice(&1, [&2, 0], Nx.broadcast(99, {1, 2}))
    opts = [mesh: NxBridge.mesh(a: 4), input_shardings: [%{0 => [:a]}, %{}]]

    for start <- [-3, 20],
        do: assert_compiles_alike(fun, [sample({8, 2}, :s32), Nx.tensor(start)], opts)
  end

  test "a sharded axis is transformed at another length" do
    opts = [mesh: NxBridge.mesh(a: 4), input_shardings: [%{1 => [:a]}]]
    assert_compiles_alike(&Nx.fft(&1, length: 6), [sample({5, 4}, :f32)], opts)
    padded = &Nx.fft(Nx.pad(&1, 0, [{0, 1, 0}, {-1, 0, 1}, {0, 0, 0}]))
    assert_compiles_alike(padded, [sample({1, 8, 2}, :f32)], opts)
  end

  describe "as on EXLA, and unlike the evaluator," do
    test "the gradient of a padded maximum goes to the largest element, even a negative one" do
      fun = &Nx.Defn.grad(&1, fn x -> x |> Nx.window_max({2}, padding: :same) |> Nx.sum() end)
      gradient = NxBridge.jit_apply(fun, [Nx.tensor([-1.0, -3.0, -2.0])])
      assert Nx.to_flat_list(gradient) == [1, 0, 2]
    end

    test "clip keeps NaN" do
      clipped = NxBridge.jit_apply(&Nx.clip(&1, 0, 1), [Nx.tensor([:nan, 2.0])])
      assert Nx.to_flat_list(clipped) == [:nan, 1]
    end

    test "an integer to a negative power is rounded towards zero" do
      powers = NxBridge.jit_apply(&Nx.pow/2, [Nx.tensor([1, -1, 3]), Nx.tensor(-3)])
      assert Nx.to_flat_list(powers) == [1, -1, 0]
    end
  end

  defp even_axes(tensor) do
    axes = for axis <- Nx.axes(tensor), rem(Nx.axis_size(tensor, axis), 2) == 0, do: axis
    axes |> Enum.zip([[:a], [:b]]) |> Map.new()
  end

  defp nodes do
    for {_name, fun, args} <- OpFamilies.all(), reduce: %{} do
      seen -> Composite.reduce(Nx.Defn.debug_expr_apply(fun, args), seen, &collect/2)
    end
    |> Map.values()
  end

  defp collect(%{data: %{id: id}}, seen) when is_map_key(seen, id), do: seen

  defp collect(%{data: node} = expr, seen) do
    seen = Map.put(seen, node.id, node)
    expr |> Tree.apply_args(:all, seen, &{&1, collect(&1, &2)}) |> elem(1)
  end
end
