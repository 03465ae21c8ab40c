"""What the commands print for an Optuna study."""

import dataclasses
from pathlib import Path

import msgspec

from replaydb._client.params import Params
from replaydb._features.studies.stored import StudyView
from replaydb._kernel.protocol import Stats
from replaydb._store.transfer.imported import Imported
from replaydb._tools.cli.app import counted, say, warn
from replaydb._tools.cli.tables import Format, print_json, print_rows, print_table


def describe(study: StudyView, stats: Stats, json: bool) -> None:
    by_state = study.query(f"SELECT state, count(*) AS trials FROM {study.view} GROUP BY state ORDER BY state")
    states = {row["state"]: row["trials"] for row in by_state.read_all().to_pylist()}
    types = study.column_types()
    parameters = {name: types[name] for name in study.parameter_columns()}
    if json:
        details = {"sql_name": study.sql_name, "directions": study.directions, "states": states}
        return print_json(msgspec.structs.asdict(stats) | details | {"parameters": parameters})
    for names, rows in ((["state", "trials"], states), (["parameter", "type"], parameters)):
        if rows:
            print()
            print_table(names, rows.items())
    print()
    say(_goal_of(study))


def _goal_of(study: StudyView) -> str:
    if len(study.directions) > 1:
        return f"The goals are {', '.join(study.directions)}."
    (goal,) = study.directions
    return f"The goal is {goal}: the {'lowest' if goal == 'min' else 'highest'} value is best."


def print_imported(file: Path, done: Imported, study: StudyView, json: bool) -> None:
    if json:
        goal = study.directions[0] if len(study.directions) == 1 else None
        report = {key: value for key, value in dataclasses.asdict(done).items() if key != "episodes"}
        return print_json(report | {"goal": goal, "directions": study.directions})
    for note in done.notes:
        warn(f"Note: {note}")
    if done.already:
        return say(f"The study {done.name!r} has the trials of {file.name} already, so nothing was changed.")
    say(f"Imported {file.name} into the study {done.name!r}: {counted(done.read, 'trial')}.")
    say(_goal_of(study))


def print_best(study: StudyView, count: int, where: str | None, params: Params, format: Format) -> None:
    best = study.best(count, where, params)
    print_rows(best.column_names, zip(*(column.to_pylist() for column in best.columns), strict=True), format)
