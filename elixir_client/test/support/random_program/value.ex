defmodule NxBridge.RandomProgram.Value do
  @moduledoc false
  # A tensor, and how far rounding may have moved it.
  #
  # An exact value is the same on every backend: integers, and small multiples of a quarter that
  # came from exact arithmetic. Only those may reach a comparison, or another op that jumps.
  # `gain` counts the rounding errors that an inexact one may hold.

  alias NxBridge.Agreement

  defstruct [:tensor, exact?: true, gain: 1]

  @largest 200
  @largest_gain 500

  def random(shape, type) do
    type = Nx.Type.normalize!(type)
    unusual? = :rand.uniform(6) == 1

    numbers =
      for _ <- 1..Tuple.product(shape),
          do: if(unusual? and :rand.uniform(4) == 1, do: unusual(type), else: usual(type))

    %__MODULE__{
      tensor: numbers |> Nx.tensor(type: type, backend: Nx.BinaryBackend) |> Nx.reshape(shape)
    }
  end

  defp usual({:u, bits}), do: Enum.random(0..min(2 ** bits - 1, 6))
  defp usual({:s, _}), do: Enum.random(-5..5)
  defp usual({:c, _}), do: Complex.new(usual({:f, 32}), usual({:f, 32}))
  defp usual(_float), do: Enum.random(-10..10) / 4

  defp unusual({:u, bits}), do: Enum.random(0..(2 ** bits - 1))
  defp unusual({:s, bits}), do: Enum.random([-(2 ** (bits - 1)), 2 ** (bits - 1) - 1])
  defp unusual({:c, _} = type), do: usual(type)
  defp unusual(_float), do: Enum.random([:nan, :infinity, :neg_infinity])

  @doc """
  The value that an op gave, or nil if it cannot be compared. The op's kind is one of:

    * `:moves`, which rounds nothing
    * `:sums`, which is exact on small exact values
    * `:jumps`, which is discontinuous, and rounds nothing
    * `:smooth`, which always rounds
    * `:nested`, a whole program, which is exact only for integers
  """
  def derive(tensor, kind, args) do
    exact_args? = Enum.all?(args, & &1.exact?)
    integer? = Nx.Type.integer?(tensor.type)
    value = %__MODULE__{tensor: tensor}
    scale = Enum.max(Enum.map([value | args], &magnitude/1))
    inherited = args |> Enum.map(& &1.gain) |> Enum.max()

    gain =
      inherited * if(kind == :moves, do: 1, else: 1 + scale) * if(kind == :nested, do: 8, else: 1)

    cond do
      Nx.size(tensor) not in 1..600 -> nil
      (kind == :jumps or integer?) and not exact_args? -> nil
      integer? -> value
      scale > @largest -> nil
      kind not in [:moves, :jumps] and not Enum.all?([value | args], &finite?/1) -> nil
      exact_args? and kind in [:moves, :sums, :jumps] and representable?(value) -> value
      gain > @largest_gain -> nil
      true -> %{value | exact?: false, gain: gain}
    end
  end

  @doc "As a loop sees its carry: a float could be anything by the second step."
  def blur(value), do: %{value | exact?: Nx.Type.integer?(value.tensor.type)}

  @doc "A rounded narrow float is too coarse to compute with."
  def usable?(%{exact?: exact?, tensor: %{type: {_, bits}}}), do: exact? or bits >= 32

  def finite?(value), do: Enum.all?(parts(value), &is_number/1)

  def tolerance(%{exact?: true}), do: 0
  def tolerance(%{tensor: %{type: {_, 16} = type}}), do: 4 * Agreement.tolerance(type)
  def tolerance(%{gain: gain}), do: 2.0e-6 * (gain + 4)

  defp representable?(%{tensor: %{type: {_, bits}}} = value) do
    Enum.all?(parts(value), &(is_atom(&1) or &1 * 4 == trunc(&1 * 4))) and
      (bits > 16 or magnitude(value) < 8)
  end

  defp magnitude(value), do: Enum.max([0 | for(n <- parts(value), is_number(n), do: abs(n))])

  defp parts(%{tensor: tensor}) do
    Enum.flat_map(Agreement.numbers(tensor), fn
      %Complex{re: re, im: im} -> [re, im]
      number -> [number]
    end)
  end
end
