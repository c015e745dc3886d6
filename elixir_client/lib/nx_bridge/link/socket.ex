defmodule NxBridge.Link.Socket do
  @moduledoc false
  # Frames on a passive socket, which any one process at a time may use.

  alias NxBridge.Link.Frame

  @type t :: :gen_tcp.socket()

  @buffer_bytes 4 * 1024 * 1024
  # The most that `:gen_tcp.recv/3` reads at once, and well under what one send can take.
  @chunk_bytes 64 * 1024 * 1024
  @attach_ms 30_000

  @doc "Opens a side channel to the session with this key."
  @spec attach(:inet.local_address(), String.t()) :: {:ok, t()} | :closed
  def attach(address, key) do
    opts = [:binary, active: false, sndbuf: @buffer_bytes, linger: {true, 0}]

    case :gen_tcp.connect(address, 0, opts, @attach_ms) do
      {:ok, socket} ->
        case exchange(socket, Frame.request(:attach, 1, %{key: key}, []), @attach_ms) do
          {:ok, _value, _payload} -> {:ok, socket}
          _refused -> with :ok <- close(socket), do: :closed
        end

      {:error, _reason} ->
        :closed
    end
  end

  @spec close(t()) :: :ok
  def close(socket), do: :gen_tcp.close(socket)

  @doc "Sends a frame, and reads the next one. The timeout is for its first bytes."
  @spec exchange(t(), iodata(), timeout()) :: Frame.outcome() | :timeout | :closed
  def exchange(socket, frame, timeout) do
    with :ok <- write(socket, :erlang.iolist_to_iovec(frame)),
         {:ok, prefix} <- :gen_tcp.recv(socket, Frame.prefix_size(), timeout),
         {:ok, head_size, payload_size} <- Frame.sizes(prefix),
         {:ok, head} <- read(socket, head_size, <<>>),
         {:ok, payload} <- read(socket, payload_size, <<>>),
         {:ok, _id, outcome} <- Frame.reply(head, payload) do
      outcome
    else
      {:error, :timeout} -> :timeout
      _broken -> :closed
    end
  end

  defp write(socket, parts) do
    case Enum.split_while(parts, &(byte_size(&1) <= @chunk_bytes)) do
      {small, []} ->
        :gen_tcp.send(socket, small)

      {small, [<<chunk::binary-size(@chunk_bytes), more::binary>> | rest]} ->
        with :ok <- :gen_tcp.send(socket, [small | chunk]), do: write(socket, [more | rest])
    end
  end

  defp read(_socket, 0, data), do: {:ok, data}
  defp read(socket, size, <<>>) when size <= @chunk_bytes, do: :gen_tcp.recv(socket, size)

  defp read(socket, size, data) do
    with {:ok, chunk} <- :gen_tcp.recv(socket, min(size, @chunk_bytes)),
         do: read(socket, size - byte_size(chunk), <<data::binary, chunk::binary>>)
  end
end
