defmodule NxBridge.Graph.Encoder do
  @moduledoc false
  # Flattens an expression into a graph of the program format. An expression is a DAG that copying
  # would expand, so this runs in the process that traced it and returns none of it.

  alias Nx.Defn.{Composite, Expr, Tree}
  alias Nx.Tensor, as: T
  alias NxBridge.{Mesh, Sharding}
  alias NxBridge.Data.Elements
  alias NxBridge.Graph.{Blocks, Hook, Ops, Primitive}
  alias NxBridge.Graph.Gradient.Repair
  alias NxBridge.Link.{Bytes, Msgpack}

  @may_call_back [:token, :hook, :io_call, :runtime_call, :while, :cond, :block]

  defmodule Scope do
    @moduledoc false
    # A graph being written. `seen` maps expression ids to values: `{id, type}`, or a list of them
    # for a tuple. A branch of a `cond` has `shared`, the ids that belong to the scopes around it,
    # and no `params`. `ids` is the same set for its own branches, worked out from `roots` if needed.
    # `last` has the value that was computed last, if any. `effects` are the expressions that may
    # call back, the latest first. `written` has the values of each node, by what it computes.
    defstruct [:roots, :params, :shared, :ids] ++
                [nodes: [], last: [], effects: [], seen: %{}, written: %{}]
  end

  @typedoc "`used` holds the positions of the arguments that are the graph's parameters."
  @type t :: %{
          body: binary(),
          used: [non_neg_integer()],
          hooks: tuple(),
          signs: MapSet.t(Repair.sign()),
          mesh: Mesh.t() | nil
        }

  @doc """
  Options: `:mesh`, the call's; `:hooks`, the names that the caller answers; `:lazy`, the positions
  of arguments to ask for when they are needed; `:keep_unused`, which makes every other argument
  a parameter; and `:replacements`, from `NxBridge.Graph.Tracing`.
  """
  @spec encode([T.t()], [T.t()], keyword()) :: t()
  def encode(params, results, opts) do
    state = %{
      scopes: [],
      next: 0,
      label: "",
      used: %{},
      hooks: [],
      hook_count: 0,
      muted: %{},
      signs: MapSet.new(),
      replacements: Keyword.get(opts, :replacements, %{}),
      hook_names: Keyword.get(opts, :hooks, []),
      lazy: Map.from_keys(Keyword.get(opts, :lazy, []), nil),
      mesh: opts[:mesh],
      unconstrained?: false
    }

    {[declared, nodes, result_ids], state} = graph({params, results}, state)

    if state.unconstrained? and state.mesh do
      # A constraint came before the region that gave the call its mesh.
      encode(params, results, Keyword.put(opts, :mesh, state.mesh))
    else
      declared = for [id | _] = p <- declared, opts[:keep_unused] || state.used[id], do: p

      %{
        body: IO.iodata_to_binary(Msgpack.encode([declared, nodes, result_ids])),
        used: Enum.map(declared, &hd/1),
        hooks: state.hooks |> Enum.reverse() |> List.to_tuple(),
        signs: state.signs,
        mesh: state.mesh
      }
    end
  end

  ## Scopes

  defp graph({params, results}, state) do
    {values, declared, state} = declare(params, state)

    by_id =
      for {%T{data: %Expr{id: id}}, value} <- Enum.zip(params, values),
          into: %{},
          do: {id, value}

    scope = %Scope{roots: results, params: List.to_tuple(values), seen: by_id}
    within(scope, declared, state, &results(results, &1))
  end

  defp within(scope, declared, state, fun) do
    entered = %{state | scopes: [scope | state.scopes]}
    {values, %{scopes: [scope | outer]} = state} = with_hooks_as_written(entered, fun)
    {[declared, Enum.reverse(scope.nodes), ids(values)], %{state | scopes: outer}}
  end

  # Following the data may reach independent hooks in another order than they were written in. The
  # scope is then encoded again, starting from its hooks.
  defp with_hooks_as_written(state, fun) do
    {_values, %{scopes: [scope | _]}} = encoded = fun.(state)
    reached = Enum.reverse(scope.effects)
    written = Enum.sort_by(reached, & &1.data.id)

    if Enum.map(written, & &1.data.id) == Enum.map(reached, & &1.data.id),
      do: encoded,
      else: written |> visit_all(state) |> elem(1) |> fun.()
  end

  # A loop may carry a wider type than Nx declares for it.
  defp results(exprs, state) do
    Enum.map_reduce(exprs, state, fn expr, state ->
      case visit(expr, state) do
        {{_id, type}, _state} = same when type == expr.type -> same
        {value, state} -> emit_one(:as_type, [value], expr, %{}, state)
      end
    end)
  end

  defp visit_all(exprs, %{lazy: lazy} = state) when lazy == %{},
    do: Enum.map_reduce(exprs, state, &visit/2)

  # A lazy argument is asked for once the other operands are there.
  defp visit_all(exprs, state) do
    {_values, state} =
      exprs |> Enum.reject(&(&1.data.op == :parameter)) |> Enum.map_reduce(state, &visit/2)

    Enum.map_reduce(exprs, state, &visit/2)
  end

  defp visit(%T{data: %Expr{op: :parameter, id: id, args: [position]}} = expr, state) do
    {used, _type} =
      value =
      Enum.find_value(state.scopes, &Map.get(&1.seen, id)) ||
        elem(Enum.find_value(state.scopes, & &1.params), position)

    # The program's own parameters have their positions as ids.
    case state.lazy do
      %{^used => nil} -> transfer(expr, used, state)
      %{^used => transferred} -> {transferred, state}
      %{} -> {value, %{state | used: Map.put(state.used, used, true)}}
    end
  end

  defp visit(%T{data: %Expr{id: id, op: op}} = expr, %{scopes: [scope | outer]} = state) do
    cond do
      value = scope.seen[id] ->
        {value, state}

      outside?(state.scopes, id) ->
        {value, state} = visit(expr, %{state | scopes: outer})
        {value, %{state | scopes: [scope | state.scopes]}}

      true ->
        hooks = state.hook_count
        {value, %{scopes: [scope | outer]} = state} = replaced_node(op, expr, state)
        effect? = op in @may_call_back and state.hook_count > hooks
        scope = if effect?, do: %{scope | effects: [expr | scope.effects]}, else: scope
        {value, %{state | scopes: [%{scope | seen: Map.put(scope.seen, id, value)} | outer]}}
    end
  end

  # What a branch shares with code outside it runs outside it, once.
  defp outside?([%Scope{shared: nil} | _], _id), do: false

  defp outside?([%Scope{shared: shared} | [parent | _] = outer], id),
    do: is_map_key(shared, id) or is_map_key(parent.seen, id) or outside?(outer, id)

  defp scope_ids(%{scopes: [scope | outer]} = state) do
    ids = scope.ids || Tree.scope_ids(List.to_tuple(scope.roots), scope.shared || %{})
    {ids, %{state | scopes: [%{scope | ids: ids} | outer]}}
  end

  ## Nodes

  defp replaced_node(_op, %T{data: %Expr{id: id}} = expr, state)
       when is_map_key(state.replacements, id) do
    outputs = with {:tuple, size} <- expr.type, do: size, else: (_type -> 1)
    {values, state} = visit_all(Enum.take(state.replacements[id], outputs), state)
    {shaped(values, expr), state}
  end

  defp replaced_node(op, expr, state) do
    sign = Repair.sign(expr.data)
    node(op, expr, if(sign, do: %{state | signs: MapSet.put(state.signs, sign)}, else: state))
  end

  defp node(:elem, %T{data: %Expr{args: [tuple, index]}}, state) do
    {values, state} = visit(tuple, state)
    {Enum.at(values, index), state}
  end

  defp node(:metadata, %T{data: %Expr{args: [inner, metadata]}} = expr, %{label: outer} = state) do
    label = to_string(Map.get(metadata, :axon_layer, outer))
    {values, state} = visit_all(leaves(inner), %{state | label: label})
    constrain(shaped(values, expr), expr, metadata, %{state | label: outer})
  end

  defp node(:cond, %T{data: %Expr{args: [clauses, last]}} = expr, state) do
    {shared, state} = scope_ids(state)
    {values, state} = clauses(clauses, leaves(last), shared, state)
    {shaped(values, expr), state}
  end

  defp node(:while, %T{data: %Expr{args: [initial, params, condition, body]}} = expr, state) do
    {inputs, state} = visit_all(leaves(initial), state)
    body = leaves(body)

    # The gradient of an f64 loop starts as f32 (Nx 0.12 and 0.13), and must not be rounded to it.
    carry =
      Enum.zip_with(leaves(params), body, &%{&1 | type: Nx.Type.merge(&1.type, &2.type)})

    {graphs, state} = Enum.map_reduce([{carry, [condition]}, {carry, body}], state, &graph/2)
    {values, state} = emit(:while, inputs, carry, %{}, graphs, state)
    {shaped(values, expr), state}
  end

  defp node(:attach_token, %T{data: %Expr{args: [token, expr]}}, state) do
    {_none, state} = visit(token, state)
    visit(expr, state)
  end

  defp node(op, expr, state) when op in [:token, :hook, :io_call] do
    {observers, passed} = Hook.split(expr.data)
    observers = if state.muted[expr.data.id], do: [], else: observers
    {values, state} = visit_all(leaves(passed), state)
    {shaped(values, expr), Enum.reduce(observers, state, &elem(callback(&1, &2), 1))}
  end

  defp node(:runtime_call, expr, state) do
    {values, state} = callback(Hook.runtime_call(expr.data), state)
    {shaped(values, expr), state}
  end

  defp node(:block, %T{data: %Expr{args: [struct, args, default, _fun]}} = expr, state) do
    inputs = Enum.take_while(args, &(not is_list(&1)))
    outputs = leaves(default)

    primitive =
      case struct do
        %Primitive{} -> %{struct | inputs: inputs}
        _ -> Blocks.describe(struct, inputs, outputs)
      end

    {values, state} = primitive(primitive, outputs, state)
    {shaped(values, expr), state}
  end

  defp node(_op, expr, state) do
    {[value], state} = primitive(Ops.describe(expr), [expr], state)
    {value, state}
  end

  defp primitive(%Primitive{mesh: mesh, attrs: attrs} = primitive, outputs, state) do
    {inputs, state} = visit_all(primitive.inputs, state)
    # The arguments of a pipeline lie on its stages, and have given the call the mesh of one.
    staged? = primitive.op == :microbatches and attrs[:axis] != nil
    state = if staged?, do: %{state | mesh: mesh}, else: state
    inside = %{join_mesh(state, mesh) | muted: Map.merge(state.muted, primitive.muted)}
    {graphs, inside} = Enum.map_reduce(primitive.graphs, inside, &graph/2)
    # A native op's graph is Nx's own fallback, which takes no gradient.
    signs = if primitive.fallback?, do: state.signs, else: inside.signs
    state = %{inside | muted: state.muted, signs: signs}
    attrs = if mesh, do: Map.put(attrs, :mesh, Mesh.to_wire(mesh)), else: attrs
    emit(primitive.op, inputs, outputs, attrs, graphs, state)
  end

  defp join_mesh(state, nil), do: state
  defp join_mesh(%{mesh: nil} = state, mesh), do: %{state | mesh: mesh}
  defp join_mesh(%{mesh: %{devices: devices}} = state, %{devices: devices}), do: state

  defp join_mesh(state, mesh) do
    raise ArgumentError,
          "a region runs on #{inspect(mesh)}, but its call runs on #{inspect(state.mesh)}: " <>
            "one program uses one list of devices, so give the call the region's mesh with :mesh"
  end

  defp clauses([{predicate, body} | rest], last, shared, state) do
    {test, state} = visit(predicate, state)
    body = leaves(body)
    {on_true, state} = within(%Scope{roots: body, shared: shared}, [], state, &results(body, &1))

    {roots, otherwise} =
      case rest do
        [] -> {last, &results(last, &1)}
        [{next, _} | _] -> {[next], &clauses(rest, last, shared, &1)}
      end

    {on_false, state} = within(%Scope{roots: roots, shared: shared}, [], state, otherwise)
    emit(:cond, [test], last, %{}, [on_true, on_false], state)
  end

  defp constrain(value, _expr, %{nx_bridge_spec: _}, %{mesh: nil} = state),
    do: {value, %{state | unconstrained?: true}}

  defp constrain(value, expr, %{nx_bridge_spec: spec}, state) do
    sharding = Sharding.new!(state.mesh, spec, expr, "the tensor given to constrain")
    emit_one(:constrain, [value], expr, %{spec: Sharding.to_wire(sharding, expr)}, state)
  end

  defp constrain(value, _expr, _metadata, state), do: {value, state}

  defp callback({hook, observed}, state) do
    {inputs, state} = visit_all(leaves(observed), state)

    if hook.fun || hook.name in state.hook_names,
      do: emit_callback(hook, inputs, leaves(hook.output || {}), state),
      else: {[], state}
  end

  # In the outermost scope, so that every later use sees it, and after what was computed last.
  defp transfer(param, position, state) do
    {inner, [outermost]} = Enum.split(state.scopes, -1)
    hook = %Hook{argument: position}

    {[value], state} =
      emit_callback(hook, outermost.last, [param], %{state | scopes: [outermost]})

    {value, %{state | scopes: inner ++ state.scopes, lazy: %{state.lazy | position => value}}}
  end

  defp emit_callback(hook, inputs, outputs, state) do
    attrs = %{index: state.hook_count, name: Hook.describe(hook)}
    attrs = if hook.argument, do: Map.put(attrs, :observes, false), else: attrs
    state = %{state | hooks: [hook | state.hooks], hook_count: state.hook_count + 1}
    emit(:callback, inputs, outputs, attrs, [], state)
  end

  ## Output

  defp emit_one(op, inputs, output, attrs, state) do
    {[value], state} = emit(op, inputs, [output], attrs, [], state)
    {value, state}
  end

  # A model's layers each make the same masks and tables, which are a quarter of its nodes.
  defp emit(op, inputs, outputs, attrs, [], %{scopes: [scope | _]} = state)
       when op != :callback do
    key = {op, ids(inputs), Enum.map(outputs, &{&1.type, &1.shape, &1.vectorized_axes}), attrs}

    case scope.written do
      %{^key => values} ->
        {values, state}

      written ->
        {values, %{scopes: [scope | outer]} = state} =
          write(op, inputs, outputs, attrs, [], state)

        {values, %{state | scopes: [%{scope | written: Map.put(written, key, values)} | outer]}}
    end
  end

  defp emit(op, inputs, outputs, attrs, graphs, state),
    do: write(op, inputs, outputs, attrs, graphs, state)

  defp write(op, inputs, outputs, attrs, graphs, state) do
    {values, declared, %{scopes: [scope | outer]} = state} = declare(outputs, state)
    data = Msgpack.encode([op, ids(inputs), declared, attrs, graphs, state.label])
    node = %Bytes{data: IO.iodata_to_binary(data), encoded?: true}
    last = if inputs == [], do: scope.last, else: Enum.take(values, 1)
    {values, %{state | scopes: [%{scope | nodes: [node | scope.nodes], last: last} | outer]}}
  end

  defp declare(tensors, %{next: next} = state) do
    values = Enum.with_index(tensors, &{next + &2, &1.type})
    declared = Enum.with_index(tensors, &[next + &2 | Elements.type(&1)])
    {values, declared, %{state | next: next + length(tensors)}}
  end

  defp ids(values), do: Enum.map(values, &elem(&1, 0))

  defp shaped(values, %T{type: {:tuple, _}}), do: values
  defp shaped([value], _expr), do: value

  defp leaves(container), do: Enum.map(Composite.flatten_list([container]), &as_expr/1)

  defp as_expr(%T{} = tensor), do: tensor
  defp as_expr(number), do: Expr.tensor(number)
end
