defmodule NxBridge.Link.Sidecar do
  @moduledoc false
  # A sidecar that the client owns, as a port. Frames use descriptors 3 and 4, because libraries
  # print to stdout. Erlang then captures no output, so a second port reads it through a FIFO. That
  # also catches what is printed before Python runs and as it aborts.

  @behaviour NxBridge.Link.Transport

  require Logger

  alias NxBridge.Error
  alias NxBridge.Link.{Python, Socket}

  defstruct [:name, :port, :os_pid, :log, tail: []]

  @type t :: %__MODULE__{}

  @version Mix.Project.config()[:version]
  @tail_lines 20
  @drain_ms 300

  @relay ~S(mkfifo -m 600 "$1" && echo ready && exec cat "$1")
  @launch ~S(exec >"$1" 2>&1 </dev/null; rm -f "$1"; shift; exec "$@")

  @impl true
  def start(name, config) do
    fifo =
      Path.join(System.tmp_dir!(), "nx_bridge-#{Base.encode16(:crypto.strong_rand_bytes(8))}")

    with {:ok, python} <- Python.resolve(config), {:ok, log} <- relay(fifo) do
      env = for {key, value} <- python.env, do: {to_charlist(key), to_charlist(value)}
      args = [fifo, python.executable, "-u", "-P", "-m", "bridge.transport.port"]
      port = shell(@launch, args, [:nouse_stdio, :stream, env: env])
      os_pid = with {:os_pid, os_pid} <- Port.info(port, :os_pid), do: os_pid
      {:ok, %__MODULE__{name: name, port: port, os_pid: os_pid, log: log}, port}
    end
  end

  defp relay(fifo) do
    log = shell(@relay, [fifo], [:stderr_to_stdout, line: 4096])

    receive do
      {^log, {:data, {:eol, "ready"}}} -> {:ok, log}
      {^log, other} -> {:error, Error.new(:startup, "cannot create #{fifo}: #{inspect(other)}")}
    end
  end

  defp shell(script, args, opts) do
    args = ["-c", script, "nx_bridge" | args]
    Port.open({:spawn_executable, "/bin/sh"}, [:binary, :exit_status, args: args] ++ opts)
  end

  @impl true
  def hello(config) do
    config
    |> Keyword.take([:platform, :devices, :preallocate, :memory_fraction, :plugin])
    |> Map.new(fn
      {:memory_fraction, fraction} -> {:memory_fraction, fraction / 1}
      {:plugin, plugin} -> {:plugin, Map.update(Map.new(plugin), :options, %{}, &Map.new/1)}
      setting -> setting
    end)
  end

  @impl true
  def welcomed(_sidecar, %{"version" => @version, "side" => path}), do: {:ok, Socket.local(path)}

  def welcomed(_sidecar, welcome) do
    {:error,
     Error.new(
       :version,
       "the sidecar is version #{welcome["version"]}, but :nx_bridge is #{@version}: " <>
         "unset NX_BRIDGE_PYTHON, or install the matching nx-bridge there"
     )}
  end

  @impl true
  def write(port, frame) do
    Port.command(port, frame)
    :ok
  rescue
    ArgumentError -> :closed
  end

  @impl true
  def handle(%{port: port, log: log} = sidecar, message) do
    case message do
      {^port, {:data, data}} -> {:data, data}
      {^port, {:exit_status, status}} -> ended(sidecar, "exited with status #{status}")
      {:EXIT, ^port, reason} -> ended(sidecar, "closed its port (#{inspect(reason)})")
      {^log, {:data, {_eol, line}}} -> {:ok, logged(sidecar, line)}
      {^log, {:exit_status, _}} -> {:ok, %{sidecar | log: nil}}
      _other -> {:ok, sidecar}
    end
  end

  defp logged(sidecar, line) do
    line = String.replace_invalid(line)
    level = if line =~ ~r/^(WARNING|ERROR|[EF]\d{4} )/, do: :warning, else: :info
    Logger.log(level, "NxBridge sidecar #{inspect(sidecar.name)}: #{line}")
    %{sidecar | tail: Enum.take([line | sidecar.tail], @tail_lines)}
  end

  defp ended(sidecar, how) do
    case drain(sidecar, System.monotonic_time(:millisecond) + @drain_ms).tail do
      [] ->
        {:ended, "the sidecar #{how}, and logged nothing"}

      tail ->
        {:ended, "the sidecar #{how}. Its log ends:\n" <> Enum.join(Enum.reverse(tail), "\n")}
    end
  end

  defp drain(%{log: nil} = sidecar, _deadline), do: sidecar

  defp drain(%{log: log} = sidecar, deadline) do
    receive do
      {^log, _} = message ->
        with {:ok, sidecar} <- handle(sidecar, message), do: drain(sidecar, deadline)
    after
      max(deadline - System.monotonic_time(:millisecond), 0) -> sidecar
    end
  end

  # Closing the port would wait for unwritten frames, so the sidecar is killed.
  @impl true
  def stop(%{port: port, os_pid: os_pid}) do
    if Port.info(port), do: :os.cmd(~c"kill -KILL #{os_pid}")
    :ok
  end
end
