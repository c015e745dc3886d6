defmodule NxBridge.MixProject do
  use Mix.Project

  @version "0.1.0"

  def project do
    ready = ready_libraries()
    for {_app, ebin} <- ready, do: Code.append_path(ebin)

    [
      app: :nx_bridge,
      version: @version,
      elixir: "~> 1.17",
      elixirc_paths: if(Mix.env() == :test, do: ["lib", "test/support"], else: ["lib"]),
      deps: deps(ready)
    ] ++ ready_options(ready)
  end

  def application do
    ready = ready_libraries()
    nx = Enum.filter([:nx, :complex, :telemetry], &Map.has_key?(ready, &1))
    [mod: {NxBridge.Application, []}, extra_applications: [:logger, :crypto, :ssl] ++ nx]
  end

  # Mix without Hex cannot load a project that lists a Hex package, so a ready library is left
  # out. With a ready Nx all are left out: most of the others would bring a second Nx.
  defp deps(%{nx: _}), do: []

  defp deps(ready) do
    [
      {:nx, "~> 0.12.1 or ~> 0.13.1"},
      {:erlport, "~> 0.11", optional: true},
      {:kino, "~> 0.14", optional: true},
      {:axon, "~> 0.8", only: :test},
      {:scholar, "~> 0.4", only: :test},
      {:ex_doc, "~> 0.34", only: :docs}
    ]
    |> Enum.reject(&Map.has_key?(ready, elem(&1, 0)))
  end

  # Mix doesn't notice when a ready library changes, so each set of them gets its own build
  # folder, with its own inlined Nx code and consolidated protocols.
  defp ready_options(ready) when ready == %{}, do: []

  defp ready_options(ready) do
    stamps = for {app, ebin} <- Enum.sort(ready), do: {ebin, File.read!("#{ebin}/#{app}.app")}
    [build_path: "_build/ready-#{:erlang.phash2(stamps)}", prune_code_paths: false]
  end

  # Compiled libraries outside Mix's care, as %{app => ebin}. The first folder wins.
  defp ready_libraries do
    folders = String.split(System.get_env("ERL_LIBS", ""), ":", trim: true)

    for folder <- Enum.reverse(folders ++ ["~/.local/share/erlang/lib"]),
        file <- Path.wildcard(Path.join(Path.expand(folder), "*/ebin/*.app")),
        into: %{},
        do: {String.to_atom(Path.basename(file, ".app")), Path.dirname(file)}
  end
end
