# The benchmark. See scripts/bench.

for file <- ~w(baseline models workloads comparison resources scaling) do
  Code.require_file("lib/#{file}.exs", __DIR__)
end

{opts, words} = OptionParser.parse!(System.argv(), strict: [rounds: :integer])
wanted? = fn name -> words == [] or String.contains?(String.downcase(name), words) end

Logger.configure(level: :error)
Nx.global_default_backend(NxBridge.Backend)
baseline = Bench.Baseline.start()
[%{kind: kind} | _] = devices = NxBridge.devices()

IO.puts("""
Nx #{Application.spec(:nx, :vsn)}, JAX #{Bench.Baseline.ask(baseline, ["version"])}, \
#{length(devices)} #{kind} devices, #{System.schedulers_online()} cores

| Workload | Ours | JAX | Ratio (quartiles) | Target | |
|---|---|---|---|---|---|\
""")

for workload <- Bench.Workloads.all(length(devices)), wanted?.(workload.name) do
  IO.puts(Bench.Comparison.row(baseline, workload, opts[:rounds] || 15))
end

IO.puts("\n| Measure | Result | Target | |\n|---|---|---|---|")

for {name, {direction, target}, measure} <- Bench.Resources.all(baseline) ++ Bench.Scaling.all(),
    wanted?.(name) do
  :erlang.garbage_collect()

  case measure.() do
    {:skipped, why} ->
      IO.puts("| #{name} | skipped: #{why} | | |")

    {value, detail} ->
      {sign, met?} =
        if direction == :at_most, do: {"≤", value <= target}, else: {"≥", value >= target}

      shown = if is_float(value), do: Float.round(value, 2), else: value

      IO.puts(
        "| #{name} | #{shown} (#{detail}) | #{sign} #{target} | #{if met?, do: "met", else: "MISSED"} |"
      )
  end
end
