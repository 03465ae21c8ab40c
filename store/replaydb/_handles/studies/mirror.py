"""A client's copy of a study's trials, brought up to date by differences."""

import threading

from optuna.trial import FrozenTrial, TrialState

from replaydb import _protocol as p
from replaydb._connection.interface import Connection
from replaydb._handles.studies.codec import decode_trial


class Mirror:
    """Samplers read every trial for each new one, so only those that changed may travel.

    A trial that it has given out is replaced and never changed. Threads may share it.
    """

    def __init__(self, connection: Connection, study: int) -> None:
        self._connection, self._study = connection, study
        self._lock = threading.Lock()
        self._epoch = self._version = 0
        self._trials: list[FrozenTrial] = []
        self._waiting: dict[int, FrozenTrial] = {}

    def trials(self) -> list[FrozenTrial]:
        with self._lock:
            self._update(if_waiting=False)
            return list(self._trials)

    def waiting(self) -> list[FrozenTrial]:
        """Every `ask` looks for these, so it fetches nothing while there are none."""
        with self._lock:
            if not self._update(if_waiting=True):
                return []
            return [self._waiting[number] for number in sorted(self._waiting)]

    def _update(self, *, if_waiting: bool) -> bool:
        epoch, since, after = self._epoch, self._version, self._version
        changed: dict[int, FrozenTrial] = {}
        while reply := self._connection.call(p.GetTrialChanges(self._study, epoch, since, after, if_waiting)):
            if reply.epoch != epoch:
                epoch, since, changed = reply.epoch, 0, {}
            changed.update((trial.number, decode_trial(self._study, trial)) for trial in reply.trials)
            if not reply.more:
                self._take(changed, epoch, reply.version)
                return True
            after = reply.version
        return False

    def _take(self, changed: dict[int, FrozenTrial], epoch: int, version: int) -> None:
        """The version comes last, so that after Ctrl-C the same changes are fetched again."""
        if epoch != self._epoch:
            self._trials, self._waiting = [], {}
        for number in sorted(changed):
            self._trials[number : number + 1] = [trial := changed[number]]
            if trial.state == TrialState.WAITING:
                self._waiting[number] = trial
            else:
                self._waiting.pop(number, None)
        self._epoch, self._version = epoch, version
