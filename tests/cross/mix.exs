defmodule Cross.MixProject do
  # The link and the scenarios that drive it, with no dependency at all.

  use Mix.Project

  def project do
    source = Path.expand("../../elixir_client/lib/nx_bridge")
    link = ~w(error.ex link.ex link)
    [_, version] = Regex.run(~r/@version "(.+)"/, File.read!("../../elixir_client/mix.exs"))

    [
      app: :cross,
      version: version,
      elixirc_paths: ["lib" | Enum.map(link, &Path.join(source, &1))],
      consolidate_protocols: false
    ]
  end

  def application, do: [extra_applications: [:logger, :crypto, :ssl, :ex_unit]]
end
