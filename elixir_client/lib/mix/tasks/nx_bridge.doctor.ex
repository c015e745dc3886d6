defmodule Mix.Tasks.NxBridge.Doctor do
  @shortdoc "Checks NxBridge from Elixir to the devices and back"

  @moduledoc """
  Checks each step from Elixir to a client's devices and back.

      $ mix nx_bridge.doctor
      $ mix nx_bridge.doctor --client cuda

  It finds or builds the Python environment, starts or reaches the sidecar, and runs a sharded
  program with a collective on all the devices. The first step that fails ends the task with the
  cause, the fix and a non-zero exit status.

  `bridge doctor` goes deeper on the other side: it tries every family of operations on a platform.
  """

  use Mix.Task

  alias NxBridge.Collective
  alias NxBridge.Link.{Config, Python}

  @requirements ["app.config"]

  @impl true
  def run(arguments) do
    client = client!(arguments)
    {:ok, _} = Application.ensure_all_started(:nx_bridge)

    check("Versions", &versions/0)
    check("Python", fn -> python(Config.fetch!(client)) end)
    check("Devices", fn -> devices(client) end)
    check("Transfer", fn -> transfer(client) end)
    check("Sharding", fn -> all_reduce(client) end)
    Mix.shell().info("Client #{inspect(client)} works.")
  end

  defp client!(arguments) do
    case OptionParser.parse(arguments, strict: [client: :string]) do
      {[], [], []} ->
        Config.default_name()

      {[client: name], [], []} ->
        name |> String.trim_leading(":") |> String.to_atom()

      _ ->
        Mix.raise(
          "expected mix nx_bridge.doctor [--client NAME], got: #{Enum.join(arguments, " ")}"
        )
    end
  end

  defp check(name, fun) do
    Mix.shell().info(String.pad_trailing(name, 10) <> fun.())
  rescue
    error in [NxBridge.Error, ArgumentError] -> Mix.raise("#{name}: #{Exception.message(error)}")
  end

  defp versions do
    "NxBridge #{Application.spec(:nx_bridge, :vsn)}, Nx #{Application.spec(:nx, :vsn)}, " <>
      "Elixir #{System.version()}, OTP #{System.otp_release()}"
  end

  defp python(config) do
    if config[:connect] do
      "not needed: the client connects to #{inspect(config[:connect])}"
    else
      case Python.resolve(config) do
        {:ok, %{executable: executable}} -> executable
        {:error, error} -> raise error
      end
    end
  end

  defp devices(client) do
    client
    |> NxBridge.devices()
    |> Enum.frequencies_by(& &1.kind)
    |> Enum.map_join(", ", fn {kind, count} -> "#{count} × #{kind}" end)
  end

  # Large enough to take the path for bulk data.
  defp transfer(client) do
    bytes = :crypto.strong_rand_bytes(8 * 1024 * 1024)
    tensor = Nx.from_binary(bytes, :u8, backend: {NxBridge.Backend, client: client})
    if Nx.to_binary(tensor) != bytes, do: Mix.raise("Transfer: a tensor came back changed")
    "8 MiB up and down"
  end

  defp all_reduce(client) do
    count = length(NxBridge.devices(client))
    mesh = NxBridge.mesh([all: count], client: client)
    body = &Collective.all_reduce(Nx.add(&1, 1), :all)
    sum = &NxBridge.shard_map(body, [&1], in: [%{0 => [:all]}], out: %{})
    input = Nx.iota({count}, backend: Nx.BinaryBackend)

    [result] = sum |> NxBridge.jit_apply([input], mesh: mesh) |> Nx.to_list()
    expected = div(count * (count + 1), 2)
    if result != expected, do: Mix.raise("Sharding: all_reduce gave #{result}, not #{expected}")
    "all_reduce is right on a mesh of #{count}"
  end
end
