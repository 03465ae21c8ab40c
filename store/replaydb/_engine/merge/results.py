"""Making one history of several, once their attempts have been copied. A source may be a continued copy of another."""

import functools
import json
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import msgspec

from replaydb._core.search import parameters
from replaydb._core.settings import objective_fields
from replaydb._engine.kinds.search.results import ONE_DRAW, draws_with, mean_with
from replaydb._engine.merge.plan import Part
from replaydb._engine.storage import schema
from replaydb._engine.storage.cursor import GIVEN, Cursor, name_of
from replaydb._engine.storage.entry import Entry
from replaydb._engine.storage.views import history

ORIGINS = "temp.main.merged_attempts"  # source, number, id, digest, new_number and new_id of those that gave a result

_ATTEMPTS = name_of(schema.attempts)


class _Attempt(NamedTuple):
    digest: bytes
    number: int
    source: int
    identity: tuple[str, int, int]  # the same in two copies of one attempt
    repeats: int | None  # 1 starts a result, and 0 marks an attempt that an earlier merge left out of one
    is_draw: bool  # and not a correction
    score: float | None
    objectives: str | None


def reconcile(cursor: Cursor, entry: Entry, parts: Sequence[Part]) -> None:
    for part in parts:
        _copy_fields(cursor, entry, part)
    if len(parts) > 1:
        _spread_withdrawals(cursor, entry)
        _pool_draws(cursor, entry)
    stored = [
        cursor.one(f"SELECT types FROM {part.source.table(schema.action_types)} WHERE collection = {part.entry.id}")
        for part in parts
    ]
    types = functools.reduce(parameters.combined, map(msgspec.json.decode, filter(None, stored)), None)
    if types is not None:
        history.save_action_types(cursor, entry.id, types)
        history.create(cursor, entry)


def _copy_fields(cursor: Cursor, entry: Entry, part: Part) -> None:
    theirs = {column.spec.path: column.name for column in history.field_columns(part.entry)}
    if not theirs:
        return
    values = {"collection": str(entry.id), "seq": "o.new_number", "id": "o.new_id"}
    values |= {name: f"h.{name}" for name in ("part", "tick", "time", "priority", "variable_bytes")}
    values |= {c.name: f"h.{theirs[c.spec.path]}" for c in history.field_columns(entry) if c.spec.path in theirs}
    cursor.execute(
        f"""INSERT INTO {history.TABLE} ({", ".join(values)}) SELECT {", ".join(values.values())}
        FROM {part.source.table(history.TABLE)} h
        JOIN {ORIGINS} o ON o.source = {part.source.number} AND o.number = h.seq
        WHERE h.collection = {part.entry.id} ORDER BY o.new_number"""
    )


def _spread_withdrawals(cursor: Cursor, entry: Entry) -> None:
    """An attempt that one copy has withdrawn is withdrawn in all."""
    cursor.execute(
        f"""UPDATE {_ATTEMPTS} a SET status = 'withdrawn', final = false, withdrawal = w.withdrawal
        FROM (SELECT digest, token, max(withdrawal) AS withdrawal FROM {_ATTEMPTS}
            WHERE collection = {entry.id} AND withdrawal IS NOT NULL GROUP BY ALL) w
        WHERE a.collection = {entry.id} AND a.final AND (a.digest, a.token) = (w.digest, w.token)"""
    )


