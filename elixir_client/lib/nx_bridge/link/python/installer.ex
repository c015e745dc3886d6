defmodule NxBridge.Link.Python.Installer do
  @moduledoc false
  # Runs bridge/install.py. The work is done in Python because OTP has no file lock that is
  # released when its holder dies.

  alias NxBridge.Error
  alias NxBridge.Link.Python.Source

  @type result :: :ok | {:error, Error.t()}

  @doc "Checks that `python` has the sidecar's dependencies."
  @spec check(Path.t()) :: result()
  def check(python), do: run(python, ["check"])

  @doc "Builds an environment in `folder`, showing progress on standard error."
  @spec build(Path.t(), Path.t(), [String.t()]) :: result()
  def build(python, folder, extras), do: run(python, ["build", folder | extras])

  defp run(python, arguments) do
    # A port's messages, and its exit signal, must stay out of the caller's mailbox.
    fn ->
      script = Path.join(Source.root(), "bridge/install.py")

      {:spawn_executable, python}
      |> Port.open([
        :binary,
        :exit_status,
        :stderr_to_stdout,
        line: 65_536,
        args: ["-P", script | arguments]
      ])
      |> follow("#{python} could not run #{script}")
    end
    |> Task.async()
    |> Task.await(:infinity)
  end

  defp follow(port, failure) do
    receive do
      {^port, {:data, {_, "error: " <> message}}} ->
        follow(port, message)

      {^port, {:data, {_, line}}} ->
        IO.puts(:stderr, ["nx_bridge: ", String.replace_invalid(line)])
        follow(port, failure)

      {^port, {:exit_status, 0}} ->
        :ok

      {^port, {:exit_status, _}} ->
        {:error, Error.new(:python, failure)}
    end
  end
end
