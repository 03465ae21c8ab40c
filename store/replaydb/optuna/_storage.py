"""Storage: Optuna's interface over a store."""

import copy
import os
import sys
import threading
import time
import uuid
from collections import Counter
from collections.abc import Container, Sequence
from types import TracebackType
from typing import Any, Self

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, check_distribution_compatibility
from optuna.exceptions import DuplicatedStudyError, UpdateFinishedTrialError
from optuna.storages import BaseStorage
from optuna.storages._base import DEFAULT_STUDY_NAME_PREFIX
from optuna.study import StudyDirection
from optuna.study._frozen import FrozenStudy
from optuna.trial import FrozenTrial, TrialState

import replaydb
from replaydb._core import arguments
from replaydb._core.errors import InvalidInput, InvalidType, NotFound
from replaydb._features.studies import codec, exact_json
from replaydb._features.studies import messages as m
from replaydb._features.studies.mirror import Mirror
from replaydb._features.studies.trial_references import (
    TRIAL_IDS_PER_STUDY,
    are_foreign,
    generation_of,
    moved_to,
    with_ids,
)
from replaydb.optuna._caller import is_ask_seeking_waiting, is_optimize, is_seeking_unvisited, value_sampled

_logger = optuna.logging.get_logger("optuna.storages.replaydb")

_DEATHS_PER_POINT = 3  # after which it is taken to be what kills the workers
_MOST_REDONE = 100  # generations whose parents a sampler chooses again, which it does by recursion


class _Asking(threading.local):
    """One thread's way through `Study.ask`, which lists the waiting trials, starts a trial and reads it.

    The owner does all three in one step, in which no other worker can take the waiting trial first.
    """

    study: int | None = None  # whose waiting trials were passed over, for the owner to choose from
    started: tuple[int, m.Trial] | None = None  # a trial's id, and the answer to the next read of it


