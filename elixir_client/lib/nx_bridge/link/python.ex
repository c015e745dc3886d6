defmodule NxBridge.Link.Python do
  @moduledoc false
  # Decides which interpreter runs a client's sidecar: NX_BRIDGE_PYTHON, or else the private
  # environment for the client's platform, which is built on first use.

  alias NxBridge.Link.Python.{Environment, Installer, Interpreter, Source}

  @type t :: %{executable: Path.t(), env: [{String.t(), String.t()}]}

  @spec resolve(keyword()) :: {:ok, t()} | {:error, NxBridge.Error.t()}
  def resolve(client_config) do
    if name = override() do
      with {:ok, executable} <- Interpreter.named(name), :ok <- Installer.check(executable) do
        # The user's own interpreter may get its packages from the user's PYTHONPATH.
        launch(executable, String.split(System.get_env("PYTHONPATH", ""), ":", trim: true))
      end
    else
      with {:ok, executable} <- Environment.for_platform(platform(client_config)),
           do: launch(executable, [])
    end
  end

  @spec override() :: String.t() | nil
  def override do
    with "" <- System.get_env("NX_BRIDGE_PYTHON"), do: nil
  end

  # `:devices` counts CPU devices, so it asks for the CPU.
  defp platform(config), do: config[:platform] || if(config[:devices], do: :cpu)

  defp launch(executable, paths) do
    env = [{"PYTHONPATH", Enum.join([Source.root() | paths], ":")}]
    {:ok, %{executable: executable, env: env ++ huge_pages()}}
  end

  # Huge pages speed up reading weights. glibc takes this only at a process's start, and the user's
  # own settings come later, so they win. From 2.39 on it refuses a list that ends in a colon.
  defp huge_pages do
    users = String.split(System.get_env("GLIBC_TUNABLES", ""), ":", trim: true)

    if String.downcase(System.get_env("NX_BRIDGE_TUNING", "")) in ~w(off 0 false),
      do: [],
      else: [{"GLIBC_TUNABLES", Enum.join(["glibc.malloc.hugetlb=1" | users], ":")}]
  end
end
