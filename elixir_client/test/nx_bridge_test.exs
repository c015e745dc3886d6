defmodule NxBridgeTest do
  # The examples of `use_spmd/2` change the default client for everyone.
  use ExUnit.Case, async: false

  doctest NxBridge
  doctest NxBridge.Backend
end
