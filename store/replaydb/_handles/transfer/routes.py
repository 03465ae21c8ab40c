"""Where a call of `Store.import_file` or `Store.export` goes, and the paths that they take."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from replaydb._connection.interface import Connection
from replaydb._core import arguments, settings
from replaydb._core.extras import needs_extra
from replaydb._errors import FileMissing, InvalidInput, InvalidType
from replaydb._files import open_source
from replaydb._files.trials.study_files import study_format
from replaydb._handles.collection import Collection
from replaydb._handles.imported import Imported, Progress
from replaydb._handles.params import Params
from replaydb._handles.studies.exporting import export_study
from replaydb._handles.studies.stored import StoredStudy
from replaydb._handles.transfer import exporting
from replaydb._handles.transfer.import_episodes import importer_for

_SETTINGS = ("goal", "budget", "capacity", "evict")
_READING = ("format", "separator", "decimal", "encoding", "header_line", "keep_totals")
_TEXTS = ("score", "action", "format", "separator", "encoding")


def import_file(
    connection: Connection, path: str | os.PathLike[str], into: str | None, study: str | None,
    progress: Progress | None, **options: Any,
) -> Imported:  # fmt: skip
    """`options` are the others of `Store.import_file`, which apply only to a table of rows."""
    file = Path(file_path(path))
    if options["format"] is None and (format := study_format(file)):
        with needs_extra("optuna", "optuna"):
            from replaydb._handles.studies.importing import import_study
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
    changes = settings.checked({setting: options[setting] for setting in _SETTINGS})
    for option in _TEXTS:
        if options[option] is not None:
            arguments.text(option, options[option])
    reading = {option: options[option] for option in _READING}
    reading["keep_totals"] = arguments.flag("keep_totals", reading["keep_totals"])
    if reading["header_line"] is not None:
        reading["header_line"] = arguments.whole("header_line", reading["header_line"], 1)
    with open_source(path, **reading) as source:
        importer = importer_for(connection, source, name, options["episodes"])
        job = importer(connection, source, name, options["score"], options["action"], changes)
        return job.run(bool(options["again"]), progress, arguments.flag("repeats", options["repeats"]))


def export(
    connection: Connection, collection_of: Callable[[str], Collection], name: str, path: str | os.PathLike[str],
    where: str | None, params: Params, format: str | None, progress: Progress | None, history: bool,
) -> int:  # fmt: skip
    format = None if format is None else arguments.text("format", format)
    if arguments.flag("history", history):
        return exporting.export_history(collection_of(name), file_path(path), where, params, format, progress)
    if format and format.lower() == "minari":
        from replaydb._handles.transfer.export_minari import MinariExport

        return MinariExport(collection_of(name), dataset_name(path)).run(where, params, progress)
    if study := StoredStudy.find(connection, name):
        return export_study(study, file_path(path), where, params, format, progress)
    return exporting.export(collection_of(name), file_path(path), where, params, format, progress)


def file_path(path: str | os.PathLike[str]) -> str:
    if not isinstance(path, str | os.PathLike) or "\0" in os.fsdecode(path):
        raise InvalidType(f"path must be the path of a file, as text or a Path; got {arguments.brief(path)}.")
    return os.path.expanduser(os.fsdecode(path))


def dataset_name(path: str | os.PathLike[str]) -> str:
    """Text may be the id of a Minari dataset, but a Path is always a folder."""
    return file_path(path) if isinstance(path, str) else os.path.abspath(file_path(path))
