defmodule NxBridge.Link.Bytes do
  @moduledoc false
  # Marks iodata for `NxBridge.Link.Msgpack`: as msgpack's bin type, where a plain binary would be
  # a string, or as a value that is already encoded.

  defstruct [:data, encoded?: false]

  @type t :: %__MODULE__{data: iodata(), encoded?: boolean()}
end
