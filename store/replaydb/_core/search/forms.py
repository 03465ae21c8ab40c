"""An action's form: what its canonical JSON forgets of how it was given. Forms are part of the file format.

A form is text in parts that are separated by ";". The first has a letter for each number in the action as it was
given, "i" for an integer and "f" for a float, and its last letter stands for all further numbers. Each later part
belongs to one dict, outer before inner, and lists the places of its keys in sorted order. A part is empty where the
canonical JSON says it all, so most actions of one search share one short form, or have none.
"""

from collections.abc import Iterator
from itertools import chain, repeat
from typing import Any

import msgspec


class Spelling:
    """Notes an action's numbers and dicts in the order in which they were given."""

    def __init__(self) -> None:
        self.letters: list[str] = []
        self.has_whole_float = False
        self._orders: list[str] = []

    def note_keys(self, keys: list[str]) -> None:
        if keys == (ordered := sorted(keys)):
            self._orders.append("")
        else:
            places = {key: str(place) for place, key in enumerate(ordered)}
            self._orders.append(",".join([places[key] for key in keys]))

    def form(self) -> str:
        letters = "".join(self.letters) if self.has_whole_float else ""
        return ";".join([letters.rstrip(letters[-1:]) + letters[-1:], *self._orders]).rstrip(";")


def as_given(text: str | bytes, form: str) -> Any:
    """The action that had this canonical JSON and this form, with lists for its tuples and arrays."""
    action = msgspec.json.decode(text)
    if not form:
        return action
    letters, *orders = form.split(";")
    return _restored(action, chain(letters, repeat(letters[-1:])), chain(orders, repeat("")))


def _restored(value: Any, letters: Iterator[str], orders: Iterator[str]) -> Any:
    if type(value) in (int, float):
        return float(value) if next(letters) == "f" else value
    if isinstance(value, list):
        return [_restored(item, letters, orders) for item in value]
    if isinstance(value, dict):
        keys = list(value)
        if order := next(orders):
            keys = [keys[int(place)] for place in order.split(",")]
        return {key: _restored(value[key], letters, orders) for key in keys}
    return value
