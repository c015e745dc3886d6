defmodule NxBridge.ShardMap do
  @moduledoc false
  # `NxBridge.shard_map/3`: checks its arguments, and pairs containers with their specs.

  alias Nx.Defn.Composite
  alias NxBridge.{Mesh, Region, Sharding, Tracing}
  alias NxBridge.Graph.Extension

  # These trace a function only to learn its shapes, or to print it.
  @tracers [Axon.Defn, Nx.Defn.Debug]

  @spec run(function(), list(), keyword()) :: Nx.Container.t() | Nx.t()
  def run(fun, args, opts) do
    opts = Keyword.validate!(opts, [:in, :out, :mesh])

    unless is_list(args) and is_function(fun, length(args)) do
      raise ArgumentError,
            "shard_map expects a function and a list with one argument for each of its " <>
              "parameters, got: #{inspect(fun)} and " <>
              if(is_list(args), do: "#{length(args)} arguments", else: "no list")
    end

    for key <- [:in, :out], is_nil(opts[key]) do
      raise ArgumentError,
            "shard_map needs the #{inspect(key)} option: a spec such as %{0 => [:data]}, or %{} " <>
              "for what is the same on every device"
    end

    on_mesh("shard_map", List.to_tuple(args), opts[:mesh], &trace(fun, &1, &2, opts))
  end

  @doc "Calls `fun` with `args` and the mesh, inside a trace of ours. It starts one if need be."
  @spec on_mesh(String.t(), tuple(), Mesh.like() | nil, (tuple(), Mesh.t() -> result)) :: result
        when result: term()
  def on_mesh(name, args, mesh, fun) do
    if Extension.traced?(args) do
      fun.(args, mesh!(name, mesh))
    else
      opts = if mesh, do: [compiler: NxBridge, mesh: mesh], else: [compiler: NxBridge]
      Nx.Defn.jit_apply(&fun.(&1, mesh!(name, nil)), [args], opts)
    end
  end

  defp mesh!(name, mesh) do
    cond do
      Region.mesh() ->
        raise ArgumentError,
              "#{name} cannot be used inside shard_map or pipeline, where every mesh axis is " <>
                "already split: use NxBridge.Collective there"

      not Tracing.ours?() and Nx.Defn.Compiler.current() not in @tracers ->
        raise ArgumentError,
              "#{name} needs the NxBridge compiler: call the function through NxBridge.jit/2, " <>
                "or set default_defn_options: [compiler: NxBridge] in the config of :nx"

      mesh ->
        Mesh.new(mesh)

      true ->
        Tracing.mesh() ||
          raise ArgumentError,
                "#{name} needs a mesh: give it or NxBridge.jit/2 the :mesh option, or pass a " <>
                  "sharded argument"
    end
  end

  defp trace(fun, args, mesh, opts) do
    specs =
      if is_list(opts[:in]), do: opts[:in], else: List.duplicate(opts[:in], tuple_size(args))

    if length(specs) != tuple_size(args) do
      raise ArgumentError,
            "expected :in to have a spec for each of shard_map's #{tuple_size(args)} arguments, " <>
              "got: #{inspect(specs)}"
    end

    leaves = Extension.leaves(args)

    inputs =
      for {spec, index} <- Enum.with_index(specs),
          {leaf, spec, what} <- pair(elem(args, index), spec, "argument #{index}") do
        {Extension.flat(leaf), Sharding.new!(mesh, spec, leaf, "#{what} of shard_map")}
      end

    {outputs, result} =
      Region.run(mesh, inputs, fn params ->
        blocks = Extension.put_leaves(args, Enum.zip_with(params, leaves, &Extension.unflat/2))
        result = apply(fun, Tuple.to_list(blocks))

        described =
          for {leaf, spec, what} <- pair(result, opts[:out], "the result") do
            sharding = Sharding.resolve!(mesh, spec, leaf, "#{what} of shard_map")
            {Extension.flat(leaf), sharding, what}
          end

        {described, result}
      end)

    wholes = Enum.zip_with(outputs, Extension.leaves(result), &Extension.unflat/2)
    Extension.put_leaves(result, wholes)
  end

  # Each tensor of a container with its spec and its name, in the container's own order.
  defp pair(container, specs, what) do
    for %{data: {leaf, spec, what}} <- Composite.flatten_list([tag(container, specs, what)]),
        do: {leaf, spec, what}
  end

  defp tag(value, specs, what) do
    cond do
      not (is_map(value) or is_tuple(value) or is_number(value)) ->
        raise ArgumentError,
              "expected #{what} of shard_map to be a tensor or a container, got: #{inspect(value)}"

      spec?(specs) ->
        tag_all(value, specs, what)

      is_tuple(value) and is_list(specs) ->
        tag(value, List.to_tuple(specs), what)

      is_tuple(value) and is_tuple(specs) and tuple_size(value) == tuple_size(specs) ->
        value
        |> Tuple.to_list()
        |> Enum.with_index(&tag(&1, elem(specs, &2), "element #{&2} of #{what}"))
        |> List.to_tuple()

      is_map(value) and is_map(specs) and covers?(specs, value) ->
        for {key, spec} <- specs, reduce: value do
          value -> Map.update!(value, key, &tag(&1, spec, "#{inspect(key)} of #{what}"))
        end

      true ->
        raise ArgumentError,
              "expected the spec of #{what} of shard_map to be one spec, such as " <>
                "%{0 => [:data]}, or a tuple or map with a spec for each of its parts, " <>
                "got: #{inspect(specs)}"
    end
  end

  defp tag_all(value, spec, what) do
    case Extension.leaves(value) do
      [leaf] ->
        Extension.put_leaves(value, [%{leaf | data: {leaf, spec, what}}])

      leaves ->
        tagged = Enum.with_index(leaves, &%{&1 | data: {&1, spec, "tensor #{&2} of #{what}"}})
        Extension.put_leaves(value, tagged)
    end
  end

  defp spec?(specs) do
    is_map(specs) and not is_struct(specs) and
      not Enum.any?(Map.values(specs), &(is_map(&1) or is_tuple(&1)))
  end

  defp covers?(specs, value) do
    parts = Map.take(value, Map.keys(specs))

    not is_struct(value, Nx.Tensor) and map_size(parts) == map_size(specs) and
      Composite.count(parts) == Composite.count(value)
  end
end