def _pool_draws(cursor: Cursor, entry: Entry) -> None:
    """An action with draws in several stores gets the mean of them all, unless its latest result is a correction."""
    changed: dict[str, list[Any]] = defaultdict(list)
    means: dict[int, dict[str, float]] = {}  # of the objectives, by the number of the result's last attempt
    for attempts in _contested(cursor, entry):
        draws = _standing_draws(attempts)
        if not attempts[-1].is_draw or not draws or draws[-1] is not attempts[-1]:
            continue
        running = {draw.number: summary for draw, summary in zip(draws, _running_means(draws), strict=True)}
        for attempt in attempts:
            values = (attempt.number, *running.get(attempt.number, (0, None, None)))
            for name, value in zip(("key", "new_repeats", "new_mean", "new_spread"), values, strict=True):
                changed[name].append(value)
        if entry.settings.objectives:
            means[draws[-1].number] = _mean_objectives(draws)
    if changed:
        with cursor.given(**changed):
            cursor.execute(
                f"""UPDATE {_ATTEMPTS} SET repeats = new_repeats, mean = new_mean, spread = new_spread,
                status = if(new_repeats > 0 AND new_mean IS NULL, 'failed', status) FROM {GIVEN} WHERE number = key"""
            )
    for name, column in _objective_columns(entry).items() if means else ():
        with cursor.given(key=list(means), value=[mean[name] for mean in means.values()]):
            cursor.execute(f"UPDATE {history.TABLE} SET {column} = value FROM {GIVEN} WHERE seq = key")


def _contested(cursor: Cursor, entry: Entry) -> Iterator[list[_Attempt]]:
    """The attempts, in order, of each action that has results in several stores and repeats in one."""
    rows = cursor.all(
        f"""SELECT a.digest, a.number, o.source,
            (token, finished, row_number() OVER (PARTITION BY a.digest, o.source, token, finished ORDER BY a.number)),
            repeats, repeats IS NOT NULL OR a.source = 'claim', score, objectives
        FROM {_ATTEMPTS} a JOIN {ORIGINS} o ON o.new_number = a.number WHERE a.collection = {entry.id} AND final
        WINDOW same AS (PARTITION BY a.digest)
        QUALIFY min(o.source) OVER same < max(o.source) OVER same AND count(repeats) OVER same > 0
        ORDER BY a.digest, a.number"""
    )
    return (list(attempts) for _, attempts in groupby(map(_Attempt._make, rows), lambda attempt: attempt.digest))


def _standing_draws(attempts: list[_Attempt]) -> list[_Attempt]:
    """Each draw once, of those that are part of a score in one store and have been replaced in none."""
    results: dict[int, list[_Attempt]] = defaultdict(list)
    for attempt in attempts:
        if attempt.repeats in (None, 1):
            results[attempt.source] = []
        if attempt.repeats != 0:
            results[attempt.source].append(attempt)
    standing = {
        (draw.source, draw.identity)
        for draws in results.values()
        if all(draw.score is not None for draw in draws)
        for draw in draws
    }
    replaced = {attempt.identity for attempt in attempts if (attempt.source, attempt.identity) not in standing}
    last_copies = {attempt.identity: attempt for attempt in attempts if attempt.identity not in replaced}
    return sorted(last_copies.values(), key=lambda attempt: attempt.number)


def _running_means(attempts: list[_Attempt]) -> Iterator[tuple[int, float | None, float | None]]:
    mean, *further = (attempt.score or 0.0 for attempt in attempts)
    draws = ONE_DRAW
    yield 1, mean, None
    for score in further:
        mean, draws = mean_with(mean, draws.repeats, score), draws_with(mean, draws, score)
        yield draws.repeats, None if math.isnan(mean) else mean, None if math.isnan(draws.spread) else draws.spread


def _mean_objectives(attempts: list[_Attempt]) -> dict[str, float]:
    means, *further = (json.loads(attempt.objectives or "{}") for attempt in attempts)
    for repeats, values in enumerate(further, 1):
        means = {name: mean_with(mean, repeats, values[name]) for name, mean in means.items()}
    return dict(means)


def _objective_columns(entry: Entry) -> dict[str, str]:
    return {c.spec.name: c.name for c in entry.columns if c.spec in objective_fields(entry.settings)}


def align_objectives(cursor: Cursor, entry: Entry) -> None:
    """A sample may have come from one store and its latest result from another."""
    if columns := _objective_columns(entry).values():
        cursor.execute(
            f"""UPDATE {entry.table_name} p SET {", ".join(f"{name} = h.{name}" for name in columns)}
            FROM {history.TABLE} h SEMI JOIN {history.RESULTS} r ON r.number = h.seq
            WHERE h.collection = {entry.id} AND p.collection = {entry.id} AND p.part IS NULL AND p.id = h.id"""
        )
