"""Copying a study. Where several stores have it, their trials follow one another and are numbered afresh."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate

from replaydb._features.studies.engine import tables
from replaydb._features.studies.engine.parameters import Distribution, common_type, saved_parameter
from replaydb._features.studies.engine.tables import COPIED, ParameterSaved, StudyAttrSet, StudyCreated
from replaydb._features.studies.engine.trial import TRIALS
from replaydb._features.studies.exact_json import encode
from replaydb._features.studies.messages import EXACT
from replaydb._features.studies.trial_references import TRIAL_IDS_PER_STUDY, generation_of, key_with_id, moved_to
from replaydb._kernel.commit.changes import Change
from replaydb._kernel.commit.tables import write_changes
from replaydb._kernel.copying.copier import Copier
from replaydb._kernel.copying.plan import SourcePart, conflict
from replaydb._kernel.storage.cursor import Cursor, name_of
from replaydb._kernel.storage.entry import Entry


class StudyCopier(Copier):
    @staticmethod
    def overlap(cursor: Cursor, one: SourcePart, other: SourcePart) -> bool:
        mine, theirs = (f"SELECT started, worker, params {part.of(tables.trials)}" for part in (one, other))
        return bool(cursor.all(f"{mine} AND started IS NOT NULL INTERSECT {theirs} LIMIT 1"))

    def copy(self) -> Entry:
        cursor, entry, parts = self.cursor, self.entry, self.parts
        counts = [cursor.one(f"SELECT count(*) {part.of(tables.trials)}") for part in parts]
        shifts = list(accumulate(counts[:-1], initial=0))
        described: list[Change] = [_created(cursor, entry, parts), *_attrs(cursor, entry, parts, shifts)]
        write_changes(cursor, [*described, *_parameters(cursor, entry, parts)])
        versions = 0
        for part, shift in zip(parts, shifts, strict=True):
            _copy_trials(cursor, entry, part, shift, versions)
            _renumber_retries(cursor, entry, shift)
            versions += cursor.one(f"SELECT coalesce(max(version), 0) {part.of(tables.trials)}")
        return entry


def _created(cursor: Cursor, entry: Entry, parts: Sequence[SourcePart]) -> StudyCreated:
    directions = [cursor.one(f"SELECT directions {part.of(tables.studies)}") for part in parts]
    for part, theirs in zip(parts, directions, strict=True):
        if theirs != directions[0]:
            raise conflict("the list of directions", parts[0], repr(directions[0]), part, repr(theirs))
    return StudyCreated(entry.id, directions[0], 0)


def _attrs(cursor: Cursor, entry: Entry, parts: Sequence[SourcePart], shifts: list[int]) -> Iterator[StudyAttrSet]:
    """The first store's value holds, except that a genetic sampler's parents are those of all the stores."""
    values: dict[tuple[str, str], str] = {}
    parents: dict[tuple[str, int], dict[int, list[int]]] = defaultdict(dict)  # of a generation, by the part's place
    for place, (part, shift) in enumerate(zip(parts, shifts, strict=True)):
        new_id, theirs = moved_to(entry.id, shift), {}
        stored = f"SELECT scope, name, value {part.of(tables.study_attrs)} ORDER BY position"
        for scope, name, value in cursor.all(stored):
            if scope == "system" and (generation := generation_of(name, ids := json.loads(value))):
                parents[generation][place] = list(map(new_id, ids))
            elif not (name.startswith(EXACT) and tuple(name.removeprefix(EXACT).split(":", 1)) in values):
                theirs[scope, key_with_id(name, new_id) if scope == "system" else name] = value
        values |= {key: value for key, value in theirs.items() if key not in values}
    for (key, number), known in sorted(parents.items()):
        for place, (part, shift) in enumerate(zip(parts, shifts, strict=True)):
            if place not in known:  # that store did not get so far, so all that it would choose from goes on
                children = _completed(cursor, part, key, number - 1)
                first = entry.id * TRIAL_IDS_PER_STUDY + shift
                known[place] = parents.get((key, number - 1), {}).get(place, []) + [first + n for n in children]
        name = f"{key.removesuffix(':generation')}:parent:{number}"
        values["system", name] = encode([each for place in sorted(known) for each in known[place]])
    for position, ((scope, name), value) in enumerate(values.items()):
        yield StudyAttrSet(f"{entry.id}:{position}", entry.id, position, scope, name, value)


def _completed(cursor: Cursor, part: SourcePart, key: str, generation: int) -> list[int]:
    chosen = f"SELECT number {part.of(tables.trials)} AND state = 'COMPLETE' AND (system_attrs ->> ?) = ?"
    return [number for (number,) in cursor.all(f"{chosen} ORDER BY number", [f"/{key}", str(generation)])]


def _parameters(cursor: Cursor, entry: Entry, parts: Sequence[SourcePart]) -> list[ParameterSaved]:
    types: dict[str, str] = {}
    drawn: dict[str, tuple[SourcePart, str]] = {}
    for part in parts:
        stored = f"SELECT name, sql_type, distribution {part.of(tables.parameters)} ORDER BY position"
        for name, sql_type, text in cursor.all(stored):
            types[name] = common_type(types.get(name, sql_type), sql_type)
            if text is not None:
                first, theirs = drawn.setdefault(name, (part, text))
                if Distribution.of(theirs).family != Distribution.of(text).family:
                    raise conflict(f"parameter {name!r}", first, theirs[:200], part, text[:200])
    return [
        saved_parameter(entry.id, position, name, sql_type, drawn[name][1] if name in drawn else None)
        for position, (name, sql_type) in enumerate(types.items())
    ]


def _copy_trials(cursor: Cursor, entry: Entry, part: SourcePart, numbers: int, versions: int) -> None:
    number = f"(number + {numbers})"
    cursor.execute(
        f"""INSERT INTO {TRIALS} SELECT * REPLACE (
            {entry.id * TRIAL_IDS_PER_STUDY} + {number} AS id, {entry.id} AS collection, {number} AS number,
            version + {versions} AS version, {", ".join(f"{value} AS {name}" for name, value in COPIED.items())}
        ) {part.of(tables.trials)} ORDER BY number"""
    )
    cursor.execute(
        f"""INSERT INTO {name_of(tables.trial_steps)}
        SELECT concat_ws(':', {entry.id}, {number}, step), {entry.id}, {number}, step, value
        {part.of(tables.trial_steps)}"""
    )


def _renumber_retries(cursor: Cursor, entry: Entry, shift: int) -> None:
    """A retry names the trials that failed before it by their numbers."""
    mine = f"collection = {entry.id} AND number >= {shift} AND contains(system_attrs, 'retry_history')"
    for number, text in cursor.all(f"SELECT number, system_attrs FROM {TRIALS} WHERE {mine}") if shift else ():
        match attrs := json.loads(text):
            case {"failed_trial": int(failed), "retry_history": list(history)}:
                attrs |= {"failed_trial": failed + shift, "retry_history": [each + shift for each in history]}
                cursor.all(f"UPDATE {TRIALS} SET system_attrs = ? WHERE {mine} AND number = ?", [encode(attrs), number])
