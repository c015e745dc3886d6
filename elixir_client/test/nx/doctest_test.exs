defmodule NxBridge.DoctestTest do
  # Nx's own examples, on our backend.
  use ExUnit.Case, async: true

  import NxBridge.Agreement

  alias NxBridge.DocExamples

  setup do
    Nx.default_backend(NxBridge.Backend)
    Nx.Defn.default_options(compiler: NxBridge)
    :ok
  end

  # Nx computes in f64 and rounds once, so the last printed digit differs. Checked by value below.
  @last_digit [
    acos: 1,
    asin: 1,
    asinh: 1,
    atan: 1,
    cbrt: 1,
    cosh: 1,
    erf_inv: 1,
    erfc: 1,
    exp: 1,
    expm1: 1,
    logsumexp: 2,
    sinh: 1
  ]

  # JAX 0.12.1 has its own f64 logarithm, where 0.10.2 calls the C library's, as Erlang does.
  logs = Nx.log(Nx.tensor([1, 2, 3], type: :f64, backend: NxBridge.Backend))

  if List.last(Nx.to_list(logs)) != :math.log(3),
    do: @last_digit(@last_digit ++ [acosh: 1, log: 1, log1p: 1])

  doctest Nx, except: [:moduledoc | @last_digit]

  for {module, only} <- [{Nx, @last_digit}, {Nx.LinAlg, :all}],
      {{name, arity} = function, examples} <- DocExamples.of(module),
      only == :all or function in only,
      {steps, number} <- Enum.with_index(examples, 1) do
    test "#{inspect(module)}.#{name}/#{arity}, example #{number}, by value" do
      assert_example(unquote(name), unquote(Macro.escape(steps)))
    end
  end

  # Their vectors are not unique. A step that decomposes is held to the definition instead, and the
  # steps after it only print the parts.
  defp assert_example(name, steps) when name in [:eigh, :svd] do
    {before, rest} =
      Enum.split_while(steps, &(not match?({:=, _, [_, {{:., _, [_, ^name]}, _, _}]}, &1)))

    with [{:=, _, [_parts, {_function, _, [matrix | _]} = call]} | _] <- rest do
      steps = before ++ [{matrix, call}]
      {_, expected} = List.last(DocExamples.run(steps, Nx.BinaryBackend, Nx.Defn.Evaluator))
      {a, parts} = List.last(DocExamples.run(steps, NxBridge.Backend, NxBridge))
      assert Nx.to_template(parts) == Nx.to_template(expected)
      assert_decomposes(a, parts, expected)
    else
      [] -> assert_example(:by_value, steps)
    end
  end

  defp assert_example(name, steps) do
    actual = DocExamples.run(steps, NxBridge.Backend, NxBridge)

    case DocExamples.run(steps, Nx.BinaryBackend, Nx.Defn.Evaluator) do
      # A device cannot raise on a value.
      [%ArgumentError{message: "can't solve for singular matrix"}] ->
        assert Enum.any?(numbers(hd(actual)), &(&1 in [:nan, :infinity, :neg_infinity]))

      # The evaluator's inverse error function is good to seven digits, even in f64.
      expected ->
        assert_agrees(actual, expected, if(name == :erf_inv, do: 1.0e-6))
    end
  end

  defp assert_decomposes(a, {values, v}, {expected, _}) do
    assert_agrees(values, expected, 1.0e-4)
    assert_decomposes(a, v, values, Nx.LinAlg.adjoint(v))
  end

  defp assert_decomposes(a, {u, values, vt}, {_, expected, _}) do
    assert_agrees(values, expected, 1.0e-4)
    assert_decomposes(a, u, values, vt)
  end

  defp assert_decomposes(a, left, values, right) do
    [a, left, values, right] = Enum.map([a, left, values, right], &Nx.backend_copy/1)
    batch = Enum.drop(Nx.axes(a), -2)
    product = &Nx.dot(&1, [-1], batch, &2, [-2], batch)
    used = Nx.slice_along_axis(left, 0, Nx.axis_size(values, -1), axis: -1)
    assert_close(product.(Nx.multiply(used, Nx.new_axis(values, -2)), right), a)

    for gram <- [
          product.(Nx.LinAlg.adjoint(left), left),
          product.(right, Nx.LinAlg.adjoint(right))
        ],
        do: assert_close(gram, Nx.eye(gram.shape, backend: Nx.BinaryBackend))
  end

  defp assert_close(a, b),
    do: assert(Enum.all?(numbers(Nx.subtract(a, b)), &(abs(&1) < 1.0e-5)), inspect({a, b}))
end
