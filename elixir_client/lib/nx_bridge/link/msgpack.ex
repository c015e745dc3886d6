defmodule NxBridge.Link.Msgpack do
  @moduledoc false
  # The part of msgpack that the link uses: no extension types. Atoms encode as strings and tuples
  # as arrays. It is our own because `link/` must compile without any Hex package.

  alias NxBridge.Link.Bytes

  @max_depth 1024

  @spec encode(term()) :: iodata()
  def encode(n) when is_integer(n) and n >= 0 do
    cond do
      n < 0x80 -> [n]
      n < 0x10000 -> <<0xCD, n::16>>
      n < 0x1_0000_0000 -> <<0xCE, n::32>>
      n < 0x1_0000_0000_0000_0000 -> <<0xCF, n::64>>
      true -> out_of_range!(n)
    end
  end

  def encode(n) when is_integer(n) do
    cond do
      n >= -32 -> <<n>>
      n >= -0x8000_0000_0000_0000 -> <<0xD3, n::64>>
      true -> out_of_range!(n)
    end
  end

  def encode(list) when is_list(list), do: [prefix(length(list), 0x90, 0xDD) | each(list)]
  def encode(nil), do: <<0xC0>>
  def encode(false), do: <<0xC2>>
  def encode(true), do: <<0xC3>>
  def encode(atom) when is_atom(atom), do: string(Atom.to_string(atom))
  def encode(x) when is_float(x), do: <<0xCB, x::float-64>>

  def encode(text) when is_binary(text) do
    # The sidecar could not read the frame, and would end the session.
    unless String.valid?(text),
      do: raise(ArgumentError, "expected a name or a path in UTF-8, got: #{inspect(text)}")

    string(text)
  end

  def encode(tuple) when is_tuple(tuple), do: encode(Tuple.to_list(tuple))
  def encode(%Bytes{data: data, encoded?: true}), do: data
  def encode(%Bytes{data: data}), do: [prefix32(0xC6, IO.iodata_length(data)), data]

  def encode(map) when is_map(map) and not is_struct(map) do
    [prefix(map_size(map), 0x80, 0xDF) | pairs(:lists.keysort(1, :maps.to_list(map)))]
  end

  defp string(text) when byte_size(text) < 32, do: [0xA0 + byte_size(text) | text]
  defp string(text), do: [prefix32(0xDB, byte_size(text)) | text]

  defp each([head | tail]), do: [encode(head) | each(tail)]
  defp each([]), do: []

  defp pairs([{key, value} | rest]), do: [encode(key), encode(value) | pairs(rest)]
  defp pairs([]), do: []

  defp prefix(count, short, _long) when count < 16, do: <<short + count>>
  defp prefix(count, _short, long), do: prefix32(long, count)

  defp prefix32(tag, size) when size < 0x1_0000_0000, do: <<tag, size::32>>
  defp prefix32(_tag, size), do: out_of_range!(size)

  defp out_of_range!(n), do: raise(ArgumentError, "#{n} is too large to send to the sidecar")

  @doc "Decodes exactly one value. Strings and bins both become binaries."
  @spec decode(binary()) :: {:ok, term()} | :error
  def decode(binary) do
    case value(binary, @max_depth) do
      {value, <<>>} -> {:ok, value}
      _trailing -> :error
    end
  catch
    :invalid -> :error
  end

  defp value(<<0::1, n::7, rest::binary>>, _), do: {n, rest}
  defp value(<<0b111::3, n::5, rest::binary>>, _), do: {n - 32, rest}
  defp value(<<0b101::3, n::5, text::binary-size(n), rest::binary>>, _), do: {text, rest}
  defp value(<<0b1001::4, n::4, rest::binary>>, depth), do: array(n, rest, depth - 1, [])
  defp value(<<0b1000::4, n::4, rest::binary>>, depth), do: map(n, rest, depth)
  defp value(<<0xC0, rest::binary>>, _), do: {nil, rest}
  defp value(<<0xC2, rest::binary>>, _), do: {false, rest}
  defp value(<<0xC3, rest::binary>>, _), do: {true, rest}
  defp value(<<0xCA, x::float-32, rest::binary>>, _), do: {x, rest}
  defp value(<<0xCB, x::float-64, rest::binary>>, _), do: {x, rest}

  for {bits, offset} <- Enum.with_index([8, 16, 32, 64]) do
    defp value(<<unquote(0xCC + offset), n::unquote(bits), rest::binary>>, _), do: {n, rest}

    defp value(<<unquote(0xD0 + offset), n::signed-size(unquote(bits)), rest::binary>>, _),
      do: {n, rest}
  end

  for {bits, offset} <- Enum.with_index([8, 16, 32]), tag <- [0xC4 + offset, 0xD9 + offset] do
    defp value(<<unquote(tag), n::unquote(bits), data::binary-size(n), rest::binary>>, _),
      do: {data, rest}
  end

  for {bits, offset} <- Enum.with_index([16, 32]) do
    defp value(<<unquote(0xDC + offset), n::unquote(bits), rest::binary>>, depth),
      do: array(n, rest, depth - 1, [])

    defp value(<<unquote(0xDE + offset), n::unquote(bits), rest::binary>>, depth),
      do: map(n, rest, depth)
  end

  defp value(_binary, _depth), do: throw(:invalid)

  defp array(_count, _rest, 0, _acc), do: throw(:invalid)
  defp array(0, rest, _depth, acc), do: {Enum.reverse(acc), rest}

  defp array(count, rest, depth, acc) do
    {item, rest} = value(rest, depth)
    array(count - 1, rest, depth, [item | acc])
  end

  defp map(count, rest, depth) do
    {items, rest} = array(2 * count, rest, depth - 1, [])
    {items |> Enum.chunk_every(2) |> Map.new(&List.to_tuple/1), rest}
  end
end
