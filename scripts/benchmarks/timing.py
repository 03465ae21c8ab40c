"""Interleaved timing, and the tables that show it."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

Work = Callable[[], object]


@dataclass(frozen=True)
class Scale:
    divisor: int

    def __call__(self, count: int) -> int:
        return max(2, count // self.divisor)


def race(works: dict[str, Work], calls: int, rounds: int = 20, settle: Iterable[Work] = ()) -> dict[str, np.ndarray]:
    """Seconds for each call. The contestants take turns of `calls` calls, and the first round is a warm-up.

    `settle` runs between turns, so that our background commits never slow a peer's turn.
    """
    times: dict[str, list[float]] = {name: [] for name in works}
    clock = time.perf_counter
    for round_ in range(rounds + 1):
        for name, work in works.items():
            turn = []
            for _ in range(calls if round_ else max(1, calls // 10)):
                started = clock()
                work()
                turn.append(clock() - started)
            times[name] += turn if round_ else []
            for finish in settle:
                finish()
    return {name: np.array(turns) for name, turns in times.items()}


def timed(work: Work) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def duration(seconds: float) -> str:
    unit, factor = ("s", 1) if seconds >= 0.9995 else ("ms", 1e3) if seconds >= 0.9995e-3 else ("µs", 1e6)
    return f"{seconds * factor:.3g} {unit}"


def table(header: list[str], rows: Iterable[Iterable[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)


class Target(NamedTuple):
    what: str
    at_least: float
    at_most: float

    @property
    def bound(self) -> str:
        return f"≥ {self.at_least:g}" if self.at_least else f"≤ {self.at_most:g}"

    def is_met(self, ratio: float) -> bool:
        return self.at_least <= ratio <= self.at_most


class Results:
    """Collects timings and the targets that are judged on them."""

    shown: ClassVar[list["Results"]] = []  # in this process

    def __init__(self) -> None:
        self.timings: dict[tuple[str, str], tuple[float, float, float]] = {}  # median, mean and p99, by work and store
        self.ratios: dict[Target, float] = {}

    def add(self, work: str, times: dict[str, np.ndarray]) -> dict[str, float]:
        """Returns the medians."""
        for name, seconds in times.items():
            self.timings[work, name] = (np.median(seconds), seconds.mean(), np.quantile(seconds, 0.99))
        return {name: float(np.median(seconds)) for name, seconds in times.items()}

    def target(self, what: str, ratio: float, *, at_most: float = np.inf, at_least: float = 0) -> None:
        self.ratios[Target(what, at_least, at_most)] = ratio

    def show(self) -> None:
        self.shown.append(self)
        show_runs([self])


def show_runs(runs: Iterable[Results]) -> None:
    """Each figure once, as the range over the runs that have it."""
    ratios, timings = defaultdict(list), defaultdict(list)
    for run in runs:
        for target, ratio in run.ratios.items():
            ratios[target].append(ratio)
        for key, figures in run.timings.items():
            timings[key].append(figures)
    if ratios:
        rows = [[t.what, _range(found, "{:.2f}".format), t.bound, _verdict(t, found)] for t, found in ratios.items()]
        table(["Ratio", "Measured", "Target", ""], rows)
    if timings:
        rows, last = [], None
        for (work, store), found in timings.items():
            rows.append([work * (work != last), store, *(_range(figure, duration) for figure in np.transpose(found))])
            last = work
        table(["Work", "Store", "Median", "Mean", "p99"], rows)


def _range(values: Sequence[float], text: Callable[[float], str]) -> str:
    return " to ".join(dict.fromkeys([text(min(values)), text(max(values))]))


def _verdict(target: Target, ratios: list[float]) -> str:
    met = sum(map(target.is_met, ratios))
    return "met" if met == len(ratios) else f"**met in {met} of {len(ratios)}**" if met else "**missed**"
