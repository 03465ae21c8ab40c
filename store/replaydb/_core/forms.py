"""An action's form: the order of its keys, which its canonical JSON forgets. Forms are part of the file format.

A form is text in parts that are separated by ";". Each part after the first belongs to one dict, outer before inner,
and lists the places of its keys in sorted order. It is empty where they were given in that order, so most actions of
one search share one short form, or have none.

The first part is empty. In the second format it had a letter for each number, "i" for an integer and "f" for a float,
of which the last stood for all further numbers.
"""

from collections.abc import Iterator
from itertools import chain, repeat
from typing import Any

import msgspec


class Spelling:
    """Notes the keys of an action's dicts in the order in which they were given."""

    def __init__(self) -> None:
        self._orders: list[str] = []

    def note_keys(self, keys: list[str]) -> None:
        if keys == (ordered := sorted(keys)):
            self._orders.append("")
        else:
            places = {key: str(place) for place, key in enumerate(ordered)}
            self._orders.append(",".join([places[key] for key in keys]))

    def form(self) -> str:
        return ";".join(["", *self._orders]).rstrip(";")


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
