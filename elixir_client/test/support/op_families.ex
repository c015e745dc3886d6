defmodule NxBridge.OpFamilies do
  @moduledoc false
  # One small program for each family of operations. Together they use all of Nx.

  import Nx.Defn

  alias Nx.LinAlg

  @doc "`{name, fun, args}`. Each function returns a map, so that a failure names the op."
  def all do
    {x, y} = {sample({4, 6}, :f32), sample({6}, :f32, 1)}
    {i, j} = {sample({4, 6}, :s32), sample({6}, :u8, 1)}
    z = sample({3, 4}, :c64)
    square = Nx.add(sample({2, 4, 4}, :f32), Nx.multiply(Nx.eye(4), Nx.tensor([9, -7, 5, 11])))

    [
      {:creation, &creation/1, [y]},
      {:shapes, &shapes/2, [x, i]},
      {:unary, &unary/3, [x, i, z]},
      {:binary, &binary/4, [x, y, i, j]},
      {:contraction, &contraction/3, [x, sample({1, 4, 4, 4}, :f32), sample({4, 2, 2, 3}, :f32)]},
      {:reductions, &reductions/2, [x, i]},
      {:windows, &windows/2, [x, i]},
      {:indexing, &indexing/3, [x, Nx.tensor([[3, 0], [1, 1], [2, 3]]), Nx.tensor(5, type: :u8)]},
      {:sorting, &sorting/1, [i]},
      {:fourier, &fourier/2, [x, z]},
      {:linalg, &linalg/2, [square, sample({2, 4, 3}, :f32, 2)]},
      {:control, &control/2, [y, Nx.tensor(3)]},
      {:random, &random/1, [Nx.tensor([7, 42], type: :u32)]}
    ]
  end

  @doc "Fixed, irregular values: integers from -11 to 11, and a quarter of that for floats."
  def sample(shape, type, offset \\ 0) do
    type = Nx.Type.normalize!(type)
    at = &(rem((&1 + offset) * (&1 + 7) * 5 + &1 * &1 * &1 + offset, 23) - 11)

    number =
      case type do
        {:u, _} -> &abs(at.(&1))
        {:s, _} -> at
        {:c, _} -> &Complex.new(at.(&1) / 4, at.(&1 + 5) / 4)
        _ -> &(at.(&1) / 4)
      end

    wide = if Nx.Type.integer?(type), do: :s64, else: type
    values = Enum.map(1..Tuple.product(shape), number)

    values
    |> Nx.tensor(type: wide, backend: Nx.BinaryBackend)
    |> Nx.as_type(type)
    |> Nx.reshape(shape)
  end

  @doc "Each of `Nx`'s functions `ops` on the same arguments, by name."
  def each(ops, args), do: Map.new(ops, &{&1, apply(Nx, &1, args)})

  defp merge(maps), do: Enum.reduce(maps, &Map.merge/2)

  defp creation(y) do
    %{
      constant: Nx.broadcast(1.5, {2, 2}),
      tensor: Nx.add(y, Nx.tensor([1, 2, 3, 4, 5, 6], backend: Nx.BinaryBackend)),
      iota: Nx.iota({2, 3}, type: :f32),
      iota_axis: Nx.iota({2, 3}, axis: 1, type: :u8),
      eye: Nx.eye({2, 2, 3})
    }
  end

  defp shapes(x, i) do
    %{
      reshape: Nx.reshape(x, {2, 12}),
      squeeze: x |> Nx.new_axis(1) |> Nx.squeeze(),
      broadcast: Nx.broadcast(x, {4, 2, 6}, axes: [0, 2]),
      transpose: Nx.transpose(x),
      reverse: Nx.reverse(x, axes: [1]),
      pad: Nx.pad(x, 9, [{1, -1, 1}, {-1, 0, 1}]),
      pad_with_zeros: Nx.pad(x, 0, [{1, -1, 1}, {-1, 0, 1}]),
      concatenate: Nx.concatenate([x, i], axis: 1),
      stack: Nx.stack([i, x], axis: 1)
    }
  end

  defp unary(x, i, z) do
    inside = Nx.divide(x, 3)

    merge([
      each(~w(abs asinh atan cbrt ceil cos cosh erf erfc exp expm1 floor negate round)a, [x]),
      each(~w(sigmoid sign sin sinh tanh logical_not)a, [x]),
      each(~w(acos asin atanh erf_inv log1p tan)a, [inside]),
      each(~w(acosh log rsqrt sqrt)a, [Nx.add(x, 4)]),
      each(~w(is_nan is_infinity)a, [Nx.log(Nx.floor(x))]),
      each(~w(bitwise_not count_leading_zeros population_count)a, [i]),
      each(~w(conjugate real imag phase)a, [z]),
      %{as_type: Nx.as_type(x, :s8), bitcast: Nx.bitcast(x, :u32)}
    ])
  end

  defp binary(x, y, i, j) do
    merge([
      each(~w(add subtract multiply atan2 max min all_close)a, [x, y]),
      each(~w(equal not_equal greater greater_equal less less_equal)a, [i, j]),
      each(~w(logical_and logical_or logical_xor)a, [x, j]),
      each(~w(bitwise_and bitwise_or bitwise_xor left_shift right_shift pow)a, [i, j]),
      each(~w(divide quotient remainder)a, [i, Nx.add(j, 1)]),
      %{
        cube: Nx.pow(x, 3),
        power: Nx.pow(Nx.add(x, 3), y),
        select: Nx.select(Nx.less(x, y), i, y),
        clip: Nx.clip(x, -1, 0.5)
      }
    ])
  end

  defp contraction(x, images, kernel) do
    %{
      dot: Nx.dot(x, [0], x, [0]),
      batched: Nx.dot(images, [3, 1], [0], images, [2, 1], [0]),
      outer: Nx.dot(x[0], [], x[1], []),
      conv: Nx.conv(images, kernel, feature_group_size: 2, strides: [2, 1], padding: :same),
      dilated:
        Nx.conv(images, kernel,
          feature_group_size: 2,
          input_dilation: [2, 2],
          kernel_dilation: [2, 1],
          padding: [{-1, 1}, {0, 2}],
          output_permutation: [0, 3, 1, 2]
        )
    }
  end

  defp reductions(x, i) do
    merge([
      each(~w(sum product reduce_max reduce_min all any)a, [x, [axes: [1], keep_axes: true]]),
      each(~w(argmax argmin)a, [i, [axis: 0, tie_break: :high]]),
      each(~w(cumulative_sum cumulative_max)a, [x, [axis: 1]]),
      each(~w(cumulative_product cumulative_min)a, [i, [reverse: true]]),
      %{
        flat_argmax: Nx.argmax(x, type: :u8),
        reduce: Nx.reduce(i, 10, &Nx.add/2),
        in_order: Nx.reduce(i, 1, [axes: [0]], &Nx.subtract(Nx.multiply(&2, 2), &1)),
        branching: Nx.reduce(x, 0.0, [axes: [1]], &larger_magnitude/2)
      }
    ])
  end

  defnp(larger_magnitude(a, b), do: if(Nx.abs(a) > Nx.abs(b), do: a, else: b))

  defp windows(x, i) do
    opts = [strides: [1, 2], padding: [{1, 0}, {0, 1}], window_dilations: [2, 1]]
    source = Nx.iota({3, 2}, type: :f32)

    merge([
      each(~w(window_sum window_product window_max window_min)a, [x, {2, 3}, opts]),
      each(~w(window_scatter_max window_scatter_min)a, [x, source, 1, {2, 3}, [strides: [1, 3]]]),
      %{window_reduce: Nx.window_reduce(i, 1, {2, 3}, opts, &Nx.subtract/2)}
    ])
  end

  defp indexing(x, at, start) do
    merge([
      each(~w(indexed_add indexed_put)a, [x, at, x[0][0..2]]),
      %{
        slice: Nx.slice(x, [1, 0], [3, 5], strides: [2, 2]),
        dynamic_slice: Nx.slice(x, [1, start], [2, 3], strides: [1, 2]),
        put_slice: Nx.put_slice(x, [start, 1], at),
        gather: Nx.gather(x, at),
        gather_columns: Nx.gather(x, Nx.new_axis(at, -1), axes: [1]),
        add_rows: Nx.indexed_add(x, at[[.., 0..0]], x[0..2], axes: [0]),
        take: Nx.take(x, at, axis: 1),
        take_along_axis: Nx.take_along_axis(x[0..2], at, axis: 1)
      }
    ])
  end

  defp sorting(i) do
    merge([
      each(~w(sort argsort)a, [i, [axis: 1, direction: :desc, stable: true]]),
      %{ascending: Nx.argsort(i, stable: true), top_k: Nx.top_k(i, k: 3)}
    ])
  end

  defp fourier(x, z) do
    merge([
      each(~w(fft ifft irfft)a, [z, [length: 5, axis: 0]]),
      each(~w(fft2 ifft2)a, [z, [lengths: [2, 6]]]),
      %{rfft: Nx.rfft(x, length: 4)}
    ])
  end

  # Vectors are known only up to sign, and Nx's iterations stop early: see `linalg_test.exs`.
  defp linalg(a, b) do
    gram = Nx.dot(a, [1], [0], a, [1], [0])

    %{
      cholesky: LinAlg.cholesky(gram),
      determinant: LinAlg.determinant(a),
      small_determinant: LinAlg.determinant(a[[.., 0..2, 0..2]]),
      eigenvalues: elem(LinAlg.eigh(gram), 0),
      lu: LinAlg.lu(Nx.reverse(a, axes: [1])),
      qr: LinAlg.qr(b),
      singular_values: elem(LinAlg.svd(b), 1),
      solve: LinAlg.solve(a, b),
      triangular_solve: LinAlg.triangular_solve(Nx.triu(a), b, lower: false)
    }
  end

  defnp control(y, count) do
    {nested, _, _} =
      while {y, i = 0, count}, i < count do
        y =
          cond do
            i == 0 -> y + 1
            Nx.remainder(i, 2) == 1 -> while(y, j <- 1..3, do: Nx.tanh(y) * j)
            true -> -y
          end

        {y, i + 1, count}
      end

    %{nested: nested, metadata: stop_grad(y)}
  end

  defp random(key) do
    {integers, key} = Nx.Random.randint(key, -5, 1000, shape: {7})
    {uniform, key} = Nx.Random.uniform(key, shape: {2, 3})
    %{integers: integers, uniform: uniform, split: Nx.Random.split(key, parts: 3)}
  end
end
