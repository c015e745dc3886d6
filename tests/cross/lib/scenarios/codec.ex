defmodule Cross.Codec do
  @moduledoc false
  # Seeded properties of msgpack and frames, which need no sidecar.

  use Cross.Scenario

  alias NxBridge.Link.{Bytes, Frame, Msgpack}

  scenario "every term comes back from msgpack" do
    for term <- terms(2000), do: assert(Msgpack.decode(encode(term)) === {:ok, term})
  end

  scenario "atoms, tuples and bytes come back as strings, lists and binaries" do
    term = %{a: {:b, %Bytes{data: [255, <<0>>]}, %Bytes{data: encode([1]), encoded?: true}}}
    assert Msgpack.decode(encode(term)) == {:ok, %{"a" => ["b", <<255, 0>>, [1]]}}
  end

  scenario "an integer that msgpack cannot hold is refused" do
    for n <- [2 ** 64, -(2 ** 63) - 1], do: assert_raise(ArgumentError, fn -> encode(n) end)
  end

  scenario "cut, padded, bottomless and overlong values are errors" do
    for term <- terms(300), data = encode(term) do
      assert Msgpack.decode(binary_part(data, 0, :rand.uniform(byte_size(data)) - 1)) == :error
      assert Msgpack.decode(data <> <<0>>) == :error
    end

    assert Msgpack.decode(:binary.copy(<<0x91>>, 1_000_000) <> <<0>>) == :error
    for tag <- [0xC6, 0xDB, 0xDD, 0xDF], do: assert(Msgpack.decode(<<tag, -1::32, 0>>) == :error)
  end

  scenario "replies are found wherever the stream is cut" do
    for term <- terms(200), frame = reply([7, :ok, term], "data") do
      assert Frame.split(frame <> "next") === {:ok, 7, {:ok, term, "data"}, "next"}
      assert Frame.split(binary_part(frame, 0, :rand.uniform(byte_size(frame)) - 1)) == :more
    end
  end

  scenario "a damaged frame is a reply, short or an error, and never a crash" do
    outcomes =
      for term <- terms(2000),
          head <- [[1, :ok, term], [1, :error, %{reason: term, message: "no"}], term],
          _ <- 1..5 do
        with tuple when is_tuple(tuple) <- Frame.split(damage(reply(head, "data"))),
             do: elem(tuple, 0)
      end

    assert outcomes |> Enum.uniq() |> Enum.sort() == [:error, :more, :ok]
    assert Frame.split(<<16 * 1024 * 1024 + 1::32, 0::64>>) == :error
  end

  @doc "For pytest, which compares with Python's msgpack."
  def recode do
    {:ok, term} = Msgpack.decode(Base.decode16!(String.trim(IO.gets(""))))
    IO.puts("\nrecoded: " <> Base.encode16(encode(term)))
  end

  defp encode(term), do: IO.iodata_to_binary(Msgpack.encode(term))

  defp reply(head, payload) do
    head = encode(head)
    <<byte_size(head)::32, byte_size(payload)::64, head::binary, payload::binary>>
  end

  defp damage(data) do
    at = :rand.uniform(byte_size(data)) - 1
    <<before::binary-size(^at), _, rest::binary>> = data
    before <> :rand.bytes(Enum.random([0, 1, 1, 4])) <> rest
  end

  defp terms(count) do
    :rand.seed(:exsss, 1)
    for _ <- 1..count, do: term(3)
  end

  defp term(depth) do
    case :rand.uniform(if depth == 0, do: 5, else: 7) do
      1 -> Enum.random([nil, true, false])
      2 -> 2 ** Enum.random(0..63) - Enum.random(0..1)
      3 -> Enum.random(0..1) - 2 ** Enum.random(0..63)
      4 -> :rand.normal() * 10.0 ** Enum.random(-300..300)
      5 -> text()
      6 -> for _ <- several(), do: term(depth - 1)
      7 -> Map.new(several(), fn _ -> {text(), term(depth - 1)} end)
    end
  end

  defp several, do: 1..Enum.random([0, 1, 1, 2, 3, 15, 16])//1
  defp text, do: String.duplicate(Enum.random(["a", "é", "𝄞"]), Enum.random([0, 1, 8, 31, 32]))
end
