"""Values as the tables that a notebook shows."""

from collections.abc import Mapping, Sequence
from html import escape

import numpy as np

_MOST_ROWS = 40
_MOST_COLUMNS = 30
_MOST_VALUES = 6  # of an array
_LONGEST = 200


def html_table(caption: str, rows: Sequence[Mapping[str, object]]) -> str:
    """A row that lacks a column has a blank there."""
    names = list(dict.fromkeys(name for row in rows[:_MOST_ROWS] for name in row))
    shown = names[:_MOST_COLUMNS]
    head = "".join(f"<th>{_cell(name)}</th>" for name in shown)
    body = "".join(
        "<tr>" + "".join(f"<td>{_cell(row.get(name, ''))}</td>" for name in shown) + "</tr>"
        for row in rows[:_MOST_ROWS]
    )
    more = f" (the first {_MOST_ROWS} of {len(rows):,})" * (len(rows) > _MOST_ROWS)
    more += f" ({len(shown)} of {len(names):,} columns)" * (len(names) > len(shown))
    return f"<table><caption>{_cell(caption)}{more}</caption><tr>{head}</tr>{body}</table>"


def _cell(value: object) -> str:
    text = _text(value)
    # A notebook would typeset what stands between two dollar signs.
    return escape(text[:_LONGEST] + "…" * (len(text) > _LONGEST)).replace("$", "<span>$</span>")


def _text(value: object) -> str:
    if isinstance(value, float | np.floating):
        return f"{value:.6g}"
    if isinstance(value, bytes):
        return f"{len(value):,} bytes"
    if isinstance(value, np.ndarray) and value.ndim:
        is_whole = value.ndim == 1 and len(value) <= _MOST_VALUES
        return _text(list(value.flat[: _MOST_VALUES + 1])) + f" {value.dtype}{list(value.shape)}" * (not is_whole)
    if isinstance(value, list):
        return f"[{', '.join([*map(_text, value[:_MOST_VALUES]), *['…'] * (len(value) > _MOST_VALUES)])}]"
    return str(value)
