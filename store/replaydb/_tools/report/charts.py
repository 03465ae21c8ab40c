"""Charts as inline SVG. Their size depends on the number of marks, which callers keep small."""

import math
from collections.abc import Iterable, Sequence

from markupsafe import Markup

from replaydb._tools.report.markup import Macros, figure, parts

Point = tuple[float, float]

_WIDTH, _HEIGHT, _TOP, _RIGHT, _BOTTOM = 520, 230, 8, 18, 38
_WIDE = 1080, 340
_CHARACTER = 6.4  # a generous width for one character of a label
_UNITS = [(86_400.0, "days"), (3600.0, "hours"), (60.0, "minutes")]

_shapes = Macros("shapes.svg")


class Axis:
    """Maps finite values to 0..1. It works in halves, since the span of two doubles may overflow."""

    def __init__(self, low: float, high: float, *, margin: float = 0, whole: bool = False) -> None:
        if high / 2 - low / 2 <= max(abs(low) * 1e-14, 1e-300):
            spread = max(1.0 if whole or abs(low) < 1e-290 else 0.0, abs(low) / 10)
            low, high = low - spread, high + spread
        self._half_span = min(high, 1.79e308) / 2 - max(low, -1.79e308) / 2
        self._low, self._margin, self._whole = max(low, -1.79e308), margin, whole

    def __call__(self, value: float) -> float:
        share = min(max((value / 2 - self._low / 2) / self._half_span, -20), 20)
        return self._margin + share * (1 - 2 * self._margin)

    def ticks(self) -> list[tuple[float, str]]:
        """Round values, as places from 0 to 1 with their labels."""
        rough = self._half_span / 3
        power = 10.0 ** math.floor(math.log10(rough))
        step = max(next(m * power for m in (1, 2, 5, 10) if m * power >= rough), self._whole)
        first = math.floor(self._low / step)
        values = [v for n in range(first, first + 9) if math.isfinite(v := n * step) and -1e-9 <= self(v) <= 1 + 1e-9]
        labels = [_tick_label(value, step) for value in values]
        every = 1 + max(map(len, labels), default=0) // 11
        return list(zip(map(self, values), labels, strict=True))[::every]


