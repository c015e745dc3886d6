defmodule NxBridge.Error do
  @moduledoc """
  A failure in the sidecar, on a device or on the link. Mistakes that are visible in Elixir raise
  `ArgumentError` instead.

  Match on `:reason`:

  | Reason | Meaning |
  |---|---|
  | `:bad_program`, `:bad_sharding`, `:bad_argument`, `:bad_file`, `:bad_request` | The sidecar refused its input |
  | `:unsupported` | The platform lacks an operation or a type |
  | `:compile`, `:execution` | The compiler or the device failed |
  | `:out_of_memory`, `:limit`, `:timeout` | A resource ran out |
  | `:hook` | A hook could not be answered |
  | `:unknown_handle` | The tensor was freed |
  | `:lost` | The tensor belonged to a sidecar or a connection that has ended |
  | `:disconnected` | The sidecar or the connection ended during the call |
  | `:startup`, `:python`, `:platform`, `:version`, `:unauthorized` | The client could not start |
  | `:internal` | A fault in NxBridge |
  """

  defexception [:reason, :message]

  @type t :: %__MODULE__{reason: atom(), message: String.t()}

  @reasons Map.new(
             ~w(bad_request bad_program bad_argument bad_file bad_sharding unsupported
                unknown_handle limit version unauthorized platform compile execution
                out_of_memory hook timeout internal)a,
             &{Atom.to_string(&1), &1}
           )

  @doc false
  @spec new(atom(), String.t()) :: t()
  def new(reason, message), do: %__MODULE__{reason: reason, message: message}

  @doc false
  @spec from_wire(String.t(), String.t()) :: t()
  def from_wire(reason, message), do: new(Map.get(@reasons, reason, :internal), message)
end
