defmodule NxBridge.Link.Collector do
  @moduledoc false
  # Frees in the sidecar what no process holds any more.
  #
  # The VM can't see device memory, so it has no reason to collect a handle. Callers therefore count
  # the bytes that they allocate, and whoever passes the budget collects its own heap and sweeps.
  # Garbage in other heaps looks live, so all heaps are collected whenever the live bytes double.
  # Small tensors take as much heap as device memory, so the VM collects them in time by itself, and
  # their number only prompts a sweep.

  use GenServer

  alias NxBridge.Link
  alias NxBridge.Link.{Connection, Weak}

  @enforce_keys [:counters, :young, :old]
  defstruct [:pid | @enforce_keys]

  @type t :: %__MODULE__{}

  # Slots of `counters`.
  @last_id 1
  @allowance 2
  @next_sweep 3

  @min_budget 32 * 1024 * 1024
  # What a handle costs the sidecar whatever its size.
  @handle_bytes 1024
  @handles_a_sweep 256
  @min_mark 256 * 1024 * 1024
  @heaps_ms 1000
  @idle_ms 500
  @frees_a_frame 100_000
  @scan_words 30_000

  @doc "Called by the connection, which owns the tables."
  @spec start_link(Link.t()) :: t()
  def start_link(link) do
    # With `write_concurrency`, a sweep missed keys.
    [young, old] = for name <- [:young, :old], do: :ets.new(name, [:public])
    collector = %__MODULE__{counters: :atomics.new(3, []), young: young, old: old}
    :atomics.put(collector.counters, @allowance, @min_budget)
    :atomics.put(collector.counters, @next_sweep, @handles_a_sweep)
    {:ok, pid} = GenServer.start_link(__MODULE__, %{link | collector: collector})
    %{collector | pid: pid}
  end

  @doc "The first of `count` fresh ids, after a collection if the budget is spent."
  @spec reserve(Link.t(), non_neg_integer(), integer()) :: pos_integer()
  def reserve(%{collector: %{counters: counters}} = link, count, bytes) do
    spent? = :atomics.get(counters, @allowance) < 0
    last = :atomics.add_get(counters, @last_id, count)

    # A hook can't wait for the main channel, which may be waiting for the hook.
    if (spent? or last > :atomics.get(counters, @next_sweep)) and not Link.in_hook?(link) do
      :atomics.put(counters, @next_sweep, last + @handles_a_sweep)
      if spent?, do: :erlang.garbage_collect()
      sweep(link, if(spent?, do: :spent, else: :due))
    end

    :atomics.sub(counters, @allowance, max(bytes, count * @handle_bytes))
    last - count + 1
  end

  @doc "Watches the handles with ids from `first` on, which take `sizes` bytes."
  @spec watch(Link.t(), pos_integer(), Weak.t(), [non_neg_integer()]) :: true
  def watch(link, first, weak, sizes) do
    :ets.insert(link.collector.young, {first, weak, :all, sizes})
  rescue
    ArgumentError -> reraise Connection.cause(link), __STACKTRACE__
  end

  @doc """
  Returns once the frees are sent. `:due` and `:spent`, which renews the budget, skip old handles if
  they were looked at lately. `:everywhere` first collects the garbage of every process.
  """
  @spec sweep(Link.t(), :due | :spent | :all | :everywhere) :: :ok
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
  def handle_call({:sweep, which}, _from, state), do: {:reply, :ok, collect(state, which)}

  @impl true
  def handle_info(:idle, state) do
    Process.send_after(self(), :idle, @idle_ms)
    {:noreply, collect(state, :due)}
  end

  defp collect(%{link: %{collector: collector} = link} = state, which) do
    heaps? = which == :everywhere or (state.live > state.mark and now() >= state.heaps_due)
    state = if heaps?, do: collect_heaps(state), else: state
    started = now()
    old? = heaps? or which == :all or started >= state.old_due

    # Looking at a handle revives it, so a process that ends at once does the looking.
    {:swept, dead, grown, old_done} = briefly(fn -> scan(collector, old?) end)

    for ids <- Enum.chunk_every(dead, @frees_a_frame), do: Link.cast!(link, :free, %{ids: ids})
    live = state.live + grown

    if which != :due,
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

  # Each kind of slow work gets a twentieth of the time at most, however much of it there is.
  defp next_due(started, done), do: started + 20 * (done - started)

  defp briefly(fun) do
    {pid, ref} = Process.spawn(fn -> exit(fun.()) end, [:monitor, min_heap_size: @scan_words])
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

  # A row has the handles of one request that are not yet freed.
  defp scan(%{young: young, old: old}, old?) do
    rows = if old?, do: :ets.tab2list(old), else: []

    {gone, shrunk} =
      for {key, _weak, _ids, _sizes} = row <- rows, reduce: {[], 0} do
        {dead, shrunk} ->
          case sift(row, dead) do
            {^row, dead} -> {dead, shrunk}
            {nil, dead} -> :ets.delete(old, key) && {dead, shrunk + bytes(row)}
            {rest, dead} -> :ets.insert(old, rest) && {dead, shrunk + bytes(row) - bytes(rest)}
          end
      end

    old_done = now()

    {dead, grown} =
      for {key, _weak, _ids, _sizes} = row <- :ets.tab2list(young), reduce: {gone, 0} do
        {dead, grown} ->
          :ets.delete(young, key)

          case sift(row, dead) do
            {nil, dead} -> {dead, grown}
            {rest, dead} -> :ets.insert(old, rest) && {dead, grown + bytes(rest)}
          end
      end

    {:swept, dead, grown - shrunk, old_done}
  rescue
    # The tables ended with the connection.
    ArgumentError -> {:swept, [], 0, now()}
  end

  # What is left of a row, and `dead` with the ids that it lost.
  defp sift({key, weak, _ids, sizes} = row, dead) do
    case Weak.held(weak) do
      :all ->
        {row, dead}

      :none ->
        {nil, ids(row) ++ dead}

      {each, weak} ->
        {held, dropped} = Enum.split_with(:lists.zip3(each, ids(row), sizes), &elem(&1, 0))
        {_held, ids, sizes} = :lists.unzip3(held)
        {{key, weak, ids, sizes}, Enum.map(dropped, &elem(&1, 1)) ++ dead}
    end
  end

  defp ids({first, _weak, :all, sizes}), do: :lists.seq(first, first + length(sizes) - 1)
  defp ids({_first, _weak, ids, _sizes}), do: ids

  defp bytes({_first, _weak, _ids, sizes}), do: Enum.sum(sizes)
  defp now, do: System.monotonic_time(:microsecond)
end