class _RunningTrials:
    """The trials that `optimize` is running here, and the distributions that the owner has accepted.

    A parameter of such a trial from such a distribution needs no answer, since nothing could be wrong with it.
    """

    def __init__(self) -> None:
        self.trials: set[int] = set()
        self._accepted: dict[tuple[int, str], str] = {}

    def accept(self, write: m.SetTrialParam) -> None:
        self._accepted[write.trial // TRIAL_IDS_PER_STUDY, write.key] = write.distribution

    def is_routine(self, write: m.SetTrialParam) -> bool:
        accepted = self._accepted.get((write.trial // TRIAL_IDS_PER_STUDY, write.key))
        return write.trial in self.trials and accepted == write.distribution


class Storage(BaseStorage):
    """Keeps Optuna's studies in a store, which any number of processes and threads may share.

    Each study is a view in SQL by its name. Choices and attributes come back with their types, and one that cannot
    raises InvalidType.

    >>> import optuna
    >>> study = optuna.create_study(storage=replaydb.optuna.Storage(db), study_name="tuning", load_if_exists=True)
    >>> study.optimize(lambda trial: trial.suggest_float("x", -1, 1) ** 2, n_trials=5)
    >>> db.sql("SELECT count(x) AS trials FROM tuning").to_pylist()
    [{'trials': 5}]

    Args:
        store: A path, a replaydb:// address or an open Store.
        retries: A trial that `study.optimize` is running fails if its process dies. Its parameters are then enqueued
            again, up to this many times.
        fail_asked: Whether a trial from `study.ask()` fails with its process too. Otherwise another can tell it.
        options: Those of `replaydb.open`, such as `token` or `readonly`. It raises what that does.
    """

    def __init__(
        self, store: str | os.PathLike[str] | replaydb.Store, *, retries: int = 0, fail_asked: bool = False,
        **options: Any,
    ) -> None:  # fmt: skip
        self._hold = m.Hold(arguments.whole("retries", retries))
        self._fail_asked = arguments.flag("fail_asked", fail_asked)
        self._owns_store = not isinstance(store, replaydb.Store)
        if not isinstance(store, replaydb.Store):
            store = replaydb.open(store, **options)
        elif options:
            raise InvalidInput(f"The store is open already, so {min(options)}= cannot apply. Pass it to replaydb.open.")
        store._connection.call(m.ListStudies())  # a sharded or closed store is refused here, and not at first use
        self._store = store
        exact_json.forget_classes()
        self._connect()

    def _connect(self) -> None:
        self._connection = self._store._connection
        self._asking, self._running = _Asking(), _RunningTrials()
        self._mirrors: dict[tuple[str, int], Mirror] = {}  # by client too, since a forked child cannot use their locks

    @property
    def store(self) -> replaydb.Store:
        """The store that holds the studies, for SQL and for other collections."""
        return self._store

    def close(self) -> None:
        """Close the store, unless it was open when it was given. The end of the process does that too."""
        if self._owns_store:
            self._store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        """A copy carries the store's address, and none of its trials."""
        return {"_store": self._store, "_hold": self._hold, "_fail_asked": self._fail_asked, "_owns_store": False}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._connect()

    def __repr__(self) -> str:
        return f"<Storage {self._connection.address.location}>"

    # Studies

    def create_new_study(self, directions: Sequence[StudyDirection], study_name: str | None = None) -> int:
        name = f"{DEFAULT_STUDY_NAME_PREFIX}{uuid.uuid4()}" if study_name is None else study_name
        if not (goals := list(map(codec.direction_of, directions))):
            raise InvalidInput("A study needs at least one direction.")
        study = self._connection.call(m.CreateStudy(arguments.text("study_name", name), codec.new_token(), goals))
        if study is None:
            raise DuplicatedStudyError(f"{self._connection.address.location} has a study named {name!r} already.")
        _logger.info(f"A new study created in {self._connection.address.location} with name: {name}")
        return study

    def delete_study(self, study_id: int) -> None:
        self._connection.call(m.DeleteStudy(_id(study_id)))
        self._mirrors.pop((self._connection.client, study_id), None)

    def set_study_user_attr(self, study_id: int, key: str, value: Any) -> None:
        self._connection.call(m.SetStudyAttr(_id(study_id), "user", _key(key), *codec.attr_to_json(key, value)))

    def set_study_system_attr(self, study_id: int, key: str, value: Any) -> None:
        self._connection.call(m.SetStudyAttr(_id(study_id), "system", _key(key), *codec.attr_to_json(key, value)))

    def get_study_id_from_name(self, study_name: str) -> int:
        ids = self._connection.call(m.ListStudies()).by_name
        if study_name not in ids:
            names = arguments.first_few(ids)
            raise NotFound(f"The store has no study named {study_name!r}. Its studies are: {names or 'none yet'}.")
        return ids[study_name]

    def _study(self, study_id: int) -> m.Study:
        return self._connection.call(m.GetStudy(_id(study_id)))

    def get_study_name_from_id(self, study_id: int) -> str:
        return self._study(study_id).name

    def get_study_directions(self, study_id: int) -> list[StudyDirection]:
        return [codec.DIRECTIONS[direction] for direction in self._study(study_id).directions]

    def get_study_user_attrs(self, study_id: int) -> dict[str, Any]:
        return codec.decode_study(self._study(study_id))[0]

    def get_study_system_attrs(self, study_id: int) -> dict[str, Any]:
        return self._attrs(self._study(study_id))[1]

    def _attrs(self, study: m.Study) -> tuple[dict[str, Any], dict[str, Any]]:
        """`copy_study` brings parents by another storage's ids. A sampler that is not shown them chooses them again."""
        user, system = codec.decode_study(study)
        system = with_ids(system, moved_to(study.id))
        parents = {found: key for key, value in system.items() if (found := generation_of(key, value))}
        foreign = {found for found, key in parents.items() if are_foreign(system[key])}
        for kind, generation in foreign:
            del system[parents[kind, generation]]
        for kind, latest in dict(sorted(parents)).items():
            if {(kind, start := latest - _MOST_REDONE), (kind, start + 1)} <= foreign:
                earlier = self.get_all_trials(study.id, False, (TrialState.COMPLETE,))
                system[parents[kind, start]] = [t._trial_id for t in earlier if t.system_attrs.get(kind, start) < start]
        return user, system

    def get_all_studies(self) -> list[FrozenStudy]:
        studies = []
        for study_id in self._connection.call(m.ListStudies()).by_name.values():
            try:
                study = self._study(study_id)
            except NotFound:  # deleted meanwhile
                continue
            directions = [codec.DIRECTIONS[direction] for direction in study.directions]
            user_attrs, system_attrs = self._attrs(study)
            studies.append(FrozenStudy(study.name, None, user_attrs, system_attrs, study_id, directions=directions))
        return studies

    # Changing trials

    def create_new_trial(self, study_id: int, template_trial: FrozenTrial | None = None) -> int:
        if template_trial is None:
            return self._start_trial(_id(study_id))
        request = m.CreateTrial(_id(study_id), codec.new_token(), codec.encode_trial(template_trial))
        return request.study * TRIAL_IDS_PER_STUDY + self._connection.call(request)

    def _start_trial(self, study_id: int) -> int:
        asking, optimizing = self._asking, is_optimize()
        in_ask, asking.study = asking.study == study_id, None
        hold = self._hold if optimizing or self._fail_asked else None
        trial = self._connection.call(m.StartTrial(study_id, codec.new_token(), _now(), in_ask, hold))
        trial_id = study_id * TRIAL_IDS_PER_STUDY + trial.number
        if in_ask:
            asking.started = trial_id, trial
        if optimizing:
            self._running.trials.add(trial_id)
        return trial_id

    def set_trial_state_values(self, trial_id: int, state: TrialState, values: Sequence[float] | None = None) -> bool:
        self._running.trials.discard(trial_id)
        hold = self._hold if state == TrialState.RUNNING and (self._fail_asked or is_optimize()) else None
        numbers = None if values is None else list(map(float, values))
        request = m.SetTrialState(_id(trial_id), codec.new_token(), codec.state_of(state), numbers, _now(), hold)
        return _checked(self._connection.call(request), trial_id).outcome == "done"

    def _write(self, write: m.TrialWrite) -> m.Verdict:
        """It waits for the owner but not for the disk."""
        while not isinstance(verdict := self._connection.apply(write), m.Verdict):
            pass  # the owner died between committing it and answering, and a repeat does no harm
        return _checked(verdict, write.trial)

    def set_trial_param(
        self, trial_id: int, param_name: str, param_value_internal: float, distribution: BaseDistribution
    ) -> None:
        described = codec.distribution_to_json(param_name, distribution)
        chosen = distribution.to_external_repr(param_value_internal)
        if '"exact":' in described:
            _check_unchanged(param_name, chosen, value_sampled(sys._getframe(1), param_name, chosen))
        value = codec.to_json("Parameter", param_name, chosen)
        write = m.SetTrialParam("", _id(trial_id), _key(param_name), value, described)
        if self._running.is_routine(write):
            return self._connection.post(write)
        if (verdict := self._write(write)).outcome == "incompatible":
            earlier = codec.distribution_of(verdict.distribution)
            check_distribution_compatibility(earlier, distribution)  # for the error that Optuna's users know
            raise InvalidInput(f"Parameter {param_name!r} is drawn from {earlier}, and cannot be from {distribution}.")
        self._running.accept(write)

    def set_trial_intermediate_value(self, trial_id: int, step: int, intermediate_value: float) -> None:
        self._write(m.ReportStep("", _id(trial_id), codec.step_of(step), float(intermediate_value)))

    def set_trial_user_attr(self, trial_id: int, key: str, value: Any) -> None:
        self._write(m.SetTrialAttr("", _id(trial_id), "user", _key(key), *codec.attr_to_json(key, value)))

    def set_trial_system_attr(self, trial_id: int, key: str, value: Any) -> None:
        self._write(m.SetTrialAttr("", _id(trial_id), "system", _key(key), *codec.attr_to_json(key, value)))

    # Reading trials

    def get_trial(self, trial_id: int) -> FrozenTrial:
        started, self._asking.started = self._asking.started, None
        trial = started[1] if started and started[0] == trial_id else self._connection.call(m.GetTrial(_id(trial_id)))
        return codec.decode_trial(trial_id // TRIAL_IDS_PER_STUDY, trial)

    def get_trial_id_from_study_id_trial_number(self, study_id: int, trial_number: int) -> int:
        if not 0 <= trial_number < self.get_n_trials(study_id):
            raise NotFound(f"The study has no trial with the number {trial_number}.")
        return study_id * TRIAL_IDS_PER_STUDY + trial_number

    def get_n_trials(self, study_id: int, state: tuple[TrialState, ...] | TrialState | None = None) -> int:
        wanted = (state,) if isinstance(state, TrialState) else state
        states = [codec.state_of(each) for each in TrialState if wanted is None or each in wanted]
        return self._connection.call(m.CountTrials(_id(study_id), states))

    def get_best_trial(self, study_id: int) -> FrozenTrial:
        best = self._connection.call(m.GetBestTrial(_id(study_id)))
        if best is None:
            raise ValueError("The study has no complete trial yet.")
        if len(best.values or ()) > 1:
            raise RuntimeError("A study with several objectives has no one best trial. Use study.best_trials.")
        return codec.decode_trial(study_id, best)

    def get_all_trials(
        self, study_id: int, deepcopy: bool = True, states: Container[TrialState] | None = None
    ) -> list[FrozenTrial]:
        if is_ask_seeking_waiting(sys._getframe(1)):
            self._asking.study = study_id
            return []
        if states == (TrialState.WAITING,) and not self._connection.call(m.CountTrials(_id(study_id), ["WAITING"])):
            return []
        key = self._connection.client, _id(study_id)
        mirror = self._mirrors.get(key) or self._mirrors.setdefault(key, Mirror(self._connection, key[1]))
        trials = mirror.trials(states)
        if is_seeking_unvisited(sys._getframe(1)):
            trials = _without_interrupted(trials)
        return copy.deepcopy(trials) if deepcopy else trials


def _check_unchanged(name: str, chosen: Any, sampled: Any) -> None:
    """Earlier trials may have their choices as plain JSON. For a number of numpy's, Python's own does as well."""
    if exact_json.is_plain(chosen, also=(tuple, np.generic)):
        return
    if type(sampled) is not type(chosen) or repr(sampled) != repr(chosen):
        raise InvalidType(
            f"Parameter {name!r} would be {sampled!r}, as this study's earlier trials have it, and not your "
            f"{chosen!r}. Suggest among the values that they have and convert the result, or start a new study."
        )


def _without_interrupted(trials: list[FrozenTrial]) -> list[FrozenTrial]:
    """A dead worker's trial has not tried its point, and may have only the first of its parameters."""

    def point(trial: FrozenTrial, length: int | None = None) -> str:
        return repr(trial.system_attrs.get("grid_id", list(trial.params.items())[:length]))

    dead = {t.number: t for t in trials if t.state == TrialState.FAIL and "fail_reason" in t.system_attrs}
    deadly = {where for where, count in Counter(map(point, dead.values())).items() if count >= _DEATHS_PER_POINT}
    if deadly:
        partial = (point(t, n) for t in trials if "grid_id" not in t.system_attrs for n in range(len(t.params)))
        deadly -= {"[]", *partial}
    return [trial for trial in trials if trial.number not in dead or point(trial) in deadly]


def _now() -> int:
    return time.time_ns() // 1000


def _id(given: int) -> int:
    if not 0 <= given <= 2**62:
        raise NotFound(f"No study or trial has the id {given}.")
    return int(given)


def _key(name: str) -> str:
    return arguments.text("A name", name)


def _checked(verdict: m.Verdict, trial_id: int) -> m.Verdict:
    if verdict.outcome == "missing":
        raise NotFound(f"The store has no trial with the id {trial_id}. Its study may have been deleted.")
    if verdict.outcome == "finished":
        raise UpdateFinishedTrialError(f"Trial {trial_id % TRIAL_IDS_PER_STUDY} has finished, so it cannot change.")
    return verdict
