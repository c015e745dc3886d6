defmodule NxBridge.Link.Collector do
  @moduledoc false
  # Frees in the sidecar what no process holds any more.
  #
  # The VM can't see device memory, so it has no reason to collect a handle. Callers therefore count
  # the bytes that they allocate, and whoever passes the budget collects its own heap and sweeps.
  # Garbage in other heaps looks live, so all heaps are collected whenever the live bytes double.

  use GenServer

  alias NxBridge.Link
  alias NxBridge.Link.{Connection, Handle}

  @enforce_keys [:counters, :young, :old]
  defstruct [:pid | @enforce_keys]

  @type t :: %__MODULE__{}

  # Slots of `counters`.
  @last_id 1
  @allowance 2

  @min_budget 32 * 1024 * 1024
  # What a handle costs both sides whatever its size, so that tiny tensors are swept too.
  @handle_bytes 16 * 1024
  @min_mark 256 * 1024 * 1024
  @heaps_ms 1000
  @idle_ms 500
  @frees_a_frame 100_000

  @doc "Called by the connection, which owns the tables."
  @spec start_link(Link.t()) :: t()
  def start_link(link) do
    # With `write_concurrency`, a sweep missed keys.
    [young, old] = for name <- [:young, :old], do: :ets.new(name, [:public])
    collector = %__MODULE__{counters: :atomics.new(2, []), young: young, old: old}
    :atomics.put(collector.counters, @allowance, @min_budget)
    {:ok, pid} = GenServer.start_link(__MODULE__, %{link | collector: collector})
    %{collector | pid: pid}
  end

  @doc "The first of `count` fresh ids, after a collection if the budget is spent."
  @spec reserve(Link.t(), non_neg_integer(), integer()) :: pos_integer()
  def reserve(%{collector: %{counters: counters}} = link, count, bytes) do
    # A hook can't wait for the main channel, which may be waiting for the hook.
    if :atomics.get(counters, @allowance) < 0 and not Link.in_hook?(link) do
      :erlang.garbage_collect()
      sweep(link, :due)
    end

    :atomics.sub(counters, @allowance, max(bytes, count * @handle_bytes))
    :atomics.add_get(counters, @last_id, count) - count + 1
  end

  @spec watch(Link.t(), pos_integer(), [{pos_integer(), binary(), non_neg_integer()}]) :: true
  def watch(_link, _first, []), do: true

  def watch(link, first, watches) do
    :ets.insert(link.collector.young, {first, watches})
  rescue
    ArgumentError -> reraise Connection.cause(link), __STACKTRACE__
  end

  @doc """
  Returns once the frees are sent. `:due` skips old handles if they were looked at lately, and
  `:everywhere` first collects the garbage of every process.
  """
  @spec sweep(Link.t(), :due | :all | :everywhere) :: :ok
  def sweep(link, which) do
    GenServer.call(link.collector.pid, {:sweep, which}, :infinity)
  catch
    # The connection has ended, and the caller's next request says so.
    :exit, _reason -> :ok
  end

  @impl true
  def init(link) do
    Process.send_after(self(), :idle, @idle_ms)
    {:ok, %{link: link, live: 0, mark: @min_mark, old_due: now(), heaps_due: now()}}
  end

  @impl true
  def handle_call({:sweep, which}, _from, state),
    do: {:reply, :ok, collect(state, which, :refill)}

  @impl true
  def handle_info(:idle, state) do
    Process.send_after(self(), :idle, @idle_ms)
    {:noreply, collect(state, :due, :keep)}
  end

  defp collect(%{link: %{collector: collector} = link} = state, which, allowance) do
    heaps? = which == :everywhere or (state.live > state.mark and now() >= state.heaps_due)
    state = if heaps?, do: collect_heaps(state), else: state
    started = now()
    old? = heaps? or which == :all or started >= state.old_due

    # Looking at a handle revives it, so a process that ends at once does the looking.
    {:swept, dead, grown, old_done} = briefly(fn -> scan(collector, old?) end)

    for ids <- Enum.chunk_every(dead, @frees_a_frame), do: Link.cast!(link, :free, %{ids: ids})
    live = state.live + grown

    if allowance == :refill,
      do: :atomics.put(collector.counters, @allowance, max(@min_budget, div(live, 4)))

    mark = max(@min_mark, 2 * live)

    %{
      state
      | live: live,
        mark: if(heaps?, do: mark, else: min(mark, state.mark)),
        old_due: if(old?, do: next_due(started, old_done), else: state.old_due)
    }
  rescue
    NxBridge.Error -> state
  end

  # Each kind of slow work gets a tenth of the time at most, however much of it there is.
  defp next_due(started, done), do: started + 10 * (done - started)

  defp briefly(fun) do
    {pid, ref} = spawn_monitor(fn -> exit(fun.()) end)
    receive(do: ({:DOWN, ^ref, _, ^pid, result} -> result))
  end

  # A process that is inside native code answers late, and is not waited for.
  defp collect_heaps(state) do
    started = now()

    briefly(fn ->
      :timer.kill_after(@heaps_ms)
      asked = for pid <- Process.list(), do: :erlang.garbage_collect(pid, async: :heap)
      for :async <- asked, do: receive(do: ({:garbage_collect, :heap, _done?} -> :ok))
      :normal
    end)

    %{state | heaps_due: next_due(started, now())}
  end

  defp scan(%{young: young, old: old}, old?) do
    test = Handle.holding_test()
    held? = fn {_id, weak, _size} -> test.(weak) end
    gone = if old?, do: Enum.reject(:ets.tab2list(old), held?), else: []
    for {id, _weak, _size} <- gone, do: :ets.delete(old, id)
    old_done = now()

    {held, dropped} =
      :ets.tab2list(young)
      |> Enum.flat_map(fn {first, watches} -> :ets.delete(young, first) && watches end)
      |> Enum.split_with(held?)

    :ets.insert(old, held)
    {:swept, Enum.map(gone ++ dropped, &elem(&1, 0)), bytes(held) - bytes(gone), old_done}
  rescue
    # The tables ended with the connection.
    ArgumentError -> {:swept, [], 0, now()}
  end

  defp bytes(watches), do: Enum.reduce(watches, 0, &(elem(&1, 2) + &2))
  defp now, do: System.monotonic_time(:microsecond)
end
