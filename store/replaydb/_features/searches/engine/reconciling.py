"""Making one history of several, once their attempts have been copied. A source may be a continued copy of another."""

import functools
import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import msgspec

from replaydb._core.errors import InvalidInput
from replaydb._core.settings import objective_fields
from replaydb._features.searches import parameters
from replaydb._features.searches.engine import history_view, tables, upgrade
from replaydb._features.searches.engine.results import ONE_DRAW, Draws, draws_with, mean_with
from replaydb._kernel.copying.plan import SourcePart
from replaydb._kernel.storage.cursor import GIVEN, Cursor, name_of
from replaydb._kernel.storage.entry import Entry

ORIGINS = "temp.main.merged_attempts"  # source, number, id, digest, new_number and new_id of those that gave a result
ANNOTATED = "temp.main.merged_annotated"  # source, id, new_id, number, annotated, standing and turn

_ATTEMPTS = name_of(tables.attempts)


class _Attempt(NamedTuple):
    digest: bytes
    number: int
    source: int
    identity: tuple[str, int, int]  # the same in two copies of one attempt
    repeats: int | None  # 1 starts a result, and 0 marks an attempt that an earlier merge left out of one
    is_draw: bool  # and not a correction
    score: float | None
    objectives: str | None
    mean: float | None
    spread: float | None
    feasible: bool
    starts: bool = True  # a result, and does not add to one
    own: Draws = ONE_DRAW  # an import may record the mean of several draws as one attempt


class _Standing(NamedTuple):
    """An action's result in one store."""

    digest: bytes
    source: int
    number: int
    action: str | None
    score: float | None
    objectives: str | None
    feasible: bool
    has_repeats: bool
    is_draw: bool
    is_outdated: bool  # another store has this attempt too, and has since replaced it


def reconcile(cursor: Cursor, entry: Entry, parts: Sequence[SourcePart], conflicts: str | None) -> None:
    for part in parts:
        _copy_fields(cursor, entry, part)
    if len(parts) > 1:
        _spread_withdrawals(cursor, entry)
        _settle_conflicts(cursor, entry, parts, conflicts)
        _list_annotated(cursor, entry)
        _pool_draws(cursor, entry)
    if len(parts) > 1 and any(part.source.stamp for part in parts):
        upgrade.link_parents(cursor, entry.id)
    stored = [
        cursor.one(f"SELECT types FROM {part.source.table(tables.action_types)} WHERE collection = {part.entry.id}")
        for part in parts
    ]
    types = functools.reduce(parameters.combined, map(msgspec.json.decode, filter(None, stored)), None)
    if types is not None:
        history_view.save_action_types(cursor, entry.id, types)
        history_view.create(cursor, entry)


