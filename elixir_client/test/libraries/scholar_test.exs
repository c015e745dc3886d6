defmodule NxBridge.Libraries.ScholarTest do
  use ExUnit.Case

  import NxBridge.Agreement
  import NxBridge.Examples

  @moduletag :scholar
  @compile {:no_warn_undefined, [Scholar.Cluster.KMeans, Scholar.Decomposition.PCA]}

  setup_all do
    example = run_example("scholar.exs")
    Map.put(example, :host, Nx.backend_copy(example.points, Nx.BinaryBackend))
  end

  test "k-means finds the mean of each group", %{k_means: k_means, host: points} do
    means = points |> Nx.reshape({20, 3, 3}) |> Nx.mean(axes: [0])
    assert %NxBridge.Backend{} = k_means.clusters.data
    assert_agrees(Nx.take(k_means.clusters, k_means.labels[0..2]), means)
  end

  test "PCA finds the evaluator's components", %{pca: pca, host: points} do
    expected = Scholar.Decomposition.PCA.fit(points, num_components: 2)
    assert_agrees(pca, expected, 1.0e-3)
  end

  test "linear regression recovers the line", %{regression: regression} do
    assert_agrees(regression.coefficients, Nx.tensor([2.0, -1.0, 0.5]), 1.0e-3)
    assert_agrees(regression.intercept, Nx.tensor(4.0), 1.0e-3)
  end

  test "k-means gives the same clusters on sharded points", context do
    Nx.Defn.default_options(compiler: NxBridge)
    points = NxBridge.shard(context.points, NxBridge.mesh(data: 4), %{0 => :data})
    fitted = Scholar.Cluster.KMeans.fit(points, num_clusters: 3, num_runs: 3, key: context.key)
    assert NxBridge.sharding(fitted.labels)

    assert_agrees(
      Nx.take(fitted.clusters, fitted.labels),
      Nx.take(context.k_means.clusters, context.k_means.labels)
    )
  end
end
