defmodule NxBridge.Link.Connection do
  @moduledoc false
  # Owns a main channel, and hands each reply to its caller. It never writes once it is open, so it
  # can always read: if both sides waited to write, they would deadlock. It ends with
  # `{:shutdown, %NxBridge.Error{}}`, which every waiting caller raises.

  use GenServer

  alias NxBridge.{Error, Link}
  alias NxBridge.Link.{Client, Collector, Frame, Pool, Sidecar}

  @version Mix.Project.config()[:version]
  @hello_ms 120_000
  @last_words_ms 1_500

  @spec open(atom(), keyword()) :: {:ok, Link.t()} | {:error, Error.t()}
  def open(name, config) do
    {:ok, pid} = GenServer.start_link(__MODULE__, [])
    GenServer.call(pid, {:open, name, config}, :infinity)
  catch
    :exit, {reason, _call} -> {:error, as_error(reason)}
  end

  @spec write!(Link.t(), iodata()) :: :ok
  def write!(link, frame),
    do: with(:closed <- Sidecar.write(link.transport, frame), do: raise(cause(link)))

  @spec call(Link.t(), atom(), map(), iodata()) :: Frame.outcome()
  def call(link, op, fields, payload) do
    id = System.unique_integer([:positive])
    frame = Frame.request(op, id, fields, payload)
    ref = :erlang.monitor(:process, link.owner, alias: :reply_demonitor)
    if expect(link, id, ref), do: Sidecar.write(link.transport, frame)

    receive do
      {^ref, outcome} -> outcome
      {:DOWN, ^ref, _, _, reason} -> {:error, as_error(reason)}
    end
  end

  defp expect(link, id, ref) do
    :ets.insert(link.pending, {id, ref})
  rescue
    ArgumentError -> false
  end

  @doc "Why a channel broke, once the connection has found out."
  @spec cause(Link.t()) :: Error.t()
  def cause(link) do
    ref = Process.monitor(link.owner)

    receive do
      {:DOWN, ^ref, _, _, reason} -> as_error(reason)
    after
      @last_words_ms ->
        Process.demonitor(ref, [:flush])
        Error.new(:disconnected, "a side channel to the sidecar closed")
    end
  end

  @doc "Gives up on a running call. A device can't be interrupted, so the sidecar is killed."
  @spec abandon(Link.t(), String.t()) :: Error.t()
  def abandon(link, why) do
    GenServer.cast(link.owner, {:kill, why})
    cause(link)
    Error.new(:timeout, why <> "; the sidecar was restarted, and its tensors are lost")
  end

  defp as_error({:shutdown, %Error{} = error}), do: error
  defp as_error(:noproc), do: Link.ended()
  defp as_error(reason), do: Error.new(:disconnected, Exception.format_exit(reason))

  @impl true
  def init([]) do
    Process.flag(:trap_exit, true)
    {:ok, %{sidecar: nil, link: nil, buffer: <<>>, opening: nil}}
  end

  @impl true
  def handle_call({:open, name, config}, from, state) do
    case Sidecar.start(name, config) do
      {:ok, sidecar} ->
        Sidecar.write(sidecar.port, Frame.request(:hello, 1, hello(config), []))
        Process.send_after(self(), :hello_overdue, @hello_ms)
        {:noreply, %{state | sidecar: sidecar, opening: {from, name}}}

      {:error, error} ->
        {:stop, {:shutdown, error}, state}
    end
  end

  @impl true
  def handle_cast({:kill, why}, state),
    do: stop(state, :disconnected, "the sidecar was restarted, because " <> why)

  @impl true
  def handle_info(:hello_overdue, %{opening: nil} = state), do: {:noreply, state}
  def handle_info(:hello_overdue, state), do: stop(state, :startup, "the sidecar did not start")

  def handle_info({:EXIT, pid, reason}, state) when is_pid(pid) and reason != :normal,
    do: stop(state, :disconnected, Exception.format_exit(reason))

  def handle_info(message, state) do
    case Sidecar.handle(state.sidecar, message) do
      {:data, data} when state.buffer == <<>> -> deliver(data, state)
      {:data, data} -> deliver(state.buffer <> data, state)
      {:ok, sidecar} -> {:noreply, %{state | sidecar: sidecar}}
      {:ended, why} -> stop(state, if(state.opening, do: :startup, else: :disconnected), why)
    end
  end

  @impl true
  def terminate(_reason, state) do
    if state.link, do: Client.withdraw(state.link)
    if state.sidecar, do: Sidecar.stop(state.sidecar)
  end

  defp deliver(buffer, state) do
    case {Frame.split(buffer), state.link} do
      {:more, _} ->
        {:noreply, %{state | buffer: buffer}}

      {:error, _} ->
        stop(state, :disconnected, "the sidecar sent a malformed frame")

      {{:ok, _id, outcome, rest}, nil} ->
        welcomed(outcome, %{state | buffer: rest})

      {{:ok, id, outcome, rest}, link} ->
        for {_id, ref} <- :ets.take(link.pending, id), do: send(ref, {ref, outcome})
        deliver(rest, state)
    end
  end

  defp hello(config) do
    config
    |> Keyword.take([:platform, :devices, :preallocate, :memory_fraction, :plugin])
    |> Map.new(fn
      {:memory_fraction, fraction} -> {:memory_fraction, fraction / 1}
      {:plugin, plugin} -> {:plugin, Map.new(plugin)}
      setting -> setting
    end)
    |> Map.put(:protocol, Frame.protocol())
  end

  defp welcomed({:ok, %{"version" => @version} = welcome, _}, state) do
    {from, name} = state.opening
    <<session::59, _::5>> = :crypto.strong_rand_bytes(8)
    {:ok, pool} = Pool.start_link({:local, welcome["side"]}, welcome["key"])

    link = %Link{
      client: name,
      session: session,
      owner: self(),
      transport: state.sidecar.port,
      pending: :ets.new(:pending, [:public]),
      pool: pool,
      platform: String.to_atom(welcome["platform"]),
      devices: Enum.map(welcome["devices"], & &1["kind"])
    }

    link = %{link | collector: Collector.start_link(link)}
    GenServer.reply(from, {:ok, link})
    deliver(state.buffer, %{state | link: link, opening: nil})
  end

  defp welcomed({:error, error}, state), do: stop(state, error.reason, error.message)

  defp welcomed({_, welcome, _}, state) do
    stop(
      state,
      :version,
      "the sidecar is version #{welcome["version"]}, but :nx_bridge is #{@version}: " <>
        "unset NX_BRIDGE_PYTHON, or install the matching nx-bridge there"
    )
  end

  defp stop(state, reason, message), do: {:stop, {:shutdown, Error.new(reason, message)}, state}
end
