defmodule NxBridge.Call.FastPath do
  @moduledoc false
  # Calls a function for `NxBridge.jit/2`. Before it asks a compiler, Nx sorts every map and makes
  # an expression of every argument, which only a first call needs. This finds the job from the
  # arguments themselves, and leaves anything unusual to Nx.

  alias Nx.Tensor, as: T
  alias NxBridge.Call
  alias NxBridge.Call.{Compiler, Options}
  alias NxBridge.Common.Cache
  alias NxBridge.Data.Elements
  alias NxBridge.Graph.{Trace, Tracing}

  @spec jit_apply(function(), list(), keyword()) :: Nx.Container.t()
  def jit_apply(fun, args, opts) do
    with nil <- Nx.Defn.Compiler.current(),
         false <- Tracing.active?(),
         %{debug: false, cache: cache} = options when cache != false <-
           Options.parse!(Keyword.merge(Nx.Defn.default_options(), opts)),
         {signature, tensors} <- describe(args) do
      job = fn -> Compiler.inspect_call(fun, args, opts, fn job, _layouts -> job end) end
      key = {Cache.identity(fun), signature, Options.key(options)}

      {id, order} =
        Cache.get(:fast_paths, key) || Cache.put(:fast_paths, key, parameter_order(job.()))

      tensors = List.to_tuple(tensors)
      Call.run(id, options, for(index <- order, do: elem(tensors, index)), job)
    else
      _unusual -> Nx.Defn.jit_apply(fun, args, opts)
    end
  end

  # For each of the job's parameters, its place among the tensors that `describe/1` finds.
  defp parameter_order(job) do
    {_signature, params} = describe(job.vars)
    places = params |> Enum.map(&Trace.position/1) |> Enum.with_index() |> List.keysort(0)
    {job.id, Enum.map(places, &elem(&1, 1))}
  end

  defp describe(args) do
    :lists.mapfoldl(&argument/2, [], args)
  catch
    :lazy -> :lazy
  end

  defp argument(arg, tensors) when is_list(arg) or is_function(arg), do: {{:as_is, arg}, tensors}
  defp argument(arg, tensors), do: walk(arg, tensors)

  defp walk(%T{type: type, shape: shape, names: names, vectorized_axes: axes} = tensor, tensors),
    do: {{type, shape, names, axes, Elements.donatable?(tensor)}, [tensor | tensors]}

  defp walk(number, tensors) when is_number(number), do: walk(Nx.to_tensor(number), tensors)

  defp walk(%_{} = struct, tensors) do
    if Nx.LazyContainer.impl_for(struct) == Nx.LazyContainer.Any and
         Nx.Container.impl_for(struct),
       do: Nx.Container.traverse(struct, tensors, &walk/2),
       else: throw(:lazy)
  end

  defp walk(%{} = map, tensors) do
    {signatures, tensors} = :lists.mapfoldl(&walk/2, tensors, :maps.values(map))
    {[:maps.keys(map) | signatures], tensors}
  end

  defp walk(tuple, tensors) when is_tuple(tuple) do
    {signatures, tensors} = :lists.mapfoldl(&walk/2, tensors, Tuple.to_list(tuple))
    {{signatures}, tensors}
  end

  defp walk(_other, _tensors), do: throw(:lazy)
end
