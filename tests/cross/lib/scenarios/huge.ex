defmodule Cross.Huge do
  @moduledoc false
  # Sizes that wrap a 32-bit length.

  use Cross.Scenario

  scenario "a tensor over 4 GiB goes both ways" do
    link = link()
    # The block's size divides no power of two, so a piece out of place changes the digest.
    block = :crypto.strong_rand_bytes(4 * 1_000_003)
    count = 1100 * 1_000_003

    {handle, sent} =
      elsewhere(fn ->
        data = :binary.copy(block, 1100)
        assert byte_size(data) > 2 ** 32
        {put(link, data), :crypto.hash(:sha256, data)}
      end)

    assert :crypto.hash(:sha256, read_binary(link, handle, count)) == sent
  end
end
