"""Charts of scores and returns. SQL reduces any number of them to a few hundred marks."""

import math
from functools import cached_property
from statistics import median_low
from typing import NamedTuple

from markupsafe import Markup

from replaydb._tools.report.charts import Axis, LogAxis, Plot, Point, legend, steps
from replaydb._tools.report.markup import figure, nothing, panel
from replaydb._tools.report.subject import Querier

_MOST_DOTS = 600
_BUCKETS = 60
_BINS = 40
_FENCE = 1.5  # values further than this many times the 10%-90% spread beyond it would squash the rest


class _Spread(NamedTuple):
    total: int
    finite: int
    infinite: int
    low: float  # the range to draw
    high: float


def drawn_range(marks: list[float], goal: str | None) -> tuple[float, float]:
    """Given the lowest value, a low and a high quantile, and the highest. The best end is never cut off."""
    low, lower, upper, high = marks
    if reach := _FENCE * (upper - lower):
        low = max(low, lower - reach) if goal == "max" else low
        high = min(high, upper + reach) if goal == "min" else high
    return low, high


def score_axis(low: float, high: float, median: float, goal: str | None) -> Axis:
    """A loss that falls by orders of magnitude would lie flat along an even axis."""
    is_logarithmic = goal == "min" and 0 < low <= median < high / 100
    return LogAxis(low, high) if is_logarithmic else Axis(low, high, margin=0.04)


