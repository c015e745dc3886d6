defmodule NxBridge.Link.Client do
  @moduledoc false
  # Keeps one client connected: starts a connection when a caller needs one, publishes it, and
  # backs off while connections keep ending early.

  use GenServer, restart: :transient

  alias NxBridge.{Error, Link}
  alias NxBridge.Link.{Config, Connection}

  @stable_ms 10_000
  @max_delay_ms 5_000

  @spec current(atom()) :: Link.t() | nil
  def current(name), do: :persistent_term.get({__MODULE__, name}, nil)

  @spec connect!(atom()) :: Link.t()
  def connect!(name) do
    config = Config.fetch!(name)

    unless Process.whereis(NxBridge.Link.Clients) do
      raise Error.new(:startup, "the :nx_bridge application is not started")
    end

    pid =
      case DynamicSupervisor.start_child(NxBridge.Link.Clients, {__MODULE__, name}) do
        {:ok, pid} -> pid
        {:error, {:already_started, pid}} -> pid
      end

    case GenServer.call(pid, {:connect, config, System.monotonic_time()}, :infinity) do
      {:ok, link} -> link
      {:error, error} -> raise error
    end
  end

  @doc "Ends the client's connection, and with it a sidecar that it owns."
  @spec stop(atom()) :: :ok
  def stop(name) do
    for {pid, _} <- Registry.lookup(NxBridge.Link.Registry, name),
        do: DynamicSupervisor.terminate_child(NxBridge.Link.Clients, pid)

    :ok
  end

  @doc "Stops offering a connection, before its callers learn that it has ended."
  @spec withdraw(Link.t()) :: :ok
  def withdraw(%Link{client: name, session: session}) do
    with %Link{session: ^session} <- current(name), do: :persistent_term.erase({__MODULE__, name})
    :ok
  end

  @spec start_link(atom()) :: GenServer.on_start()
  def start_link(name),
    do: GenServer.start_link(__MODULE__, name, name: {:via, Registry, {Link.Registry, name}})

  @impl true
  def init(name) do
    Process.flag(:trap_exit, true)
    {:ok, %{name: name, link: nil, started: nil, attempts: 0, failure: nil}}
  end

  @impl true
  def handle_call({:connect, config, asked}, _from, state) do
    case {current(state.name), state.failure} do
      {%Link{} = link, _} -> {:reply, {:ok, link}, state}
      # Those who waited for an attempt share its outcome.
      {nil, {at, error}} when at > asked -> {:reply, {:error, error}, state}
      {nil, _} -> attempt(back_off(state), config)
    end
  end

  @impl true
  def handle_info({:EXIT, pid, _reason}, %{link: %Link{owner: pid} = link} = state) do
    withdraw(link)
    {:noreply, %{state | link: nil}}
  end

  def handle_info({:EXIT, _earlier, _reason}, state), do: {:noreply, state}

  @impl true
  def terminate(_reason, state), do: if(state.link, do: withdraw(state.link))

  defp back_off(%{started: started, attempts: attempts} = state) do
    if started && now() - started < @stable_ms do
      Process.sleep(min(100 * (2 ** min(attempts - 1, 10) - 1), @max_delay_ms))
      %{state | attempts: attempts + 1}
    else
      %{state | attempts: 1}
    end
  end

  defp attempt(state, config) do
    case Connection.open(state.name, config) do
      {:ok, link} ->
        :persistent_term.put({__MODULE__, state.name}, link)
        {:reply, {:ok, link}, %{state | link: link, started: now(), failure: nil}}

      {:error, error} ->
        failure = {System.monotonic_time(), error}
        {:reply, {:error, error}, %{state | link: nil, started: now(), failure: failure}}
    end
  end

  defp now, do: System.monotonic_time(:millisecond)
end
