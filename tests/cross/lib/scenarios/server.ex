defmodule Cross.Server do
  @moduledoc false
  # What holds for a server that the client does not own. The client `:cross` reaches it with TLS.

  use Cross.Scenario

  alias Cross.{Programs, Proxy}
  alias NxBridge.Link
  alias NxBridge.Link.{Config, Tensors}

  scenario "a wrong token, certificate or address says what to change" do
    {:ok, closed} = :gen_tcp.listen(0, ip: {127, 0, 0, 1})
    {:ok, port} = :inet.port(closed)
    :gen_tcp.close(closed)
    tls = config()[:tls]

    for {changes, reason, words} <- [
          {[token: "wrong"], :unauthorized, "the token is wrong"},
          {[tls: [cacerts: []]], :startup, "TLS"},
          {[tls: [server_name_indication: ~c"another"] ++ tls], :startup, "hostname"},
          {[tls: false], :startup, "TLS"},
          {[connect: "127.0.0.1:#{port}"], :startup, "connection refused"}
        ] do
      assert %{reason: ^reason, message: message} = failure(fn -> other(changes) end)
      assert message =~ words
    end
  end

  scenario "a mistake in the configuration never shows the token" do
    for {changes, words} <- [
          {[devices: 2], "devices are the server's"},
          {[connect: "nowhere"], "HOST:PORT"},
          {[connect: []], "HOST:PORT"},
          {[token: ~c"secret"], "a string"}
        ] do
      error =
        assert_raise ArgumentError, fn -> other(Keyword.merge([token: "secret"], changes)) end

      assert error.message =~ words
      refute error.message =~ "secret"
    end

    other(token: token = System.fetch_env!("NX_BRIDGE_TOKEN"))
    refute inspect({Config.fetch!(:other), :sys.get_state(Link.fetch!(:other).owner)}) =~ token
  end

  scenario "a cut or silent connection fails its callers, and the next call reconnects" do
    {proxy, address} = Proxy.start(config()[:connect])
    data = :binary.copy(<<1>>, 32 * 1024 * 1024)

    for {how, words} <- [cut: "closed", silence: "silent for 3000 ms"] do
      link = other(connect: address, silence_timeout: 3000)
      large = put(link, data)
      Proxy.fail(proxy, how)

      calls = [
        fn -> read(link, large) end,
        fn -> put(link, data) end,
        fn -> for _ <- 1..10_000, do: put(link, binary_part(data, 0, 65_536)) end
      ]

      callers = for call <- calls, do: Task.async(fn -> failure(call) end)

      for error <- Task.await_many(callers, 8000) do
        assert error.reason == :disconnected
        assert error.message =~ words
      end

      again = Link.fetch!(:other)
      assert again.session != link.session
      assert read(again, put(again, [5])) == [5]
      assert failure(fn -> Link.of!(large) end).reason == :disconnected
    end
  end

  scenario "an endless loop fails only its call" do
    {link, neighbour} = {link(), other([])}
    {mine, theirs} = {put(link, [1]), put(neighbour, [2])}

    {endless, x} =
      {compile(link, Programs.endless()), Tensors.put!(link, [:s32, []], 0, pack([1]))}

    assert failure(fn -> run_aside(link, endless, [x], timeout: 200) end).reason == :timeout

    for {link, kept, sum} <- [{link, mine, 2}, {neighbour, theirs, 4}] do
      assert read(link, run(link, compile(link, Programs.add(1)), [kept, kept])) == [sum]
    end
  end

  defp config, do: Application.fetch_env!(:nx_bridge, :clients)[:cross]
  defp other(changes), do: connect(Keyword.merge(config(), changes))
end
