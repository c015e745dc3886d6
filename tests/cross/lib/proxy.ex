defmodule Cross.Proxy do
  @moduledoc false
  # Stands between the client and a server on loopback, as a network that can fail.

  @opts [:binary, active: false, ip: {127, 0, 0, 1}]

  @doc "The proxy, and its address. It ends with the caller."
  def start("127.0.0.1:" <> target) do
    {:ok, listener} = :gen_tcp.listen(0, [backlog: 128] ++ @opts)
    {:ok, port} = :inet.port(listener)
    {:ok, proxy} = Agent.start_link(fn -> [] end)
    spawn(fn -> accept(listener, String.to_integer(target), proxy) end)
    {proxy, "127.0.0.1:#{port}"}
  end

  @doc "Closes the connections that are open now (`:cut`), or stops their data (`:silence`)."
  def fail(proxy, how),
    do: for(relay <- Agent.get_and_update(proxy, &{&1, []}), do: send(relay, how))

  defp accept(listener, target, proxy) do
    with {:ok, near} <- :gen_tcp.accept(listener) do
      spawn(fn -> accept(listener, target, proxy) end)
      {:ok, far} = :gen_tcp.connect({127, 0, 0, 1}, target, @opts)
      relay = self()
      Agent.update(proxy, &[relay | &1])
      for socket <- [near, far], do: :inet.setopts(socket, active: :once)
      relay(%{near => far, far => near})
    end
  end

  defp relay(other) do
    receive do
      {:tcp, socket, data} ->
        :gen_tcp.send(other[socket], data)
        :inet.setopts(socket, active: :once)
        relay(other)

      :silence ->
        Process.sleep(:infinity)

      _cut_or_closed ->
        :ok
    end
  end
end
