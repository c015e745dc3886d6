"""Times Bumblebee's models on NxBridge beside PyTorch, ONNX Runtime and CTranslate2. Needs Linux.

Each row is printed as soon as it is measured, and its details go to stderr.
"""

import argparse
import contextlib
import sys
import tempfile
import time
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from statistics import median

import numpy as np
from prepare import inputs_path, model_path
from rows import CACHE, GPU_ROWS, NEW_TOKENS, OURS, ROWS, Row
from safetensors.numpy import load_file
from worker import Failure, Worker

ROUND_SECONDS = 0.2
WARM_UP_CALLS = 8
SIDE_SECONDS = 3.0
"""About how long a side is timed for, unless the rounds are given."""

LONG_SECONDS = 5.0
TOLERANCE = 1e-3
GRADIENT_TOLERANCE = 3e-3
"""PyTorch's own gradient moves by 2e-3 when its loss is taken in f64, towards ours."""

GPU_TOLERANCES = {"f32": 2e-2, "bf16": 0.2}
"""Of the largest element. Both sides multiply f32 as TF32, and round bf16 at different points."""

NARROW_TOKENS = 4
"""Narrow weights are rounded differently on each side, so only so many tokens must be equal."""


@dataclass
class Measure:
    first: float
    rounds: list[float] = field(default_factory=list)
    mib: int = 0

    @property
    def seconds(self) -> float:
        return median(self.rounds or [self.first])


