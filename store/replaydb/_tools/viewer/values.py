"""Stored values as markup: briefly for a table's cell, or in full. The markup itself is all in the templates."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import jinja2
import numpy as np
from markupsafe import Markup

from replaydb._core.arrays import Array
from replaydb._core.sizes import format_size
from replaydb._tools.report import markup
from replaydb._tools.report.charts import Axis, Plot
from replaydb._tools.viewer import images

_BRIEF_TEXT, _LONGEST_TEXT = 160, 200_000
_FEW_NUMBERS, _MOST_NUMBERS = 8, 2000
_MOST_NODES, _DEEPEST, _OPEN_DEPTH = 2000, 24, 3
_CONTROLS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

# The report's templates are found under their own names.
TEMPLATES = markup.TEMPLATES.overlay(
    loader=jinja2.ChoiceLoader([jinja2.PackageLoader(__package__), jinja2.PackageLoader(markup.__package__)])
)
html = markup.Macros("pieces.html", TEMPLATES)


@dataclass(frozen=True)
class Unread:
    """A value that was too large to fetch."""

    description: str


def is_number(value: Any) -> bool:
    return isinstance(value, int | float | Decimal) and not isinstance(value, bool)


def number(value: Any) -> str:
    """Whole numbers have no commas, since many are ids to be copied into SQL."""
    return markup.figure(value) if isinstance(value, float) else str(value)


def parsed(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return text


def messages_of(value: Any) -> list[dict[str, Any]] | None:
    """If it is a conversation, or one message of one."""
    if isinstance(value, str) and value.startswith(("[", "{")):
        value = parsed(value)
    listed = value if isinstance(value, list) else [value]
    is_chat = all(
        isinstance(each, dict) and isinstance(each.get("role"), str) and each.keys() & {"content", "tool_calls"}
        for each in listed
    )
    return listed if listed and is_chat else None


@dataclass
class Shown:
    """Shows values, and marks where their text has `find`."""

    find: str = ""
    _nodes: int = 0  # left to the tree that is being drawn

    def brief(self, value: Any) -> Markup:
        if isinstance(value, np.ndarray):
            picture = images.of_array(value, 96)
            return html.picture(picture, _shape(value), "thumb") if picture else _brief_array(value)
        if isinstance(value, bytes):
            picture = images.of_file(value)
            return html.picture(picture, "image", "thumb") if picture else html.soft(_brief_bytes(value))
        if isinstance(value, Unread) or value is None:
            return html.soft(value.description if value else "")
        if is_number(value):
            return html.plain(number(value))
        if messages := messages_of(value):
            said = [each["content"] for each in messages if isinstance(each.get("content"), str)]
            value = next((text for text in said if self.find and self._at(text) >= 0), said[-1] if said else value)
        text = value if isinstance(value, str) else _as_json(value)
        if text.startswith("Traceback (most recent call last):") and not self.find:
            text = text.rstrip().rpartition("\n")[2]
        start = max(0, self._at(text) - 30)
        cut = "…" * bool(start) + text[start : start + _BRIEF_TEXT] + "…" * (len(text) > start + _BRIEF_TEXT)
        return html.clip(self._marked(re.sub(r"\n+", " ↵ ", cut)))

    def full(self, value: Any) -> Markup:
        self._nodes = _MOST_NODES
        if isinstance(value, np.ndarray):
            return _full_array(value)
        if isinstance(value, bytes):
            picture = images.of_file(value)
            return html.picture(picture, "image", "frame") if picture else html.text(_brief_bytes(value, 32))
        if isinstance(value, Unread):
            return html.soft(f"{value.description}, not shown")
        if isinstance(value, str) and value.startswith(("[", "{")):
            value = parsed(value)
        return html.soft("absent") if value is None else self._tree(value, 0)

    def text(self, text: str) -> Markup:
        rest = f"\n… and {len(text) - _LONGEST_TEXT:,} more characters" * (len(text) > _LONGEST_TEXT)
        return html.text(self._marked(text[:_LONGEST_TEXT] + rest))

    def _tree(self, value: Any, depth: int) -> Markup:
        self._nodes -= 1
        if isinstance(value, str):
            return self.text(value) if value else html.soft("empty text")
        if not isinstance(value, dict | list):
            return html.plain(_as_json(value) if value is None or isinstance(value, bool) else value)
        items = list(value.items() if isinstance(value, dict) else enumerate(value))
        is_flat = isinstance(value, list) and all(map(is_number, value))
        if not items or is_flat or depth >= _DEEPEST or len(items) > self._nodes:
            return html.code(self.text(_as_json(value)))
        if messages := messages_of(value):
            return html.chat([(each["role"], self._message(each, depth + 1)) for each in messages])
        branches = [(key, self._tree(item, depth + 1)) for key, item in items]
        return html.tree(branches, isinstance(value, dict), depth < _OPEN_DEPTH or bool(self.find))

    def _message(self, message: dict[str, Any], depth: int) -> list[Markup]:
        content = message.get("content")
        pieces = content if isinstance(content, list) else [content] * (content is not None)
        pieces = [p["text"] if isinstance(p, dict) and p.keys() == {"type", "text"} else p for p in pieces]
        others = {key: item for key, item in message.items() if key not in ("role", "content") and item is not None}
        return [self._tree(piece, depth) for piece in pieces + [others] * bool(others)]

    def _at(self, text: str) -> int:
        found = re.search(re.escape(self.find), text, re.IGNORECASE)
        return found.start() if found else -1

    def _marked(self, text: str) -> Markup:
        text = visible(text)
        return html.marked(re.split(f"({re.escape(self.find)})", text, flags=re.IGNORECASE) if self.find else [text])


def visible(text: str) -> str:
    """With the characters that would hide or reorder text spelt out."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def _as_json(value: Any) -> str:
    if value is None or isinstance(value, dict | list | tuple | bool):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


