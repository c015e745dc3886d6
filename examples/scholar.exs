# K-means, PCA and linear regression from Scholar. Only the first two lines of code know of
# NxBridge. Needs Scholar.
#
#     cd elixir_client && MIX_ENV=test mix run ../examples/scholar.exs

Nx.default_backend(NxBridge.Backend)
Nx.Defn.default_options(compiler: NxBridge)

# Twenty points around each of three centres.
centres = Nx.tensor([[-6.0, 0.0, 1.0], [0.0, 3.0, -1.0], [6.0, -1.0, 0.0]])
{noise, key} = Nx.Random.normal(Nx.Random.key(0), 0.0, 0.3, shape: {60, 3})
points = centres |> Nx.tile([20, 1]) |> Nx.add(noise)

k_means = Scholar.Cluster.KMeans.fit(points, num_clusters: 3, num_runs: 3, key: key)
IO.inspect(k_means.clusters, label: "centres")

pca = Scholar.Decomposition.PCA.fit(points, num_components: 2)
IO.inspect(pca.explained_variance_ratio, label: "variance explained")

targets = points |> Nx.dot(Nx.tensor([2.0, -1.0, 0.5])) |> Nx.add(4.0)
regression = Scholar.Linear.LinearRegression.fit(points, targets)

IO.inspect({regression.coefficients, regression.intercept},
  label: "2x - y + z/2 + 4 is fitted as"
)