class Bench:
    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self.options = options
        self.scratch = scratch
        self.workers: dict[str, Worker] = {}
        self.loaded: object = None

    def line(self, row: Row) -> str:
        try:
            if row.name == "restart":
                return self._restart(row)
            if row.task == "perplexity":
                return self._perplexity(row)
            return self._compare(row)
        except Failure as failure:
            self.stop()
            return _cells(row.label, str(failure))

    def stop(self) -> None:
        for worker in self.workers.values():
            worker.stop()
        self.workers, self.loaded = {}, None

    def _start(self, row: Row, cache: str = "") -> None:
        """Rows share processes, unless what one left behind would blur a target for memory."""
        sides = (OURS,) if self.options.ours else (OURS, *row.peers)
        alone = row.memory_target or row.device != "cpu"
        wanted = (row.model, row.weights, sides, alone and row.name)
        if self.loaded != wanted or row.name == "restart":
            self.stop()
            disk_cache = None if self.options.warm else self.scratch / (row.name + cache)
            paths = {side: model_path(row.model, side) for side in sides}
            for side, path in paths.items():
                self.workers[side] = Worker(side, disk_cache)
                self.workers[side].send("load", path=path, **asdict(row))
            for worker in self.workers.values():
                worker.receive()
            self.loaded = wanted
            peaks = (f"{side} {worker.peak_mib():,} MiB" for side, worker in self.workers.items())
            _note(row, "peak while loading: " + ", ".join(peaks))
        request = {"inputs": inputs_path(row), "new_tokens": NEW_TOKENS, **asdict(row)}
        for worker in self.workers.values():
            worker.ask("prepare", optimize=self.options.optimize, **request)
            worker.reset_peak()

    def _compare(self, row: Row) -> str:
        self._start(row)
        measures = {side: Measure(worker.time_first()) for side, worker in self.workers.items()}
        self._take_turns(measures)
        for side, measure in measures.items():
            worker = self.workers[side]
            measure.mib = worker.peak_mib() if row.device == "cpu" else worker.device_peak_mib()
            times = " ".join(map(_duration, measure.rounds))
            _note(row, f"{side}: first {_duration(measure.first)}, {measure.mib:,} MiB; {times}")
        agreement = self._agreement(row)
        if folder := self.options.profile:
            self.workers[OURS].ask("profile", path=folder.resolve() / row.name)

        ours = measures.pop(OURS)
        cells = [row.label, _summary(ours)]
        if not measures:
            return _cells(*cells, "", "", "", agreement)
        name, best = min(measures.items(), key=lambda item: item[1].seconds)
        pairs = zip(ours.rounds, best.rounds or [best.first], strict=False)
        ratios = [(median(a / b for a, b in pairs), row.target)]
        ratios.append((ours.mib / best.mib, row.memory_target))
        met = all(ratio <= target for ratio, target in ratios if target)
        others = [f"{side} {_duration(m.seconds)}" for side, m in measures.items() if side != name]
        return _cells(
            *cells,
            f"{name} {_summary(best)}",
            "; ".join(f"{ratio:.2f}" for ratio, _ in ratios),
            "; ".join(str(t) for _, t in ratios if t) + (" met" if met else " MISSED"),
            agreement,
            ", ".join(others),
        )

    def _take_turns(self, measures: dict[str, Measure]) -> None:
        # On the CPU a peer compiles nothing, so a long first call shows whether it can be fastest.
        quickest = min((m.first for side, m in measures.items() if side != OURS), default=0)
        bar = np.inf if self.options.gpu else max(1.2 * quickest, LONG_SECONDS)
        racing = {side: m for side, m in measures.items() if side == OURS or m.first <= bar}
        # In the calls after the first, torch.compile records CUDA graphs and we pack weights.
        is_short = measures[OURS].first < LONG_SECONDS and self.workers[OURS].time() < ROUND_SECONDS
        if self.options.gpu or is_short:
            for worker in self.workers.values():
                worker.time(WARM_UP_CALLS)
        rounds, done = self.options.rounds or 1, 0
        while done < rounds:
            for side, measure in racing.items():
                # The last side's threads spin for a moment before they sleep.
                time.sleep(0.05)
                count = max(1, round(ROUND_SECONDS / measure.seconds))
                measure.rounds.append(self.workers[side].time(count))
            done += 1
            slowest = max(ROUND_SECONDS, *(measure.seconds for measure in racing.values()))
            least = 1 if slowest > LONG_SECONDS else 3
            rounds = self.options.rounds or min(9, max(least, round(SIDE_SECONDS / slowest)))

    def _outputs(self, side: str, path: Path) -> dict[str, np.ndarray]:
        self.workers[side].ask("save", path=path)
        return load_file(path)

    def _agreement(self, row: Row) -> str:
        """The reference's outputs are kept, for the runs that have no peers."""
        if row.task == "dropout":
            return "each side draws its own dropout"
        kept = CACHE / f"{row.name}-{row.tokens}-{row.device}.outputs"
        if row.peers[0] in self.workers:
            self._outputs(row.peers[0], kept)
        elif not kept.exists():
            return "unchecked"
        expected = load_file(kept)
        verdicts = {
            side: _compare_outputs(row, self._outputs(side, self.scratch / "outputs"), expected)
            for side in self.workers
            if side != row.peers[0]
        }
        wrong = [f"{side} DIFFERS: {text}" for side, (ok, text) in verdicts.items() if not ok]
        return "; ".join(wrong) or verdicts[OURS][1]

    def _restart(self, row: Row) -> str:
        """Each round starts twice on a new disk cache. Nothing samples memory beside the calls."""
        firsts, rest = [], []
        for round_ in range(self.options.rounds or 1):
            for _ in range(2):
                self._start(row, cache=str(round_))
                firsts.append(self.workers[OURS].time())
                rest += [self.workers[OURS].time() for _ in range(3)]
        _note(row, "cold and restarted, in turn: " + ", ".join(map(_duration, firsts)))
        cold, restarted, later = map(median, (firsts[::2], firsts[1::2], rest))
        return _cells(
            row.label,
            f"{_duration(cold)} cold, {_duration(restarted)} restarted, {_duration(later)} later",
            "",
            f"{cold / later:.1f} cold; {restarted / later:.1f} restarted",
            "3; 1.5 " + ("met" if cold <= 3 * later and restarted <= 1.5 * later else "MISSED"),
        )

    def _perplexity(self, row: Row) -> str:
        self._start(row)
        self.workers[OURS].time()
        losses = self._outputs(OURS, self.scratch / "outputs")
        of = {name: float(np.exp(losses[name][0])) for name in ("f32", "s8", "s4")}
        return _cells(
            row.label,
            ", ".join(f"{name} {value:.2f}" for name, value in of.items()),
            "",
            f"{of['s8'] / of['f32']:.3f} for s8; {of['s4'] / of['f32']:.3f} for s4",
            "1.02 for s8 " + ("met" if of["s8"] <= 1.02 * of["f32"] else "MISSED"),
        )


