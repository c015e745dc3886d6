"""An integer linear program over choices, and HiGHS to solve it.

Nothing here depends on the clock, so every host finds the same answer.
"""

from array import array
from collections.abc import Iterable, Sequence

import numpy as np

from bridge.planner.memory import Floats

_GAP = 0.001
_NODES = 20
_ATTEMPTS = 4


class Model:
    """Variables from 0 to 1. Each decision has one for each option, and exactly one is 1."""

    def __init__(self) -> None:
        self.size = 0
        self._decisions: list[range] = []
        self._pairs: dict[tuple[int, int], int] = {}
        self._columns, self._signs, self._row_ends = array("q"), array("d"), array("q", [0])
        self._bounds: list[tuple[float, float]] = []

    def decision(self, options: int) -> range:
        variables = self._variables(options)
        self._decisions.append(variables)
        self._row(variables, (), 1, 1)
        return variables

    def both(self, first: range, i: int, second: range, j: int) -> int:
        """The variable that is 1 when two decisions take these options."""
        if first == second or len(second) == 1:
            return first[i]
        if len(first) == 1:
            return second[j]
        if first.start > second.start:
            return self.both(second, j, first, i)
        key, width = (first.start, second.start), len(second)
        if key not in self._pairs:
            # With a table whose margins are the two decisions, the relaxation is seldom fractional.
            table = self._variables(len(first) * width)
            self._pairs[key] = table.start
            for row, variable in enumerate(first):
                self._row(table[row * width : (row + 1) * width], [variable], 0, 0)
            for column, variable in enumerate(second):
                self._row(table[column::width], [variable], 0, 0)
        return self._pairs[key] + i * width + j

    def either(self, cases: Iterable[Sequence[int]]) -> int:
        """A variable that is at least the sum of each case, and so must have a cost."""
        variable = self._variables(1)
        for case in cases:
            self._row(variable, case, 0, np.inf)
        return variable[0]

    def cheapest(self, costs: Floats, loads: Sequence[Floats] = ()) -> Floats | None:
        """The solution of least cost in which no load is over 1, if one is found."""
        return self._solve(np.append(costs, 0.0), loads, 1.0)

    def lightest(self, costs: Floats, loads: Sequence[Floats]) -> Floats | None:
        """The solution whose greatest load is least. Costs only break ties."""
        return self._solve(np.append(costs * 10 / (costs.max() or 1), 1e5), loads, np.inf)

    def _solve(self, costs: Floats, loads: Sequence[Floats], most: float) -> Floats | None:
        """One more variable, the last, bounds the loads."""
        # Importing the solver takes half a second, which a program without a plan need not wait.
        from scipy import optimize, sparse  # type: ignore[import-untyped]

        entries = tuple(map(np.array, (self._signs, self._columns, self._row_ends)))
        matrix = sparse.csr_array(entries, (len(self._bounds), self.size + 1))
        constraints = [optimize.LinearConstraint(matrix, *np.array(self._bounds).T)]
        if loads:
            scaled = 1e3 * np.column_stack([np.array(loads), -np.ones(len(loads))])
            constraints.append(optimize.LinearConstraint(sparse.csr_array(scaled), ub=0))
        upper, room = np.ones(self.size + 1), 1.0
        options = np.zeros(self.size + 1, bool)
        options[[variable for decision in self._decisions for variable in decision]] = True

        def run(integers: bool, upper: Floats) -> Floats | None:
            bound = most if integers else most * room
            found: Floats | None = optimize.milp(
                costs,
                constraints=constraints,
                integrality=options * integers,
                bounds=optimize.Bounds(0, np.append(upper[:-1], bound)),
                options={"mip_rel_gap": _GAP, "node_limit": _NODES, "presolve": integers},
            ).x
            return found

        for _ in range(_ATTEMPTS):
            relaxed = run(False, upper)
            if relaxed is None:
                return None
            if np.abs(relaxed - relaxed.round())[options].max() < 1e-6:
                return relaxed[:-1].round()
            # A full search can take minutes. The relaxation is a blend of a few good plans, so
            # only their options are searched.
            best = run(True, np.where(options & (relaxed < 1e-6), 0, upper))
            if best is not None:
                return best[:-1].round()
            # None of them fits by itself, so blend plans that are lighter.
            room -= 0.03
        return None

    def _variables(self, count: int) -> range:
        self.size += count
        return range(self.size - count, self.size)

    def _row(self, added: Sequence[int], taken: Sequence[int], low: float, high: float) -> None:
        self._columns.extend((*added, *taken))
        self._signs.extend([1.0] * len(added) + [-1.0] * len(taken))
        self._row_ends.append(len(self._columns))
        self._bounds.append((low, high))