def _brief_bytes(data: bytes, most: int = 8) -> str:
    return f"{format_size(len(data))}: {data[:most].hex(' ')}" + " …" * (len(data) > most)


def _shape(array: Array) -> str:
    return f"{array.dtype}[{', '.join(map(str, array.shape))}]"


def _listed(array: Array, digits: int) -> str:
    """Its first numbers, with a line for each row of a matrix."""
    if array.ndim > 1 and array.size:
        rows = array.reshape(-1, array.shape[-1])
        shown = rows[: max(1, _MOST_NUMBERS // rows.shape[1])]
        return "\n".join(_listed(row, digits) for row in shown) + "\n…" * (len(shown) < len(rows))
    items = [f"{item:.{digits}g}" if isinstance(item, float) else str(item) for item in array[:_MOST_NUMBERS].tolist()]
    return f"[{', '.join(items + ['…'] * (len(array) > _MOST_NUMBERS))}]"


def _outline(array: Array, most: int) -> tuple[list[tuple[float, float]], Axis]:
    """The lowest and highest finite value in each of `most` stretches, so that no spike is lost, and their axis."""
    flat = array.reshape(-1).astype(np.float64)
    flat[np.isinf(flat)] = np.nan
    starts = np.arange(0, len(flat), -(-len(flat) // most))
    lows, highs = np.fmin.reduceat(flat, starts).tolist(), np.fmax.reduceat(flat, starts).tolist()
    ends = zip(starts.tolist(), lows, highs, strict=True)
    points = [(float(x), y) for x, low, high in ends if low == low for y in dict.fromkeys((low, high))]
    heights = [y for _, y in points] or [0.0]
    return points, Axis(min(heights), max(heights), margin=0.06, whole=array.dtype.kind != "f")


def _summary(array: Array) -> str:
    finite = array[np.isfinite(array)].astype(np.float64)
    spread = f", {finite.min():.4g} to {finite.max():.4g}" if finite.size else ""
    return _shape(array) + spread + f", {array.size - finite.size:,} not finite" * (finite.size < array.size)


def _brief_array(array: Array) -> Markup:
    if array.size <= _FEW_NUMBERS:
        return html.clip(_listed(array.reshape(-1), 3))
    points, y = _outline(array, 32)
    last = points[-1][0] if points else 0
    return html.spark(" ".join(f"{64 * x / (last or 1):.1f},{18 - 18 * y(v):.1f}" for x, v in points), _summary(array))


def _full_array(array: Array) -> Markup:
    numbers = html.code(html.text(_listed(array, 7)))
    if picture := images.of_array(array, 1024):
        return html.array(html.picture(picture, _shape(array), "frame"), _summary(array), None)
    if array.size <= 2 * _FEW_NUMBERS:
        return numbers
    points, y = _outline(array, 200)
    plot = Plot(Axis(0, array.size - 1, whole=True), y, "index")
    plot.line(points, "thin")
    return html.array(plot.svg(_summary(array)), _summary(array), numbers)