def _compare_outputs(
    row: Row, actual: dict[str, np.ndarray], expected: dict[str, np.ndarray]
) -> tuple[bool, str]:
    shapes = [{name: x.shape for name, x in arrays.items()} for arrays in (actual, expected)]
    if shapes[0] != shapes[1]:
        return False, f"shapes {shapes[0]}, not {shapes[1]}"
    if "tokens" in expected:
        equal = int(np.cumprod(actual["tokens"] == expected["tokens"]).sum())
        needed = NEW_TOKENS if row.weights == "f32" else NARROW_TOKENS
        return equal >= needed, f"first {equal} tokens equal"
    # Gradients are small, so they are compared relative to their largest element.
    relative = row.task == "gradient" or row.device != "cpu"
    error = np.max(
        [
            np.abs(actual[name] - x).max() / (np.abs(x).max() if relative else 1)
            for name, x in expected.items()
        ]
    )
    tolerance = GRADIENT_TOLERANCE if row.task == "gradient" else TOLERANCE
    if row.device != "cpu":
        tolerance = GPU_TOLERANCES[row.weights]
    return bool(error <= tolerance), f"within {error:.0e}"


def _summary(measure: Measure) -> str:
    return f"{_duration(measure.seconds)}, {measure.mib:,} MiB (first {_duration(measure.first)})"


def _duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 0.9995 else f"{seconds * 1e3:.3g} ms"


def _cells(*cells: str) -> str:
    return "| " + " | ".join([*cells, *[""] * (7 - len(cells))]) + " |"


def _note(row: Row, text: str) -> None:
    print(f"  [{row.name}] {text}", file=sys.stderr, flush=True)


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/bench models", description=__doc__)
    add = parser.add_argument
    add("rows", nargs="*", help="all, or some of: " + " ".join(row.name for row in GPU_ROWS))
    add("--gpu", action="store_true", help="on an NVIDIA GPU, beside PyTorch and torch.compile")
    add("--prepare", action="store_true", help="only download and convert the models")
    add("--ours", action="store_true", help="run no peer, and check against their last outputs")
    add("--rounds", type=int, help="turns for each side; by default, fewer for longer rows")
    add("--tokens", type=int, help="the length of the input, in place of the row's")
    add("--warm", action="store_true", help="use your disk cache of executables, not an empty one")
    add("--no-optimize", dest="optimize", action="store_false", help="pass optimize: false")
    add("--profile", type=Path, metavar="FOLDER", help="profile one more call of ours")
    options = parser.parse_intermixed_args()
    if unknown := set(options.rows) - {row.name for row in (GPU_ROWS if options.gpu else ROWS)}:
        parser.error(f"there is no row {min(unknown)!r}; --help lists them")
    return options


def main() -> None:
    options = _options()
    rows = GPU_ROWS if options.gpu else ROWS
    rows = [row for row in rows if row.name in options.rows or not options.rows]
    rows = [replace(row, tokens=options.tokens or row.tokens) for row in rows]
    for row in rows:
        inputs_path(row)
        for side in (OURS,) if options.ours else (OURS, *row.peers):
            model_path(row.model, side)
    if options.prepare:
        return
    print(_cells("Work", "Ours", "Fastest peer", "Time; memory", "Target", "Outputs", "Others"))
    print("|---" * 7 + "|", flush=True)
    with contextlib.ExitStack() as stack:
        bench = Bench(options, Path(stack.enter_context(tempfile.TemporaryDirectory())))
        stack.callback(bench.stop)
        for row in rows:
            print(bench.line(row), flush=True)


if __name__ == "__main__":
    main()
