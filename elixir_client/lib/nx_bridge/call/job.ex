defmodule NxBridge.Call.Job do
  @moduledoc false
  # A function to compile, with its parameters and options. `id` stands for all three in caches.
  # `key` is the user's function, or the name of an eager op.

  alias Nx.Defn.Composite
  alias NxBridge.Call.Options
  alias NxBridge.Common.Cache
  alias NxBridge.Data.Paths
  alias NxBridge.Graph.Trace

  @enforce_keys [:id, :key, :vars, :fun, :options]
  defstruct [:prologue | @enforce_keys]

  @type t :: %__MODULE__{
          id: term(),
          key: function() | atom(),
          vars: [Nx.Container.t()],
          fun: ([Nx.Container.t()] -> Nx.Container.t()),
          prologue: Trace.prologue() | nil,
          options: Options.t()
        }

  @typedoc "One tensor among the arguments. `argument` counts from 0."
  @type leaf :: %{template: Nx.Tensor.t(), argument: non_neg_integer(), path: Paths.t()}

  @doc "From what Nx gives a compiler."
  @spec new(function(), [Nx.Container.t()], function(), keyword()) :: t()
  def new(key, vars, fun, opts) do
    options = Options.parse!(opts)

    # The signature can be very large, so it is looked up once and an id used from then on.
    signature = fn -> {Cache.identity(key), Trace.key(vars), Options.key(options)} end
    id = options.cache && Cache.fetch(:signatures, signature.(), &make_ref/0)

    %__MODULE__{id: id, key: key, vars: vars, fun: fun, options: options}
  end

  @doc "The tensors among the arguments, in the order that a call gives them."
  @spec leaves(t()) :: [leaf()]
  def leaves(job) do
    for {var, argument} <- Enum.with_index(job.vars),
        {param, path} <- Enum.zip(Composite.flatten_list([var]), Paths.of(var)) do
      {Trace.position(param), %{template: Nx.to_template(param), argument: argument, path: path}}
    end
    |> List.keysort(0)
    |> Enum.map(&elem(&1, 1))
  end

  @doc "How messages name a leaf. They count arguments from 1, as Elixir's do."
  @spec describe(leaf()) :: String.t()
  def describe(leaf), do: Paths.describe("argument #{leaf.argument + 1}", leaf.path)

  @doc "The function's name, as in a stack trace."
  @spec name(t()) :: String.t()
  def name(%{key: op}) when is_atom(op), do: "Nx.#{op}"

  def name(%{key: fun}) do
    info = Function.info(fun)
    Exception.format_mfa(info[:module], info[:name], info[:arity])
  end
end
