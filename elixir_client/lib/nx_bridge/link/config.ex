defmodule NxBridge.Link.Config do
  @moduledoc false
  # A client's settings, from `config :nx_bridge, clients: [...]`.

  # EXLA's client names work without configuration.
  @built_in [
    default: [],
    host: [platform: :cpu],
    cuda: [platform: :cuda],
    rocm: [platform: :rocm],
    tpu: [platform: :tpu]
  ]

  @keys [:platform, :devices, :preallocate, :memory_fraction, :default_device_id, :plugin]
  @platforms [:cpu, :cuda, :rocm, :tpu]

  @spec default_name() :: atom()
  def default_name, do: Application.get_env(:nx_bridge, :default_client, :default)

  @spec fetch!(atom()) :: keyword()
  def fetch!(name) do
    clients = Keyword.merge(@built_in, Application.get_env(:nx_bridge, :clients, []))

    case List.keyfind(clients, name, 0) do
      {_name, config} ->
        config
        |> Keyword.validate!(@keys)
        |> devices_from_env(name)
        |> Enum.map(&check!(&1, name))

      nil ->
        raise ArgumentError,
              "unknown client #{inspect(name)}: use one of #{inspect(Keyword.keys(clients))}, " <>
                "or add it under `config :nx_bridge, clients: [...]`"
    end
  end

  defp devices_from_env(config, name) do
    with true <- name == default_name(),
         text when text not in [nil, ""] <- System.get_env("NX_BRIDGE_DEVICES") do
      case Integer.parse(text) do
        {count, ""} when count > 0 ->
          Keyword.put(config, :devices, count)

        _ ->
          raise ArgumentError,
                "expected NX_BRIDGE_DEVICES to be a positive integer, got: #{inspect(text)}"
      end
    else
      _ -> config
    end
  end

  defp check!({:platform, :host}, _name), do: {:platform, :cpu}

  defp check!({key, value} = setting, name) do
    case expectation(key, value) do
      {true, _expected} ->
        setting

      {false, expected} ->
        raise ArgumentError,
              "expected #{inspect(key)} of client #{inspect(name)} to be #{expected}, " <>
                "got: #{inspect(value)}"
    end
  end

  defp expectation(:platform, value), do: {value in @platforms, "one of #{inspect(@platforms)}"}
  defp expectation(:devices, n), do: {is_integer(n) and n > 0, "a positive integer"}
  defp expectation(:default_device_id, n), do: {is_integer(n) and n >= 0, "a device id"}
  defp expectation(:preallocate, value), do: {is_boolean(value), "a boolean"}
  defp expectation(:memory_fraction, x), do: {is_number(x) and x > 0 and x <= 1, "in (0, 1]"}
  defp expectation(:plugin, value), do: {Keyword.keyword?(value), "a keyword list"}
end
