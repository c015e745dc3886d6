defmodule NxBridge.Link.Frame do
  @moduledoc false
  # A frame is a 32-bit head length, a 64-bit payload length, a msgpack head and raw payload bytes.

  alias NxBridge.Error
  alias NxBridge.Link.Msgpack

  @max_head 16 * 1024 * 1024

  @type outcome :: {:ok | :callback, value :: term(), payload :: binary()} | {:error, Error.t()}

  @spec protocol() :: pos_integer()
  def protocol, do: 1

  @doc "A request. Id 0 asks for no reply."
  @spec request(atom(), non_neg_integer(), map(), iodata()) :: iodata()
  def request(op, id, fields, payload) do
    head = IO.iodata_to_binary(Msgpack.encode([op, id, fields]))

    # The sidecar would end the session, and with it every tensor.
    if byte_size(head) > @max_head do
      raise Error.new(
              :limit,
              "the #{op} request takes #{byte_size(head)} bytes to describe, over the limit of " <>
                "#{@max_head}: pass fewer tensors at once"
            )
    end

    [<<byte_size(head)::32, IO.iodata_length(payload)::64>>, head | payload]
  end

  @spec prefix_size() :: pos_integer()
  def prefix_size, do: 12

  @doc "The sizes of the head and the payload that follow a prefix."
  @spec sizes(binary()) :: {:ok, pos_integer(), non_neg_integer()} | :error
  def sizes(<<head::32, payload::64>>) when head in 1..@max_head, do: {:ok, head, payload}
  def sizes(_prefix), do: :error

  @doc "Takes the first reply off a buffer."
  @spec split(binary()) :: {:ok, integer(), outcome(), rest :: binary()} | :more | :error
  def split(<<prefix::binary-size(12), rest::binary>>) do
    with {:ok, head_size, payload_size} <- sizes(prefix),
         <<head::binary-size(^head_size), payload::binary-size(^payload_size), rest::binary>> <-
           rest,
         {:ok, id, outcome} <- reply(head, payload) do
      {:ok, id, outcome, rest}
    else
      :error -> :error
      _short -> :more
    end
  end

  def split(_short), do: :more

  @spec reply(binary(), binary()) :: {:ok, integer(), outcome()} | :error
  def reply(head, payload) do
    case Msgpack.decode(head) do
      {:ok, [id, "ok", value]} when is_integer(id) ->
        {:ok, id, {:ok, value, payload}}

      {:ok, [id, "callback", value]} when is_integer(id) ->
        {:ok, id, {:callback, value, payload}}

      {:ok, [id, "error", %{"reason" => reason, "message" => message}]}
      when is_integer(id) and is_binary(message) ->
        {:ok, id, {:error, Error.from_wire(reason, message)}}

      _other ->
        :error
    end
  end
end