class Scores:
    """`source` is a query for `value`, and `ordered` one for `n`, which counts up, `value` and its `key`."""

    def __init__(self, reader: Querier, noun: str, goal: str | None, source: str, ordered: str | None = None) -> None:
        self._reader, self._noun, self._goal = reader, noun, goal
        self._source, self._ordered = source, ordered or source

    @cached_property
    def _spread(self) -> _Spread:
        ((total, finite, infinite, marks),) = self._reader.rows(
            f"""SELECT count(*), count(*) FILTER (isfinite(value)), count(*) FILTER (isinf(value)),
                quantile_disc(value, [0, 0.1, 0.9, 1]) FILTER (isfinite(value)) FROM ({self._source})"""
        )
        return _Spread(total, finite, infinite, *drawn_range(marks or [0.0] * 4, self._goal))

    def _left_out(self, beyond: int = 0) -> str:
        spread = self._spread
        counts = {
            "beyond the axis": beyond,
            "infinite": spread.infinite,
            "failed, infeasible, NaN or absent": spread.total - spread.finite - spread.infinite,
        }
        listed = "; ".join(f"{count:,} {kind}" for kind, count in counts.items() if count)
        return f" Not drawn: {listed}." if listed else ""

    def _blank(self, title: str) -> Markup:
        message = f"No {'finite ' * bool(self._spread.total)}{self._noun} yet."
        return panel(title, nothing(message), self._left_out())

    def trend(self, title: str, x_label: str, note: str, *, best: bool = True) -> Markup:
        """Every value if they are few, or else a band; over it, the best so far or the median."""
        spread, better = self._spread, min if self._goal == "min" else max
        order = "ASC" if self._goal == "min" else "DESC"
        buckets = self._reader.rows(
            f"""WITH s AS MATERIALIZED (
                    SELECT n, key, if(isfinite(value), value, NULL) AS value FROM ({self._ordered})),
                total AS (SELECT max(n) AS last FROM s)
            SELECT (min(n) + max(n)) / 2, quantile_disc(value, [0.25, 0.5, 0.75]),
                first(n ORDER BY value {order}, n), {better.__name__}(value), first(key ORDER BY value {order}, n),
                any_value(last)
            FROM s, total WHERE value IS NOT NULL
            GROUP BY if(last <= {_MOST_DOTS}, n, (n - 1) * {_BUCKETS} // last) ORDER BY 1"""
        )
        if not buckets:
            return self._blank(title)
        last, is_linked = buckets[0][-1], self._reader.linker is not None
        lower, middle, upper = ([(row[0], row[1][n]) for row in buckets] for n in range(3))
        low, high = spread.low, spread.high
        if last > _MOST_DOTS:  # only the band and the line need room
            drawn = [y for _, y in lower + upper] + [better(row[3] for row in buckets)] * (best or is_linked)
            low, high = min(max(low, min(drawn)), high), max(min(high, max(drawn)), low)
        up = score_axis(low, high, median_low(y for _, y in middle), self._goal)
        plot = Plot(Axis(0, last or 1, margin=0.01, whole=True), up, x_label)
        if last <= _MOST_DOTS:
            plot.dots(middle, "dots")
            keys, middle = [("dots", f"each {self._noun}")], _running_median(middle)
        else:
            plot.area(lower + upper[::-1], "band")
            keys = [("band", "middle half")]
            if is_linked:
                plot.dots([row[2:4] for row in buckets], "dots")
                keys.append(("dots", "best of each stretch"))
        if not best or last > _MOST_DOTS:
            plot.line(middle, "thin" if best else "line")
            keys.append(("thin" if best else "line", "median"))
        if best:
            points: list[Point] = []
            for _, _, n, value, *_ in buckets:
                if not points or better(points[-1][1], value) != points[-1][1]:
                    points.append((n, value))
            plot.line(steps(points, last), "record")
            plot.dots(points[-1:], "record peak")
            keys.append(("record", f"best so far, {figure(points[-1][1])}"))
        plot.links(((n, y), self._reader.link(key), f"{self._noun} {figure(y)}") for _, _, n, y, key, _ in buckets)
        return panel(title, legend(*keys[::-1]) + plot.svg(title), note + self._left_out())

    def histogram(self, title: str, note: str, held: str | None = None) -> Markup:
        """`held` is a query for those of the values that have not been evicted."""
        spread = self._spread
        if not spread.finite:
            return self._blank(title)
        half_bin = (spread.high / 2 - spread.low / 2) / _BINS
        constant = half_bin <= max(abs(spread.low) * 1e-15, 1e-300)
        layers = [("band", self._bins(self._source, half_bin, constant))]
        layers = [*layers, ("main", self._bins(held, half_bin, constant))] if held else [("main", layers[0][1])]
        x = Axis(spread.low, spread.low if constant else spread.high, margin=0.01)
        plot = Plot(x, Axis(0, 1.05 * max(layers[0][1].values(), default=1), whole=True), self._noun)
        for kind, counts in layers:
            for number, count in counts.items():
                start, stop = (2 * (spread.low / 2 + n * half_bin) for n in (number, number + 1))
                tip = f"{figure(start)} to {figure(stop)}: {count:,}"
                if constant:
                    reach = abs(start) / 200 or 0.05
                    start, stop = start - reach, start + reach
                plot.bar(start, stop if math.isfinite(stop) else spread.high, count, kind, tip)
        keys = legend(("main", "held now"), ("band", "no longer held")) if held else legend()
        beyond = max(0, spread.finite - sum(layers[0][1].values()))
        return panel(title, keys + plot.svg(title), note + self._left_out(beyond))

    def _bins(self, source: str, half_bin: float, constant: bool) -> dict[int, int]:
        number = "0" if constant else f"least(floor((value / 2 - $low / 2) / $half_bin), {_BINS - 1})::INTEGER"
        query = f"SELECT {number} AS bin, count(*) FROM ({source}) WHERE value BETWEEN $low AND $high GROUP BY bin"
        return dict(sorted(self._reader.rows(query, low=self._spread.low, high=self._spread.high, half_bin=half_bin)))


def _running_median(points: list[Point]) -> list[Point]:
    reach, values = len(points) // 30, [y for _, y in points]
    return [(x, median_low(values[max(0, n - reach) : n + reach + 1])) for n, (x, _) in enumerate(points)]
