defmodule NxBridge.Link.Python.Source do
  @moduledoc false
  # The sidecar's source that matches this Elixir code: a folder with bridge/ and pyproject.toml.

  # Mix puts a copy in priv/, which travels with a release. Code compiled without Mix has none.
  @checkout Path.expand("../../../../..", __DIR__)

  @spec root() :: Path.t()
  def root do
    case :code.priv_dir(:nx_bridge) do
      {:error, :bad_name} -> @checkout
      priv -> Path.join(priv, "python")
    end
  end
end
