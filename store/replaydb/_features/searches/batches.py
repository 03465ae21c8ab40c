"""A search's rows as Batches: samples from its pool, and results from its history."""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace

from replaydb._client.batch import Batch
from replaydb._core.arrays import Array, from_bytes, objects
from replaydb._core.errors import NotFound
from replaydb._core.forms import as_given
from replaydb._core.rows.fields import Path, Spec
from replaydb._core.rows.layout import Layout, Rows
from replaydb._core.settings import FORM, VERSION
from replaydb._features.searches import messages as m
from replaydb._features.searches import parameters, versions
from replaydb._features.searches.columns import added_names
from replaydb._features.searches.shards import joined_results
from replaydb._kernel import protocol as p

Columns = dict[Path, Array]

_NO_VALUES = dict.fromkeys(("stands", "repeats", "spreads", "feasible"), b"")
_DTYPES = {parameters.INTEGER: "int64", parameters.REAL: "float64", parameters.FLAG: "bool", parameters.TEXT: "text"}


def samples(rows: Rows, drawn: p.Drawn | None = None) -> Batch:
    return _batch(rows, _columns(rows), {}, drawn)


def _columns(rows: Rows) -> Columns:
    columns = rows.columns()
    columns["rank",][rows.absent(("rank",))] = np.nan
    columns.pop(VERSION, None)
    if (texts := columns.get(("action_str",))) is None:
        return columns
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
    columns, gaps = _of_results(whole, rows, rows.layout, lambda _: True)
    if parents is not None:
        columns[added_names(rows.layout.specs)["parents"],] = objects([rows.ids[some].tolist() for some in parents])
    return _batch(rows, columns, gaps)


def _of_results(whole: m.Results, rows: Rows, layout: Layout, wants: Callable[[Path], bool]) -> tuple[Columns, Columns]:
    """The columns and their gaps. The rows may have only some of the fields of the search's `layout`."""
    columns, names = _columns(rows), added_names(layout.specs)
    status = np.where(np.isnan(columns["score",]), "failed", "done")
    columns[names["status"],] = np.where(from_bytes(whole.stands, "bool"), status, "withdrawn").astype(object)
    columns[names["repeats"],] = from_bytes(whole.repeats, "int64").copy()
    columns[names["spread"],] = spreads = from_bytes(whole.spreads, "float64").copy()
    columns[names["version"],] = made_by = objects(versions.versions_of(rows))
    columns[names["feasible"],] = from_bytes(whole.feasible, "bool").copy()
    gaps: Columns = {(names["spread"],): np.isnan(spreads), (names["version"],): made_by == ""}
    for spec in parameter_specs(whole, layout):
        if wants(spec.path):
            columns[spec.path], gaps[spec.path] = _parameter(columns["action",], spec)
    return columns, gaps


def _is_under(path: Path, name: str) -> bool:
    return any(".".join(path[:depth]) == name for depth in range(1, len(path) + 1))


def paths_for(names: list[str], layout: Layout) -> list[Path]:
    """The stored fields that these columns of the history are made from."""
    paths = [VERSION, *(path for path in layout.number if any(_is_under(path, name) for name in names))]
    of_attempts = {"action", "action_str", "on_policy", added_names(layout.specs)["params"]}
    if not of_attempts.isdisjoint(name.partition(".")[0] for name in names):
        paths += [("action_str",), ("on_policy",), FORM]
    return paths


def chosen(parts: Sequence[m.Results], names: list[str], layout: Layout) -> Batch:
    """Only these columns of the results, in this order."""
    rows = Rows.unpack((whole := joined_results(parts)).rows)
    columns, gaps = _of_results(whole, rows, layout, lambda path: any(_is_under(path, name) for name in names))
    found: Columns = {}
    for name in names:
        if under := {path: column for path, column in columns.items() if _is_under(path, name)}:
            found |= under
        elif not len(rows):  # it may be a field that is yet to come
            found[name,] = np.zeros(0)
        else:
            every = results([replace(whole, rows=Rows.blank(layout, rows.ids[:0]).pack(), **_NO_VALUES)])
            raise NotFound(f"The history has no column {name!r}. It has {', '.join(map(repr, every.keys()))}.")
    return _batch(rows, found, gaps)


def added_specs(part: m.Results) -> list[Spec]:
    """The columns that `results` adds to the fields."""
    names = added_names((layout := Rows.unpack(part.rows).layout).specs)
    kinds = {"status": "text", "repeats": "int64", "spread": "float64", "version": "text", "feasible": "bool"}
    return [*(Spec((names[name],), dtype) for name, dtype in kinds.items()), *parameter_specs(part, layout)]


def parameter_specs(part: m.Results, layout: Layout) -> Iterator[Spec]:
    """A column for each member of the actions that is a number, a bool or text."""
    group = added_names(layout.specs)["params"]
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
