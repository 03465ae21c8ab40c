"""Copying a study from one of Optuna's own files, whole or not at all."""

from collections.abc import Iterator
from pathlib import Path

from optuna.storages import BaseStorage
from optuna.study._frozen import FrozenStudy
from optuna.trial import FrozenTrial, TrialState

from replaydb._core import arguments
from replaydb._core.errors import InvalidInput
from replaydb._features.studies import codec
from replaydb._features.studies import messages as study_messages
from replaydb._features.studies.mirror import Mirror
from replaydb._files.chunk import listed
from replaydb._files.trials.study_files import StudyFormat, open_studies, reading
from replaydb._store.transfer.imported import Imported, Progress
from replaydb._store.transfer.importing import spooled
from replaydb._transport.interface import Connection

_PART_TRIALS = 500


def import_study(
    connection: Connection, path: Path, format: StudyFormat, wanted: str | None, into: str | None,
    progress: Progress | None,
) -> Imported:  # fmt: skip
    wanted = None if wanted is None else arguments.text("study", wanted)
    into = None if into is None else arguments.label("A study's name", into)
    with open_studies(path, format) as source, reading(path):
        study = _chosen(source, path, wanted, into)
        trials = source.get_all_trials(study._study_id, deepcopy=False)
    name = study.study_name if into is None else into
    goals = list(map(codec.direction_of, study.directions))
    if (existing := connection.call(study_messages.ListStudies()).by_name.get(name)) is not None:
        if connection.call(study_messages.GetStudy(existing)).directions != goals or not _holds(
            connection, existing, trials
        ):
            raise InvalidInput(
                f"The store has a study named {name!r} with other trials. Give another name with --into, or drop it."
            )
        return Imported(name, "study", len(trials), len(trials), already=True)
    attrs = codec.encode_study(study, trials)
    create = study_messages.CreateStudy(name, codec.new_token(), goals, *attrs)
    with spooled(connection, _parts(create, trials, progress)) as spool:
        connection.call(spool)
    failed, running = (sum(t.state == state for t in trials) for state in (TrialState.FAIL, TrialState.RUNNING))
    notes = (f"{running:,} of the trials are RUNNING in the file, and stay so until they are told",) * bool(running)
    return Imported(name, "study", len(trials), len(trials), failed=failed, notes=notes)


def _chosen(source: BaseStorage, path: Path, wanted: str | None, into: str | None) -> FrozenStudy:
    studies = {study.study_name: study for study in source.get_all_studies()}
    if wanted is None and len(studies) == 1:
        return next(iter(studies.values()))
    if (name := into if wanted is None else wanted) in studies:
        return studies[name]
    if not studies:
        raise InvalidInput(f"{path.name} holds no study.")
    problem = "holds several studies" if wanted is None else f"holds no study named {wanted!r}"
    raise InvalidInput(f"{path.name} {problem}. Choose one with --study: {listed(studies)}.")


def _holds(connection: Connection, study: int, trials: list[FrozenTrial]) -> bool:
    """Whether the study begins with these trials. One that was unfinished may have gone on since."""
    stored = Mirror(connection, study).trials()
    return len(stored) >= len(trials) and all(
        repr(codec.encode_trial(theirs)) == repr(codec.encode_trial(ours))  # as text, so that NaN equals NaN
        for theirs, ours in zip(trials, stored, strict=False)
        if theirs.state.is_finished()
    )


def _parts(
    create: study_messages.CreateStudy, trials: list[FrozenTrial], progress: Progress | None
) -> Iterator[study_messages.CreateStudy | study_messages.AddTrials]:
    yield create
    for start in range(0, len(trials), _PART_TRIALS):
        part = trials[start : start + _PART_TRIALS]
        yield study_messages.AddTrials(create.name, list(map(codec.encode_trial, part)))
        if progress:
            progress(start + len(part), len(trials))
