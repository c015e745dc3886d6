defmodule NxBridge.Link.Python do
  @moduledoc false
  # Finds the interpreter that runs a client's sidecar.

  @checkout Path.expand("../../../..", __DIR__)

  @type t :: %{executable: Path.t(), env: [{String.t(), String.t()}]}

  @spec resolve(keyword()) :: {:ok, t()} | {:error, Exception.t()}
  def resolve(_client_config) do
    name = System.get_env("NX_BRIDGE_PYTHON", "python3")

    case System.find_executable(name) do
      nil ->
        message =
          "cannot run #{inspect(name)}: set NX_BRIDGE_PYTHON to an interpreter of " <>
            "Python 3.11 or later"

        {:error, struct!(NxBridge.Error, reason: :no_python, message: message)}

      executable ->
        {:ok, %{executable: executable, env: [{"PYTHONPATH", @checkout}]}}
    end
  end
end
