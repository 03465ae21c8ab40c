"""A search's rows as Batches: samples from its pool, and results from its history."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from replaydb._client.batch import Batch
from replaydb._core.arrays import Array, from_bytes, objects
from replaydb._core.forms import as_given
from replaydb._core.rows.fields import Path, Spec
from replaydb._core.rows.layout import Rows
from replaydb._core.settings import FORM
from replaydb._features.searches import messages as m
from replaydb._features.searches import parameters
from replaydb._features.searches.columns import added_names
from replaydb._features.searches.shards import joined_results
from replaydb._kernel import protocol as p

Columns = dict[Path, Array]

_DTYPES = {parameters.INTEGER: "int64", parameters.REAL: "float64", parameters.FLAG: "bool", parameters.TEXT: "text"}


def samples(rows: Rows, drawn: p.Drawn | None = None) -> Batch:
    return _batch(rows, _columns(rows), {}, drawn)


def _columns(rows: Rows) -> Columns:
    columns = rows.columns()
    columns["rank",][rows.absent(("rank",))] = np.nan
    texts = columns["action_str",]
    forms = columns.pop(FORM) if FORM in columns else [""] * len(texts)
    actions = objects([as_given(text, form) if text else None for text, form in zip(texts, forms, strict=True)])
    return {("action",): actions} | columns


def _batch(rows: Rows, columns: Columns, gaps: Columns, drawn: p.Drawn | None = None) -> Batch:
    """`gaps` says where the columns that are no fields are absent, for those that ever are."""

    def absent(path: Path) -> Array:
        path = ("action_str",) if path == ("action",) else path
        return rows.absent(path) if path in rows.layout.number else gaps.get(path, np.zeros(len(rows), bool))

    return Batch(columns, rows.ids.copy(), absent, drawn)


def results(parts: Sequence[m.Results], parents: list[list[int]] | None = None) -> Batch:
    """`parents` lists each result's parents by their offsets."""
    whole = joined_results(parts)
    rows = Rows.unpack(whole.rows)
    columns, names = _columns(rows), added_names(rows.layout.specs)
    status = np.where(np.isnan(columns["score",]), "failed", "done")
    columns[names["status"],] = np.where(from_bytes(whole.stands, "bool"), status, "withdrawn").astype(object)
    columns[names["repeats"],] = from_bytes(whole.repeats, "int64").copy()
    columns[names["spread"],] = from_bytes(whole.spreads, "float64").copy()
    gaps: Columns = {(names["spread"],): np.isnan(columns[names["spread"],])}
    for spec in parameter_specs(whole):
        columns[spec.path], gaps[spec.path] = _parameter(columns["action",], spec)
    if parents is not None:
        columns[names["parents"],] = objects([rows.ids[offsets].tolist() for offsets in parents])
    return _batch(rows, columns, gaps)


def added_specs(part: m.Results) -> list[Spec]:
    """The columns that `results` adds to the fields."""
    names = added_names(Rows.unpack(part.rows).layout.specs)
    kinds = {"status": "text", "repeats": "int64", "spread": "float64"}
    return [*(Spec((names[name],), dtype) for name, dtype in kinds.items()), *parameter_specs(part)]


def parameter_specs(part: m.Results) -> Iterator[Spec]:
    """A column for each member of the actions that is a number, a bool or text."""
    group = added_names(Rows.unpack(part.rows).layout.specs)["params"]
    for keys, kind in parameters.leaves(json.loads(part.types)):
        if keys and isinstance(kind, str):
            yield Spec((group, *keys), _DTYPES[kind])


def _parameter(actions: Array, spec: Spec) -> tuple[Array, Array]:
    values: list[Any] = actions.tolist()
    for key in spec.path[1:]:
        values = [value.get(key) if isinstance(value, dict) else None for value in values]
    if spec.dtype == "text":
        gaps = [value is None for value in values]
        texts = ("" if v is None else v if isinstance(v, str) else json.dumps(v, ensure_ascii=False) for v in values)
        return objects(list(texts)), np.array(gaps, bool)
    largest = 2**63 - 1 if spec.dtype == "int64" else 1.79e308
    gaps = [not isinstance(value, int | float) or abs(value) > largest for value in values]
    filled = [0 if gap else value for value, gap in zip(values, gaps, strict=True)]
    return np.array(filled, spec.dtype), np.array(gaps, bool)
