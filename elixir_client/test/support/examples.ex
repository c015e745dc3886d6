defmodule NxBridge.Examples do
  @moduledoc false
  # Runs the scripts in examples/.

  @folder Path.expand("../../../examples", __DIR__)

  # The script's variables. It gets its own process, because it sets Nx's defaults.
  def run_example(name) do
    Task.async(fn ->
      {{_value, variables}, _printed} =
        ExUnit.CaptureIO.with_io(fn -> Code.eval_file(name, @folder) end)

      Map.new(variables)
    end)
    |> Task.await(:infinity)
  end
end
