defmodule NxBridge.Passes.RandomnessTest do
  use ExUnit.Case, async: true

  import Nx.Defn
  import NxBridge.Agreement

  defp key, do: Nx.Random.key(123_456_789_012)

  defp fired(fun, opts \\ []) do
    assert_agrees(NxBridge.jit_apply(fun, [key()], opts), evaluate(fun, [key()]), 0)
    Map.get(NxBridge.explain(fun, [key()], opts).rewrites, :random_bits, 0)
  end

  test "the bits are Nx's, for even and odd counts and every width" do
    for shape <- [{4, 6}, {3, 3, 3}], type <- [:f32, :bf16, :f64] do
      assert fired(&Nx.Random.uniform_split(&1, 0, 1, shape: shape, type: type)) == 1
    end
  end

  test "on a mesh each device makes its own block" do
    fun = &Nx.Random.uniform_split(&1, 0, 1, shape: {4, 6})
    opts = [mesh: [a: 2, b: 2], output_shardings: %{0 => :a, 1 => :b}]
    assert fired(fun, opts) == 1
    assert NxBridge.explain(fun, [key()], opts).collectives == []
  end

  test "vectorized keys give each its own bits" do
    fired(fn key ->
      keys = key |> Nx.Random.split(parts: 2) |> Nx.vectorize(:keys)
      Nx.Random.uniform_split(keys, 0, 1, shape: {20})
    end)
  end

  # Threefry as its paper gives it, with room for one change.
  defnp hash(key, opts) do
    counters = Nx.iota({2, 12}, type: :u32, axis: opts[:axis])
    {first, second} = {key[0], key[1]}
    parity = first |> Nx.bitwise_xor(second) |> Nx.bitwise_xor(opts[:parity])
    start = {counters[0] + first, counters[1] + second}
    turns = {Nx.u8([13, 15, 26, opts[:turn]]), Nx.u8([17, 29, 16, 24])}

    {_, {x, y}, _, _} =
      while {group = Nx.u32(1), words = start, keys = {second, parity, first}, turns},
            group <= opts[:groups] do
        {{a, b, c}, {now, next}} = {keys, turns}

        {x, y} =
          while words, turn <- now do
            {x, y} = words
            {x + y, Nx.bitwise_xor(y <<< turn ||| y >>> (Nx.u32(32) - turn), x + y)}
          end

        {group + Nx.u32(1), {x + a, y + (b + group)}, {b, c, a}, {next, now}}
      end

    Nx.concatenate([x, y])
  end

  test "it matches the hash, and no loop that differs from it" do
    usual = [axis: nil, parity: 0x1BD11BDA, turn: 6, groups: 5]
    assert fired(&hash(&1, usual)) == 1

    for change <- [axis: 1, parity: 0x1BD11BDB, turn: 7, groups: 4],
        do: assert(fired(&hash(&1, Keyword.merge(usual, [change]))) == 0)
  end
end
