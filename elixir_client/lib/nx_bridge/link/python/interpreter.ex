defmodule NxBridge.Link.Python.Interpreter do
  @moduledoc false
  # Finds a Python that is new enough.

  alias NxBridge.Error

  @minimum {3, 11}
  @wanted "Python 3.11 or later"

  # The default comes first, then the versions that JAX has had wheels for longest.
  @names ~w(python3 python3.12 python3.13 python3.14 python3.11 python)

  @type result :: {:ok, Path.t()} | {:error, Error.t()}

  @doc "The interpreter that NX_BRIDGE_PYTHON names, by path or as a command."
  @spec named(String.t()) :: result()
  def named(name) do
    path = System.find_executable(if name =~ "/", do: Path.expand(name), else: name)
    fix = "point it at #{@wanted}, or unset it to get a private environment"

    case version(path) do
      nil -> error("NX_BRIDGE_PYTHON is #{inspect(name)}, which does not run as Python: #{fix}")
      version when version >= @minimum -> {:ok, path}
      old -> error("NX_BRIDGE_PYTHON is #{inspect(name)}, which is #{describe(old)}: #{fix}")
    end
  end

  @doc "An interpreter to build an environment from: one on PATH, or one that uv knows."
  @spec find() :: result()
  def find do
    @names
    |> Stream.map(&System.find_executable/1)
    |> Stream.concat(Stream.map(["uv"], &ask_uv/1))
    |> Enum.reduce_while([], fn path, too_old ->
      case version(path) do
        nil -> {:cont, too_old}
        version when version >= @minimum -> {:halt, {:ok, path}}
        old -> {:cont, too_old ++ ["#{path} is #{describe(old)}"]}
      end
    end)
    |> case do
      {:ok, path} -> {:ok, path}
      [] -> none("there is no Python on PATH")
      [first | _] -> none(first)
    end
  end

  defp ask_uv(name) do
    request = ">=#{elem(@minimum, 0)}.#{elem(@minimum, 1)}"

    with uv when uv != nil <- System.find_executable(name),
         {output, 0} <- run(uv, ["python", "find", "--system", "--no-project", request]) do
      output |> String.split("\n", trim: true) |> List.last()
    else
      _ -> nil
    end
  end

  defp version(nil), do: nil

  defp version(path) do
    with {output, 0} <- run(path, ["--version"]),
         [_, major, minor] <- Regex.run(~r/^Python (\d+)\.(\d+)/m, output) do
      {String.to_integer(major), String.to_integer(minor)}
    else
      _ -> nil
    end
  end

  defp run(path, arguments), do: System.cmd(path, arguments, stderr_to_stdout: true)

  defp describe({major, minor}), do: "Python #{major}.#{minor}"

  defp none(found) do
    error(
      "NxBridge needs #{@wanted}, and #{found}: install it with your package manager or " <>
        "`uv python install`, or set NX_BRIDGE_PYTHON to an interpreter that has JAX"
    )
  end

  defp error(message), do: {:error, Error.new(:python, message)}
end
