"""Where a call of `Store.import_file` or `Store.export` goes, and the paths that they take."""

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from replaydb._client.collection import Collection
from replaydb._client.params import Params
from replaydb._core import arguments, settings
from replaydb._core.errors import FileMissing, InvalidInput, InvalidType
from replaydb._core.extras import needs_extra
from replaydb._features.searches.handle import Search
from replaydb._features.studies.stored import StoredStudy
from replaydb._files.formats import open_source
from replaydb._files.source import Reading, Source
from replaydb._files.trials.optuna import is_optuna, optuna_state
from replaydb._files.trials.study_files import study_format
from replaydb._kernel import protocol as p
from replaydb._store.transfer import exporting
from replaydb._store.transfer.export_study import export_study
from replaydb._store.transfer.import_episodes import EpisodeImport
from replaydb._store.transfer.import_groups import GroupImport, group_column
from replaydb._store.transfer.import_store import SETTINGS, import_store, names_stores
from replaydb._store.transfer.import_trials import SearchImport, is_exported_search
from replaydb._store.transfer.imported import Imported, Progress
from replaydb._store.transfer.importing import Import, Options, describe
from replaydb._transport.interface import Connection

_TEXTS = ("score", "action", "format", "separator", "encoding", "sheet", "text", "skip")
_CHOICES = {"conflicts": ("keep", "replace"), "ends": ("terminated", "truncated")}


def import_file(
    connection: Connection, path: Any, into: str | None, study: str | None, source: str | None,
    progress: Progress | None, **options: Any,
) -> Imported:  # fmt: skip
    """`options` are the others of `Store.import_file`, which apply only to a table of rows."""
    if options["format"] is None and names_stores(path):
        return import_store(connection, path, into, study if source is None else source, progress, options)
    file = Path(file_path(path))
    if source is not None and not study_format(file):
        raise InvalidInput(f"--source names a collection of another store, and {file.name} is not a store.")
    study = study if source is None else source
    if options["format"] is None and (format := study_format(file)):
        with needs_extra("optuna", "optuna"):
            from replaydb._store.transfer.import_study import import_study
        if given := [name for name, value in options.items() if value is not False and value not in (None, ...)]:
            flag = "--" + given[0].replace("_", "-")
            raise InvalidInput(f"{file.name} is one of Optuna's files, and a study is copied as it is. Omit {flag}.")
        return import_study(connection, file, format, study, into, progress)
    if (study is not None or into is None) and not file.exists():
        raise FileMissing(f"There is no file {file}.")
    if study is not None:
        raise InvalidInput(f"--study is for Optuna's SQLite and journal files, and {file.name} is neither.")
    if into is None:
        raise InvalidInput("Name the collection to fill, with --into.")
    return _import_rows(connection, file_path(path), arguments.label("A collection's name", into), progress, options)


def _import_rows(
    connection: Connection, path: str, name: str, progress: Progress | None, options: dict[str, Any]
) -> Imported:
    changes = settings.checked({setting: options[setting] for setting in SETTINGS})
    for option in _TEXTS:
        if options[option] is not None:
            arguments.text(option, options[option])
    reading = {option.name: options[option.name] for option in dataclasses.fields(Reading)}
    reading["keep_totals"] = arguments.flag("keep_totals", reading["keep_totals"])
    if reading["header_line"] is not None:
        reading["header_line"] = arguments.whole("header_line", reading["header_line"], 1)
    for option, choices in _CHOICES.items():
        if options[option] is not None:
            arguments.one_of(option, options[option], choices)
    shrink, repeats = (arguments.flag(option, options[option]) for option in ("shrink", "repeats"))
    with open_source(path, format=options["format"], **reading) as source:
        importer = _importer_for(connection, source, name, options["episodes"], options["action"])
        meaning = Options(shrink, repeats, options["conflicts"], options["ends"])
        job = importer(connection, source, name, options["score"], options["action"], changes, meaning)
        return job.run(bool(options["again"]), progress)


def _importer_for(
    connection: Connection, source: Source, name: str, episodes: bool | None, action: str | None
) -> type[Import]:
    """Unless the user has said, the collection that exists decides, or else the file's layout."""
    stored = describe(connection, name)
    if episodes is None:
        episodes = stored.kind == "episodes" if stored else source.holds_episodes
    if arguments.flag("episodes", episodes):
        return EpisodeImport
    if source.format == "minari":
        raise InvalidInput(f"A Minari dataset fills only an episode set, and {name!r} would not be one.")
    of_rows = GroupImport if group_column(source, stored) else Import
    if stored:
        return SearchImport if stored.kind == "search" else of_rows
    if action is None and source.origin and source.origin.kind != "search":
        return of_rows
    has_trials = (
        action is not None or is_exported_search(source) or (is_optuna(source.columns) and optuna_state(source))
    )
    return SearchImport if has_trials else of_rows


def export(
    connection: Connection, collection_of: Callable[[str], Collection], name: str, path: str | os.PathLike[str],
    where: str | None, params: Params, format: str | None, progress: Progress | None, history: bool,
) -> int:  # fmt: skip
    format = None if format is None else arguments.text("format", format)
    name = arguments.label("A collection's name", name)
    if arguments.flag("history", history) and connection.call(p.GetStats(name)).kind != "search":
        raise InvalidInput(f"{name!r} is not a search, so it has no history. Export it without that option.")
    if format and format.lower() == "minari":
        from replaydb._store.transfer.export_minari import MinariExport

        return MinariExport(collection_of(name), dataset_name(path)).run(where, params, progress)
    if study := StoredStudy.find(connection, name):
        return export_study(study, file_path(path), where, params, format, progress)
    if isinstance(collection := collection_of(name), Search):
        return exporting.export_results(collection, file_path(path), where, params, format, progress, history)
    return exporting.export(collection, file_path(path), where, params, format, progress)


def file_path(path: str | os.PathLike[str]) -> str:
    if not isinstance(path, str | os.PathLike) or "\0" in os.fsdecode(path):
        raise InvalidType(f"path must be the path of a file, as text or a Path; got {arguments.brief(path)}.")
    return os.path.expanduser(os.fsdecode(path))


def dataset_name(path: str | os.PathLike[str]) -> str:
    """Text may be the id of a Minari dataset, but a Path is always a folder."""
    return file_path(path) if isinstance(path, str) else os.path.abspath(file_path(path))
