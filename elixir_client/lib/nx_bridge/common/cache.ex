defmodule NxBridge.Common.Cache do
  @moduledoc false
  # Bounded caches that callers read directly. On a miss one caller computes the value, in its own
  # process, while the others wait. The least recently used entries go first; an executable is freed
  # with the last entry that holds its handle. No entry keeps a tensor alive.

  use GenServer

  alias NxBridge.Common.{Captured, Lock}

  @tables [
    signatures: NxBridge.Common.Cache.Signatures,
    functions: NxBridge.Common.Cache.Functions,
    fast_paths: NxBridge.Common.Cache.FastPaths,
    traces: NxBridge.Common.Cache.Traces,
    plans: NxBridge.Common.Cache.Plans,
    executables: NxBridge.Common.Cache.Executables,
    donors: NxBridge.Common.Cache.Donors,
    layouts: NxBridge.Common.Cache.Layouts,
    notices: NxBridge.Common.Cache.Notices
  ]
  @default_size 1024

  @type kind ::
          :signatures
          | :functions
          | :fast_paths
          | :traces
          | :plans
          | :executables
          | :donors
          | :layouts
          | :notices

  @spec start_link(term()) :: GenServer.on_start()
  def start_link(_arg), do: GenServer.start_link(__MODULE__, [], name: __MODULE__)

  @spec get(kind(), term()) :: term() | nil
  # Few keys hold a tensor, and only a miss pays for the search.
  def get(kind, key), do: read(kind, key) || read(kind, Captured.key(key))

  defp read(kind, key) do
    with {used, value} <- :ets.lookup_element(table(kind), key, 2, nil) do
      :atomics.put(used, 1, :erlang.monotonic_time())
      Captured.revive(value)
    end
  rescue
    ArgumentError ->
      reraise NxBridge.Error.new(:startup, "the :nx_bridge application is not started"),
              __STACKTRACE__
  end

  @spec fetch(kind(), term(), (-> value)) :: value when value: term()
  def fetch(kind, key, fun), do: fetch_weakly(kind, key, fn _weak -> fun.() end)

  # `fun` gets the key as it is stored, which differs only if it holds a tensor.
  defp fetch_weakly(kind, key, fun) do
    with nil <- read(kind, key),
         weak = Captured.key(key),
         nil <- if(weak !== key, do: read(kind, weak)) do
      Lock.with_lock({kind, :erlang.phash2(weak, 2 ** 32)}, fn ->
        read(kind, weak) || write(kind, weak, fun.(weak))
      end)
    end
  end

  @doc """
  A small term that stands for a function in keys.

  A model's closure holds its whole graph, which takes long to hash but no time to compare with
  itself. So a process remembers its last function, unless that would keep a tensor alive.
  """
  @spec identity(function()) :: reference()
  def identity(fun) do
    case Process.get(__MODULE__) do
      {^fun, id} ->
        id

      _other ->
        entry = &{make_ref(), &1 === fun or Captured.handles(fun) == []}
        {id, plain?} = fetch_weakly(:functions, fun, entry)
        if plain?, do: Process.put(__MODULE__, {fun, id})
        id
    end
  end

  @spec put(kind(), term(), value) :: value when value: term()
  def put(kind, key, value), do: write(kind, Captured.key(key), value)

  defp write(kind, key, value) do
    used = :atomics.new(1, [])
    :atomics.put(used, 1, :erlang.monotonic_time())
    :ets.insert(table(kind), {key, {used, Captured.weaken(value)}})
    size = Application.get_env(:nx_bridge, :cache_size, @default_size)
    if :ets.info(table(kind), :size) > size, do: evict(table(kind), div(size * 3 + 3, 4))
    value
  end

  @doc "Drops the half that was used longest ago."
  @spec halve(kind()) :: non_neg_integer()
  def halve(kind), do: evict(table(kind), div(:ets.info(table(kind), :size), 2))

  # Keys can be large, so entries are picked and deleted by their stamps.
  defp evict(table, keep) do
    stale =
      :ets.select(table, [{{:_, {:"$1", :_}}, [], [:"$1"]}])
      |> Enum.sort_by(&:atomics.get(&1, 1), :desc)
      |> Enum.drop(keep)
      |> Map.from_keys(true)

    :ets.select_delete(table, [
      {{:_, {:"$1", :_}}, [{:is_map_key, :"$1", {:const, stale}}], [true]}
    ])
  end

  for {kind, table} <- @tables, do: defp(table(unquote(kind)), do: unquote(table))

  @impl true
  def init([]) do
    for {_kind, name} <- @tables,
        do: :ets.new(name, [:public, :named_table, read_concurrency: true])

    {:ok, nil}
  end
end
