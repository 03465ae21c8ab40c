"""How an action differs from its parent's."""

import json
import re
from collections.abc import Iterator
from difflib import SequenceMatcher
from typing import Any, NamedTuple

_CONTEXT = 3  # unchanged lines around a change
_MOST_PIECES = 3000  # that are compared, since the time grows with their square
_ABSENT = object()

Span = tuple[str, str]  # "same", "del", "ins" or "gap", and its text


class Difference(NamedTuple):
    path: str
    spans: list[Span]
    by_line: bool = False


def changes(old: Any, new: Any, path: str = "") -> Iterator[Difference]:
    if _spelt(old) == _spelt(new):
        return
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from changes(old.get(key, _ABSENT), new.get(key, _ABSENT), f"{path}.{key}" if path else key)
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from changes(*pair, f"{path}[{index}]")
    elif isinstance(old, list) and isinstance(new, list):
        yield Difference(path, _lines(list(map(_spelt, old)), list(map(_spelt, new))), by_line=True)
    elif isinstance(old, str) and isinstance(new, str) and "\n" in old + new:
        yield Difference(path, _lines(old.split("\n"), new.split("\n")), by_line=True)
    elif isinstance(old, str) and isinstance(new, str) and " " in old + new:
        words = _compared(*(re.findall(r"\w+|\W", text) for text in (old, new)))
        yield Difference(path, [(kind, "".join(pieces)) for kind, pieces in words])
    else:
        sides = [(kind, _spelt(value)) for kind, value in (("del", old), ("ins", new)) if value is not _ABSENT]
        yield Difference(path, [sides[0], ("same", " → "), sides[1]] if len(sides) == 2 else sides)


def _spelt(value: Any) -> str:
    """As JSON, in which 1, 1.0 and true differ as they do in an action."""
    return "" if value is _ABSENT else json.dumps(value, ensure_ascii=False, sort_keys=True)


def _compared(old: list[str], new: list[str]) -> Iterator[tuple[str, list[str]]]:
    def shared(one: list[str], other: list[str]) -> int:
        pairs = enumerate(zip(one, other, strict=False))
        return next((n for n, (a, b) in pairs if a != b), min(len(one), len(other)))

    head = shared(old, new)
    tail = shared(old[head:][::-1], new[head:][::-1])
    before, after = old[head : len(old) - tail], new[head : len(new) - tail]
    runs = [("same", old[:head])]
    if max(len(before), len(after)) > _MOST_PIECES:
        runs += [("del", before), ("ins", after)]
    else:
        for tag, i, j, k, m in SequenceMatcher(None, before, after).get_opcodes():
            runs += [("same", before[i:j])] if tag == "equal" else [("del", before[i:j]), ("ins", after[k:m])]
    return (run for run in [*runs, ("same", old[len(old) - tail :])] if run[1])


def _lines(old: list[str], new: list[str]) -> list[Span]:
    spans: list[Span] = []
    runs = list(_compared(old, new))
    for number, (kind, lines) in enumerate(runs):
        marked = [(kind, line) for line in lines]
        first, last = _CONTEXT * (number > 0), len(lines) - _CONTEXT * (number < len(runs) - 1)
        if kind == "same" and last - first > 1:
            marked[first:last] = [("gap", f"{last - first:,} lines are the same")]
        spans += marked
    return spans
