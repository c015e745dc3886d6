defmodule NxBridge.LinAlgTest do
  use ExUnit.Case, async: true

  import NxBridge.Agreement
  import NxBridge.OpFamilies, only: [sample: 2, sample: 3]

  alias Nx.LinAlg

  @shapes [{5, 3}, {4, 3}, {4, 4}, {3, 5}, {1, 1}]

  test "QR has Nx's signs, whatever the shape" do
    triangular = Nx.tensor([[-3.0, 2, 1], [0, 1, 1], [0, 0, -1]], type: :f64)

    matrices =
      List.to_tuple([triangular, sample({3, 3}, :c128) | Enum.map(@shapes, &sample(&1, :f64))])

    fun = &{map(&1, fn a -> LinAlg.qr(a) end), LinAlg.qr(elem(&1, 3), mode: :complete)}
    assert_compiles_alike(fun, [matrices])
  end

  test "complex QR has Nx's phases" do
    matrices = List.to_tuple(Enum.map([{5, 3}, {4, 4}, {1, 1}, {2, 4, 3}], &sample(&1, :c128)))
    fun = &{map(&1, fn a -> LinAlg.qr(a) end), LinAlg.qr(elem(&1, 0), mode: :complete)}
    assert_compiles_alike(fun, [matrices])
  end

  test "complex QR of a wide, a singular or a huge matrix multiplies back" do
    a = sample({3, 3}, :c64)

    for a <- [sample({3, 5}, :c64), Nx.multiply(a, Nx.tensor([0, 1, 0])), Nx.multiply(a, 1.0e25)] do
      {q, r} = Nx.backend_copy(NxBridge.jit_apply(&LinAlg.qr/1, [a]), Nx.BinaryBackend)
      scale = Nx.reduce_max(Nx.abs(a))
      assert_agrees(Nx.divide(Nx.dot(q, r), scale), Nx.divide(a, scale), 1.0e-5)
      assert_agrees(Nx.dot(LinAlg.adjoint(q), q), Nx.eye(3, type: :c64), 1.0e-5)
      assert r == Nx.triu(r)
    end
  end

  test "eigenvalues come by falling magnitude, and a diagonal matrix keeps its axes" do
    a = Nx.make_diagonal(Nx.tensor([1.0, -3.0, 3.0, 2.0]))
    {values, vectors} = NxBridge.jit_apply(&LinAlg.eigh/1, [a])
    assert_agrees(values, Nx.tensor([-3.0, 3.0, 2.0, 1.0]))
    assert_agrees(vectors, Nx.take(Nx.eye(4, type: :f32), Nx.tensor([1, 2, 3, 0]), axis: 1))
  end

  test "kernels take integers, narrow floats and complex numbers" do
    fun = fn a -> {LinAlg.solve(a, a[0]), LinAlg.determinant(a), LinAlg.lu(a)} end
    a = Nx.add(sample({4, 4}, :s32) |> Nx.quotient(6), Nx.multiply(Nx.eye(4), 5))

    for type <- [:s32, :f16, :c64] do
      args = [Nx.as_type(a, type)]
      assert_agrees(NxBridge.jit_apply(fun, args), evaluate(fun, args), 1.0e-2)
    end
  end

  # The product is the input again, so the gradient is the weights, unless signs disagree between
  # our kernel and the expression that Nx differentiates.
  test "gradients pass through decompositions" do
    products = [
      fn a ->
        {u, s, vt} = LinAlg.svd(a, full_matrices?: false)
        u |> Nx.multiply(s) |> Nx.dot(vt)
      end,
      fn a ->
        {u, s, vt} = LinAlg.svd(a)
        u[[.., 0..2]] |> Nx.multiply(s) |> Nx.dot(vt)
      end,
      fn a -> a |> LinAlg.qr() |> then(fn {q, r} -> Nx.dot(q, r) end) end
    ]

    for product <- products do
      fun = fn a, w -> Nx.Defn.grad(a, &Nx.sum(Nx.multiply(product.(&1), w))) end
      gradient = NxBridge.jit(fun)

      for seed <- 0..5, weights = sample({5, 3}, :f64, 9) do
        assert_agrees(gradient.(sample({5, 3}, :f64, seed), weights), weights, 1.0e-4)
      end
    end
  end

  defp map(tuple, fun), do: tuple |> Tuple.to_list() |> Enum.map(fun) |> List.to_tuple()
end
