"""A client's copy of a study's trials, brought up to date by differences."""

import threading

from optuna.trial import FrozenTrial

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

    def trials(self) -> list[FrozenTrial]:
        with self._lock:
            self._update()
            return list(self._trials)

    def _update(self) -> None:
        epoch, since, after, more = self._epoch, self._version, self._version, True
        changed: dict[int, FrozenTrial] = {}
        while more:
            reply = self._connection.call(p.GetTrialChanges(self._study, epoch, since, after))
            if reply.epoch != epoch:
                epoch, since, changed = reply.epoch, 0, {}
            changed.update((trial.number, decode_trial(self._study, trial)) for trial in reply.trials)
            after, more = reply.version, reply.more
        if epoch != self._epoch:
            self._trials = []
        for number in sorted(changed):
            self._trials[number : number + 1] = [changed[number]]
        self._epoch, self._version = epoch, after  # last, so that after Ctrl-C the same changes are fetched again
