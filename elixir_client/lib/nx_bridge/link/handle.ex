defmodule NxBridge.Link.Handle do
  @moduledoc false
  # Names a tensor or an executable in a sidecar, and frees it when no process holds it any more.
  #
  # That takes no NIF. A handle holds an `:atomics`, which the VM counts references to. The collector
  # keeps only its external form, which is no reference: decoding that revives the array while a
  # process holds it, and gives a plain reference afterwards.

  alias NxBridge.Link
  alias NxBridge.Link.Collector

  @enforce_keys [:id, :ref, :session, :client, :owner]
  defstruct @enforce_keys

  @type t :: %__MODULE__{
          id: pos_integer(),
          ref: :atomics.atomics_ref(),
          session: non_neg_integer(),
          client: atom(),
          owner: pid()
        }

  @type state :: :live | :deallocated | :donated | :collected

  @doc """
  Handles with consecutive ids, one for each size in bytes. Make them before the request that fills
  them, so that a caller killed in between leaks nothing. `reused` bytes come from donations.
  """
  @spec new(Link.t(), [non_neg_integer()], non_neg_integer()) :: {pos_integer(), [t()]}
  def new(link, sizes, reused \\ 0) do
    first = Collector.reserve(link, length(sizes), Enum.sum(sizes) - reused)
    {handles, watches} = build(sizes, first, link)
    Collector.watch(link, first, watches)
    {first, handles}
  end

  defp build([], _id, _link), do: {[], []}

  defp build([size | sizes], id, %{session: session, client: client, owner: owner} = link) do
    ref = :atomics.new(1, [])
    handle = %__MODULE__{id: id, ref: ref, session: session, client: client, owner: owner}
    {handles, watches} = build(sizes, id + 1, link)
    {[handle | handles], [{id, weaken(ref), size} | watches]}
  end

  @spec state(t()) :: state()
  def state(%__MODULE__{ref: ref}) do
    elem({:live, :deallocated, :donated}, :atomics.get(ref, 1))
  rescue
    ArgumentError -> :collected
  end

  @doc "Holds the handles in a term until this call, which follows the frame that names them."
  @spec keep(term()) :: :ok
  def keep(_term), do: :ok

  @doc "Marks a live handle as gone. False if it was gone already."
  @spec retire(t(), :deallocated | :donated) :: boolean()
  def retire(%__MODULE__{ref: ref}, why) do
    :atomics.compare_exchange(ref, 1, 0, if(why == :donated, do: 2, else: 1)) == :ok
  rescue
    ArgumentError -> false
  end

  # Without `:local`, live handles look dead once the node gets a name.
  defp weaken(ref), do: :erlang.term_to_binary(ref, [:local])

  @doc "A function that tells whether any process holds a handle. From then on its caller does."
  @spec holding_test() :: (binary() -> boolean())
  def holding_test do
    # An array's reference is larger than a plain one, which is cheaper to see than an exception.
    words = :erts_debug.flat_size(:atomics.new(1, []))

    fn weak ->
      ref = :erlang.binary_to_term(weak)
      :erts_debug.flat_size(ref) == words and array?(ref)
    end
  end

  defp array?(ref) do
    is_integer(:atomics.get(ref, 1))
  rescue
    ArgumentError -> false
  end

  @doc "Refuses to start on a VM where a held handle would look free."
  @spec self_test!() :: :ok
  def self_test! do
    ref = :atomics.new(1, [])

    unless holding_test().(weaken(ref)) and :atomics.get(ref, 1) == 0 do
      raise NxBridge.Error.new(:startup, "this Erlang VM cannot track tensors: use OTP 26 to 29")
    end

    :ok
  end
end
