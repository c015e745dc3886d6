defmodule Cross.Driver do
  @moduledoc false
  # Runs the scenarios that pytest names on stdin, one a line, each in a process of its own.

  @timeout 300_000

  @doc "`config` is that of the client `:cross`."
  def main(config) do
    {:ok, _} = Application.ensure_all_started(:cross)
    Logger.configure(level: :warning)
    Application.put_env(:nx_bridge, :clients, cross: config)
    {:ok, _} = NxBridge.Link.Supervisor.start_link([])

    for line <- IO.stream() do
      [module, name] = line |> String.trim() |> String.split(" ", parts: 2)
      IO.puts("\nscenario: #{run(Module.concat([module]), String.to_atom(name))}")
    end
  end

  # A crash would also be logged, perhaps in the next scenario's output.
  defp quietly(module, name) do
    apply(module, name, [])
  catch
    kind, reason ->
      IO.puts(Exception.format(kind, reason, __STACKTRACE__))
      exit(:failed)
  end

  defp run(module, name) do
    {pid, ref} = spawn_monitor(fn -> quietly(module, name) end)

    receive do
      {:DOWN, ^ref, _, _, :normal} ->
        :passed

      {:DOWN, ^ref, _, _, reason} ->
        IO.puts(Exception.format_exit(reason))
        :failed
    after
      @timeout ->
        IO.inspect(Process.info(pid, :current_stacktrace), label: "hangs in")
        Process.exit(pid, :kill)
        :failed
    end
  end
end
