defmodule NxBridge.Link.Side do
  @moduledoc false
  # One request on a side channel, with its callbacks. They run in the calling process, and the
  # requests that they make use the same channel, which the sidecar serves while it waits for them.

  alias NxBridge.Link
  alias NxBridge.Link.{Connection, Frame, Pool, Socket}

  @type raised :: {:raised, :error | :exit | :throw, term(), Exception.stacktrace()}

  @doc "The channel on which this process is answering a callback, if it is."
  @spec held(Link.t()) :: Socket.t() | nil
  def held(%Link{session: session}) do
    case Process.get(__MODULE__) do
      %{^session => socket} -> socket
      _none -> nil
    end
  end

  @spec answering?() :: boolean()
  def answering?, do: Process.get(__MODULE__, %{}) != %{}

  @spec request(Link.t(), iodata(), keyword()) :: Frame.outcome() | raised()
  def request(link, frame, opts) do
    timeout = opts[:timeout] || :infinity
    converse = &converse(link, &1, frame, opts[:on_callback], deadline(timeout))

    case if(socket = held(link), do: converse.(socket), else: borrowing(link, converse)) do
      :closed ->
        {:error, Connection.cause(link)}

      :timeout ->
        {:error, Connection.abandon(link, "a call ran past its timeout of #{timeout} ms")}

      outcome ->
        outcome
    end
  end

  defp borrowing(link, fun) do
    with {:ok, loan, socket} <- Pool.checkout(link.pool) do
      outcome = fun.(socket)
      Pool.checkin(link.pool, loan, if(outcome in [:closed, :timeout], do: :close, else: :reuse))
      outcome
    end
  end

  defp converse(link, socket, frame, on_callback, deadline) do
    with {:callback, value, payload} <- Socket.exchange(socket, frame, remaining(deadline)) do
      case answer(link, socket, fn -> on_callback.(value, payload) end) do
        {:ok, resume} ->
          if remaining(deadline) == 0,
            do: :timeout,
            else: converse(link, socket, resume, on_callback, deadline)

        raised ->
          failed = Frame.request(:resume, 0, %{failed: true}, [])

          with outcome when is_tuple(outcome) <-
                 Socket.exchange(socket, failed, remaining(deadline)),
               do: raised
      end
    end
  end

  defp answer(link, socket, fun) do
    held = Process.get(__MODULE__, %{})
    Process.put(__MODULE__, Map.put(held, link.session, socket))

    try do
      {:ok, Frame.request(:resume, 0, %{}, fun.())}
    catch
      kind, reason -> {:raised, kind, reason, __STACKTRACE__}
    after
      Process.put(__MODULE__, held)
    end
  end

  defp deadline(:infinity), do: :infinity
  defp deadline(timeout), do: System.monotonic_time(:millisecond) + timeout

  defp remaining(:infinity), do: :infinity
  defp remaining(deadline), do: max(deadline - System.monotonic_time(:millisecond), 0)
end
