defmodule NxBridge.Passes.LayersTest do
  use ExUnit.Case, async: true

  import NxBridge.Rewrites

  defp conv(x, w, opts \\ []) do
    last = Nx.rank(x) - 1
    image = [0, last | Enum.to_list(1..(last - 1))]
    window = [last, last - 1 | Enum.to_list(0..(last - 2))]
    orders = [input_permutation: image, output_permutation: image, kernel_permutation: window]
    Nx.conv(x, w, [padding: :same] ++ orders ++ opts)
  end

  defp args(x, w), do: [wave(x), wave(w), wave({32}), wave({32}, :f32, 1)]

  test "a batch norm, a residual and a ReLU join their convolution" do
    fun = fn x, w, mean, scale ->
      normal = x |> conv(w) |> Nx.subtract(mean) |> Nx.multiply(scale) |> Nx.divide(3)
      normal |> Nx.add(conv(Nx.cos(x), w)) |> Nx.max(0)
    end

    assert %{convolution_kernel: 2, folded_into_kernel: 5} =
             against_evaluator(fun, args({2, 3, 4, 2}, {3, 2, 2, 32}))
  end

  test "what does not go by channel, or comes after the ReLU, stays outside" do
    fun = fn x, w, mean, scale ->
      layer = &conv(Nx.add(x, &1), w, strides: 2)

      {Nx.subtract(mean, layer.(1)), Nx.multiply(layer.(2), Nx.reshape(scale[0..2], {3, 1})),
       Nx.max(layer.(3), 0.5), Nx.add(Nx.max(layer.(4), 0), mean), conv(x, w, kernel_dilation: 2)}
    end

    assert %{convolution_kernel: 4, folded_into_kernel: 1} =
             against_evaluator(fun, args({1, 5, 2}, {3, 2, 32}))
  end

  defp gelu(x, root \\ :math.sqrt(2)),
    do: x |> Nx.divide(root) |> Nx.erf() |> Nx.add(1) |> Nx.multiply(x) |> Nx.divide(2)

  defp silu(x), do: Nx.multiply(x, Nx.sigmoid(x))
  defp dense(x, w, seed), do: x |> Nx.add(seed) |> Nx.dot(w)

  test "a bias, an activation, a gate and a residual join their product" do
    fun = fn x, w, bias ->
      {x |> dense(w, 1) |> Nx.add(bias) |> gelu(), x |> dense(w, 2) |> Nx.add(x) |> Nx.max(0),
       x |> dense(w, 3) |> silu() |> Nx.multiply(dense(x, w, 4))}
    end

    args = [wave({2, 35, 256}), Nx.divide(wave({256, 256}), 8), wave({256})]
    assert %{weight_kernel: 4, folded_into_kernel: 6} = against_plain(fun, args)
  end

  test "another function, a step that is read again and a sum after the activation stay outside" do
    fun = fn x, w ->
      shared = dense(x, w, 2)

      {gelu(dense(x, w, 1), 1.4), silu(shared), Nx.sigmoid(shared),
       x |> dense(w, 3) |> silu() |> Nx.add(x)}
    end

    args = [wave({2, 256}), Nx.divide(wave({256, 256}), 8)]
    assert %{weight_kernel: 3, folded_into_kernel: 1} = against_plain(fun, args)
  end

  defp flat_dense(x, w, seed), do: x |> Nx.reshape({:auto, 256}) |> dense(w, seed)

  test "a product of flattened vectors takes its scale, and what follows its reshape" do
    fun = fn x, w, scale ->
      layer = &(x |> flat_dense(w, &1) |> Nx.multiply(scale) |> Nx.reshape(Nx.shape(x)))
      {Nx.add(layer.(1), x), Nx.multiply(layer.(2), silu(layer.(3)))}
    end

    for shape <- [{1, 1, 256}, {2, 35, 256}] do
      args = [wave(shape), Nx.divide(wave({256, 256}), 8), wave({1, 256})]
      assert %{reshaped_product: 3, folded_into_kernel: 6} = against_plain(fun, args)
    end
  end

  test "a reshape that splits a product's columns, or is not its only reader, stays after it" do
    fun = fn x, w ->
      shared = flat_dense(x, w, 2)
      {x |> flat_dense(w, 1) |> Nx.reshape({12, 128}), Nx.reshape(shared, {3, 2, 256}), shared}
    end

    rewrites = against_plain(fun, [wave({2, 3, 256}), Nx.divide(wave({256, 256}), 8)])
    assert {rewrites.weight_kernel, rewrites[:reshaped_product]} == {2, nil}
  end

  defp mean(x, axis \\ -1), do: Nx.mean(x, axes: [axis], keep_axes: true)
  defp variance(x, axis \\ -1), do: x |> Nx.pow(2) |> mean(axis) |> Nx.add(1.0e-5)

  test "layer and RMS norms, however spelled, take their scale and shift along" do
    fun = fn x, scale, shift ->
      centred = Nx.subtract(x, mean(x))
      factor = Nx.multiply(scale, Nx.rsqrt(variance(centred)))
      rms = &Nx.sqrt(Nx.add(mean(Nx.multiply(&1, &1)), 0.5))

      {Nx.add(Nx.multiply(factor, centred), shift), Nx.multiply(x, Nx.rsqrt(variance(x))),
       x |> Nx.divide(rms.(x)) |> Nx.subtract(shift) |> Nx.multiply(scale) |> Nx.add(x)}
    end

    for size <- [3, 101] do
      args = [Nx.add(wave({2, 3, size}), 5), wave({size}), wave({size}, :f32, 1)]
      assert %{normalization_kernel: 3, folded_into_kernel: 4} = against_evaluator(fun, args)
    end

    args = [wave({700, 101}), wave({101}), wave({101}, :f32, 1)]
    assert %{normalization_kernel: 3} = against_plain(fun, args)
  end

  test "a norm along another axis, of another tensor or by another count is left alone" do
    fun = fn x ->
      total = x |> Nx.pow(2) |> Nx.sum(axes: [1], keep_axes: true)

      {Nx.multiply(x, Nx.rsqrt(variance(x, 0))), Nx.multiply(Nx.sin(x), Nx.rsqrt(variance(x))),
       Nx.multiply(x, Nx.rsqrt(Nx.add(Nx.divide(total, 3), 1.0e-5)))}
    end

    refute against_evaluator(fun, [wave({4, 4})])[:normalization_kernel]
  end
end