class LogAxis(Axis):
    """For positive values."""

    def __init__(self, low: float, high: float) -> None:
        self._powers = Axis(math.log10(low), math.log10(high), margin=0.02)
        self._whole_powers = range(math.ceil(math.log10(low) - 1e-9), math.floor(math.log10(high) + 1e-9) + 1)

    def __call__(self, value: float) -> float:
        return self._powers(math.log10(max(value, 5e-324)))

    def ticks(self) -> list[tuple[float, str]]:
        return [(self._powers(n), f"{10.0**n:g}") for n in self._whole_powers[:: 1 + len(self._whole_powers) // 8]]


class Categories(Axis):
    """The names stand at 0, 1, 2 and so on."""

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__(-0.5, len(names) - 0.5)
        self._names = names

    def ticks(self) -> list[tuple[float, str]]:
        room = int(0.85 * _WIDTH / _CHARACTER) // len(self._names)
        return [(self(n), name if len(name) <= room else f"{name[: room - 1]}…") for n, name in enumerate(self._names)]


def _tick_label(value: float, step: float) -> str:
    if not value:
        return "0"
    if step >= 1e-5 and abs(value) < 1e12:
        unit, suffix = (1e6, "M") if step >= 1e5 else (1e3, "k") if step >= 1e4 else (1, "")
        decimals = max(0, -math.floor(math.log10(step / unit) + 1e-9))
        return f"{value / unit:,.{decimals}f}{suffix}"
    return f"{value:.{max(1, math.floor(math.log10(abs(value)) - math.log10(step)) + 2)}g}"


def time_unit(seconds: float) -> tuple[float, str]:
    return next(((size, name) for size, name in _UNITS if seconds >= 3 * size), (1.0, "seconds"))


class Plot:
    """Axes to draw on. Marks beyond them are clipped. A mark's `kind` is its class in the style sheet."""

    def __init__(self, x: Axis, y: Axis, x_label: str, *, wide: bool = False) -> None:
        self._x, self._y, self._x_label = x, y, x_label
        self._size = _WIDE if wide else (_WIDTH, _HEIGHT)
        self._left = round(12 + _CHARACTER * max([3, *(len(label) for _, label in y.ticks())]))
        self._width, self._height = self._size[0] - self._left - _RIGHT, self._size[1] - _TOP - _BOTTOM
        self._marks: list[Markup] = []
        self._role = "img"

    def _at(self, x: float, y: float) -> Point:
        return self._x(x) * self._width, (1 - self._y(y)) * self._height

    def _points(self, points: Iterable[Point]) -> str:
        return " ".join("{:.1f},{:.1f}".format(*self._at(*point)) for point in points)

    def line(self, points: Iterable[Point], kind: str, tip: str = "") -> None:
        self._marks.append(_shapes.line(self._points(points), kind, tip))

    def area(self, outline: Iterable[Point], kind: str) -> None:
        self._marks.append(_shapes.area(self._points(outline), kind))

    def dots(self, points: Iterable[Point], kind: str) -> None:
        strokes = "".join(f"M{self._points([point])}h0" for point in points)
        self._marks.append(_shapes.path(strokes, kind))

    def links(self, targets: Iterable[tuple[Point, str, str]]) -> None:
        """Make points lead to addresses. Each has a tip, and one with no address is passed over."""
        placed = [(*self._at(*point), address, tip) for point, address, tip in sorted(targets) if address]
        if placed := [each for each in placed if 0 <= each[1] <= self._height]:
            self._marks.append(_shapes.links(placed))
            self._role = "group"

    def bar(self, start: float, stop: float, count: int, kind: str, tip: str) -> None:
        (left, top), (right, _) = self._at(start, count), self._at(stop, 0)
        height = max(self._height - top, 1.5)  # one row among a million still shows
        self._marks.append(_shapes.rect(left, self._height - height, max(right - left - 1, 2), height, kind, tip))

    def svg(self, description: str) -> Markup:
        drawn = []
        for place, label in self._y.ticks():
            y = _TOP + (1 - place) * self._height
            drawn.append(_shapes.path(f"M{self._left} {y:.1f}h{self._width}", "grid"))
            drawn.append(_shapes.label(self._left - 7, y + 4, label, "end"))
        drawn += _x_axis(self._x, self._left, self._width, _TOP + self._height, self._x_label)
        drawn.append(_shapes.clipped(self._left, _TOP, self._width, self._height, self._marks))
        return _shapes.chart(*self._size, description, drawn, self._role)


def steps(points: Sequence[Point], end: float) -> list[Point]:
    """The corners of a line that holds each value until the next."""
    points = [point for n, point in enumerate(points) if not n or point[1] != points[n - 1][1]]
    stops = [x for x, _ in points[1:]] + [end]
    return [corner for (x, y), stop in zip(points, stops, strict=True) for corner in ((x, y), (stop, y))]


def legend(*entries: tuple[str, str]) -> Markup:
    """Each is a mark's kind and what it stands for."""
    return parts.legend(entries)


def shares(items: Sequence[tuple[str, float, str]], description: str) -> Markup:
    """A bar for each name, amount and label."""
    left, most, drawn = 130, max(amount for _, amount, _ in items) or 1, []
    for number, (name, amount, label) in enumerate(items):
        y, width = 6 + 26 * number, max(1.5, amount / most * (_WIDTH - left - 100))
        drawn += [_shapes.label(left - 8, y + 13, name, "end", 18), _shapes.rect(left, y, width, 18, "main", name)]
        drawn.append(_shapes.label(left + width + 7, y + 13, label, "start"))
    return _shapes.chart(_WIDTH, 8 + 26 * len(items), description, drawn)


def lanes(rows: Sequence[tuple[str, dict[int, int]]], spans: int, seconds: float, description: str) -> Markup:
    """A lane for each name, shaded by its counts in equal spans of time."""
    left, height, drawn = 130, 32 if len(rows) <= 5 else 15, []
    width, most = _WIDTH - left - _RIGHT, max(max(counts.values()) for _, counts in rows)
    for number, (name, counts) in enumerate(rows):
        y = _TOP + height * number
        drawn.append(_shapes.label(left - 8, y + height / 2 + 2, name if len(name) <= 18 else f"…{name[-17:]}", "end"))
        drawn.append(_shapes.rect(left, y, width, height - 4, "track", f"{name}: {figure(sum(counts.values()))}"))
        for span, count in counts.items():
            x = left + width * span / spans
            outline = f"M{x:.1f} {y}h{width / spans - 0.8:.1f}v{height - 4}H{x:.1f}"
            drawn.append(_shapes.path(outline, "cell", 0.25 + 0.75 * count / most))
    size, unit = time_unit(seconds)
    bottom = _TOP + height * len(rows)
    drawn += _x_axis(Axis(0, seconds / size or 1), left, width, bottom, unit)
    return _shapes.chart(_WIDTH, bottom + _BOTTOM, description, drawn)


def _x_axis(scale: Axis, left: int, width: int, y: int, title: str) -> list[Markup]:
    drawn = [_shapes.path(f"M{left} {y}h{width}", "axis"), _shapes.label(left + width / 2, y + 34, title, "middle")]
    for place, label in scale.ticks():
        x = left + place * width
        drawn += [_shapes.path(f"M{x:.1f} {y}v4", "axis"), _shapes.label(x, y + 17, label, "middle")]
    return drawn