def _copy_fields(cursor: Cursor, entry: Entry, part: SourcePart) -> None:
    theirs = {column.spec.path: column.name for column in history_view.field_columns(part.entry)}
    if not theirs:
        return
    values = {"collection": str(entry.id), "seq": "o.new_number", "id": "o.new_id"}
    values |= {name: f"h.{name}" for name in ("part", "tick", "time", "priority", "variable_bytes")}
    values |= {c.name: f"h.{theirs[c.spec.path]}" for c in history_view.field_columns(entry) if c.spec.path in theirs}
    cursor.execute(
        f"""INSERT INTO {history_view.TABLE} ({", ".join(values)}) SELECT {", ".join(values.values())}
        FROM {part.source.table(history_view.TABLE)} h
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


def _settle_conflicts(cursor: Cursor, entry: Entry, parts: Sequence[SourcePart], conflicts: str | None) -> None:
    """Draws do not conflict, nor does a result with its correction. One that loses stays as a replaced attempt."""
    losers: list[_Standing] = []
    averaged: list[int] = []
    refused: list[list[_Standing]] = []
    for results in _differing(cursor, entry):
        rivals = [result for result in results if not result.is_outdated] or results
        losers += [result for result in results if result.number > rivals[-1].number]
        are_draws = all(r.is_draw and r.score is not None for r in rivals) and any(r.has_repeats for r in rivals)
        if are_draws or len({(result.score, result.objectives, result.feasible) for result in rivals}) == 1:
            continue
        if conflicts == "latest" and not any(result.has_repeats for result in results):
            continue  # it is last already, and there are no draws to keep apart from it
        if conflicts is None:
            refused.append(rivals)
        elif conflicts == "mean":
            losers += [result for result in rivals if result.score is None]
            averaged += [result.number for result in rivals if result.score is not None]
        else:
            winner = rivals[-1] if conflicts == "latest" else min(rivals, key=lambda result: result.source)
            losers += [result for result in results if result is not winner]
    if refused:
        raise _conflict(entry, parts, refused)
    if losers:
        with cursor.given(key=[loser.digest for loser in losers], store=[loser.source for loser in losers]):
            lost = f"SELECT new_number FROM {ORIGINS} JOIN {GIVEN} ON (digest, source) = (key, store)"
            cursor.execute(f"UPDATE {_ATTEMPTS} SET final = false WHERE number IN ({lost})")
    if averaged:
        with cursor.among("number", averaged) as (condition, params):
            cursor.execute(
                f"UPDATE {_ATTEMPTS} SET repeats = 1, mean = score WHERE repeats IS NULL AND {condition}", params
            )


def _differing(cursor: Cursor, entry: Entry) -> Iterator[list[_Standing]]:
    """For each action whose results differ among the stores, those results from the earliest to the latest."""
    rows = cursor.all(
        f"""WITH every AS MATERIALIZED (
            SELECT a.digest, o.source, a.number, left(action, 200) AS action, if(repeats > 1, mean, score) AS score,
                objectives, coalesce(feasible, true) AS feasible, repeats IS NOT NULL AS has_repeats,
                has_repeats OR a.source = 'claim' AS is_draw, token,
                final AND a.number = max(a.number) FILTER (final) OVER (PARTITION BY a.digest, o.source) AS stands
            FROM {_ATTEMPTS} a JOIN {ORIGINS} o ON o.new_number = a.number WHERE a.collection = {entry.id}),
        replaced AS (SELECT digest, token FROM every GROUP BY digest, source, token HAVING NOT bool_or(stands))
        SELECT * EXCLUDE (token, stands), (digest, token) IN (FROM replaced) FROM every WHERE stands
        QUALIFY count(DISTINCT (score, objectives, feasible)) OVER (PARTITION BY digest) > 1
        ORDER BY digest, number"""
    )
    return (list(results) for _, results in groupby(map(_Standing._make, rows), lambda result: result.digest))


def _conflict(entry: Entry, parts: Sequence[SourcePart], refused: list[list[_Standing]]) -> InvalidInput:
    paths = {part.source.number: part.source.path for part in parts}
    scores = " but ".join(
        f"{'failed' if r.score is None else f'has {r.objectives or r.score}'}"
        f"{' (infeasible)' * (not r.feasible)} in {paths[r.source]}"
        for r in refused[0][:3]
    )
    return InvalidInput(
        f"Nothing was merged: the stores disagree about {len(refused):,} of the actions of {entry.name!r}. "
        f"For one, {refused[0][0].action or 'an action'} {scores}. Say which stands with conflicts= (--conflicts): "
        "'latest', 'first' for that of the store listed first, or 'mean' to treat them as draws."
    )


def _list_annotated(cursor: Cursor, entry: Entry) -> None:
    """The stores' copies of each standing result, or results equal to it, where one of them has been annotated."""
    cursor.execute(
        f"""CREATE OR REPLACE TEMP TABLE {ANNOTATED} AS
        SELECT o.source, o.id, o.new_id, w.number, w.annotated, r.number AS standing,
            row_number() OVER (ORDER BY coalesce(w.annotated, 0), w.number) AS turn
        FROM {_ATTEMPTS} w JOIN {history_view.RESULTS} r USING (collection, digest)
        JOIN {ORIGINS} o ON o.new_number = w.number
        WHERE collection = {entry.id} AND (w.token = r.token OR w.repeats IS NULL)
            AND (if(w.repeats > 1, w.mean, w.score), w.objectives, w.feasible, w.repeats)
                IS NOT DISTINCT FROM (r.score, r.objectives, r.feasible, r.repeats)
            AND w.number IN (SELECT max(new_number) FROM {ORIGINS} o JOIN {_ATTEMPTS} a ON a.number = new_number
                WHERE a.final GROUP BY o.digest, o.source)
        WINDOW same AS (PARTITION BY r.number) QUALIFY count(*) OVER same > 1 AND count(w.annotated) OVER same > 0"""
    )


def _pool_draws(cursor: Cursor, entry: Entry) -> None:
    """An action with draws in several stores gets the mean of them all, unless its latest result is a correction."""
    changed: dict[str, list[Any]] = defaultdict(list)
    infeasible: list[int] = []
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
        if not all(draw.feasible for draw in draws):
            infeasible.append(draws[-1].number)
        if entry.settings.objectives:
            means[draws[-1].number] = _mean_objectives(draws)
    if changed:
        with cursor.given(**changed):
            cursor.execute(
                f"""UPDATE {_ATTEMPTS} SET repeats = new_repeats, mean = new_mean, spread = new_spread,
                status = if(new_repeats > 0 AND new_mean IS NULL, 'failed', status) FROM {GIVEN} WHERE number = key"""
            )
    if infeasible:
        with cursor.among("number", infeasible) as (condition, params):
            cursor.execute(f"UPDATE {_ATTEMPTS} SET feasible = false WHERE {condition}", params)
    for name, column in _objective_columns(entry).items() if means else ():
        with cursor.given(key=list(means), value=[mean[name] for mean in means.values()]):
            cursor.execute(f"UPDATE {history_view.TABLE} SET {column} = value FROM {GIVEN} WHERE seq = key")


def _contested(cursor: Cursor, entry: Entry) -> Iterator[list[_Attempt]]:
    """The attempts, in order, of each action that has results in several stores and repeats in one."""
    rows = cursor.all(
        f"""SELECT a.digest, a.number, o.source,
            (token, finished, row_number() OVER (PARTITION BY a.digest, o.source, token, finished ORDER BY a.number)),
            repeats, repeats IS NOT NULL OR a.source = 'claim', score, objectives, mean, spread,
            coalesce(feasible, true)
        FROM {_ATTEMPTS} a JOIN {ORIGINS} o ON o.new_number = a.number WHERE a.collection = {entry.id} AND final
        WINDOW same AS (PARTITION BY a.digest)
        QUALIFY min(o.source) OVER same < max(o.source) OVER same AND count(repeats) OVER same > 0
        ORDER BY a.digest, a.number"""
    )
    return (list(_with_own_draws(some)) for _, some in groupby((_Attempt(*row) for row in rows), lambda a: a.digest))


def _with_own_draws(attempts: Iterable[_Attempt]) -> Iterator[_Attempt]:
    """What an attempt added to its store's result is the difference between its totals and those before it."""
    totals: dict[int, tuple[float, Draws]] = {}
    for attempt in attempts:
        if attempt.repeats == 0:
            yield attempt._replace(starts=False)
            continue
        score = math.nan if attempt.score is None else attempt.score
        total = Draws(attempt.repeats or 1, math.nan if attempt.spread is None else attempt.spread)
        mean, before = totals.get(attempt.source, (math.nan, total))
        totals[attempt.source] = score if attempt.mean is None else attempt.mean, total
        count = total.repeats - before.repeats
        if count < 1 or (count > 1 and attempt.mean == score):
            yield attempt._replace(own=total)
            continue
        squares = total.squares - draws_with(mean, before, score, Draws(count, 0.0)).squares
        yield attempt._replace(starts=False, own=Draws(count, math.sqrt(max(squares, 0) / max(count - 1, 1))))


def _standing_draws(attempts: list[_Attempt]) -> list[_Attempt]:
    """Each draw once, of those that are part of a score in one store and have been replaced in none."""
    results: dict[int, list[_Attempt]] = defaultdict(list)
    for attempt in attempts:
        if attempt.starts:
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
    mean, draws = attempts[0].score or 0.0, attempts[0].own
    for attempt in attempts:
        if attempt is not attempts[0]:
            score, own = attempt.score or 0.0, attempt.own
            mean, draws = mean_with(mean, draws.repeats, score, own.repeats), draws_with(mean, draws, score, own)
        has_spread = draws.repeats > 1 and not math.isnan(draws.spread)
        yield draws.repeats, None if math.isnan(mean) else mean, draws.spread if has_spread else None


def _mean_objectives(attempts: list[_Attempt]) -> dict[str, float]:
    means, *further = (json.loads(attempt.objectives or "{}") for attempt in attempts)
    repeats = attempts[0].own.repeats
    for attempt, values in zip(attempts[1:], further, strict=True):
        means = {name: mean_with(mean, repeats, values[name], attempt.own.repeats) for name, mean in means.items()}
        repeats += attempt.own.repeats
    return dict(means)


def _objective_columns(entry: Entry) -> dict[str, str]:
    return {c.spec.name: c.name for c in entry.columns if c.spec in objective_fields(entry.settings)}


def align_objectives(cursor: Cursor, entry: Entry) -> None:
    """A sample may have come from one store and its latest result from another."""
    if columns := _objective_columns(entry).values():
        cursor.execute(
            f"""UPDATE {entry.table_name} p SET {", ".join(f"{name} = h.{name}" for name in columns)}
            FROM {history_view.TABLE} h SEMI JOIN {history_view.RESULTS} r ON r.number = h.seq
            WHERE h.collection = {entry.id} AND p.collection = {entry.id} AND p.part IS NULL AND p.id = h.id"""
        )
