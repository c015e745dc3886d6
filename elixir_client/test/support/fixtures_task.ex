defmodule Mix.Tasks.NxBridge.Fixtures do
  @shortdoc "Regenerates the exported programs that pytest runs"
  @moduledoc """
  Regenerates `tests/fixtures/programs`. Run it after changing what the encoder writes:

      MIX_ENV=test mix nx_bridge.fixtures
  """

  use Mix.Task

  alias NxBridge.Fixtures

  @requirements ["app.start"]

  @impl true
  def run([]) do
    File.rm_rf!(Fixtures.folder())
    count = length(Fixtures.write(Fixtures.folder()))
    Mix.shell().info("Wrote #{count} programs with Nx #{Fixtures.nx_version()}")
  end
end
