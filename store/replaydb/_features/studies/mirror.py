"""A client's copy of a study's trials, brought up to date by differences."""

from collections.abc import Container

from optuna.trial import FrozenTrial, TrialState, create_trial

from replaydb._core.locks import ClientLock
from replaydb._features.studies import messages as m
from replaydb._features.studies.codec import decode_trial
from replaydb._transport.interface import Connection

_UNFINISHED = create_trial(state=TrialState.WAITING)  # stands for a trial that has not been fetched


class Mirror:
    """Samplers read every trial for each new one, so only those that changed may travel.

    A trial that it has given out is replaced and never changed. Threads may share it.
    """

    def __init__(self, connection: Connection, study: int) -> None:
        self._connection, self._study = connection, study
        self._lock = ClientLock()
        self._epoch = 0
        self._finished_to = self._all_to = 0  # the versions up to which it has the finished trials, and all
        self._trials: list[FrozenTrial] = []

    def trials(self, states: Container[TrialState] | None = None) -> list[FrozenTrial]:
        """A pruner reads the finished trials at every step, and is spared the growing curves of the others."""
        finished_only = states is not None and TrialState.RUNNING not in states and TrialState.WAITING not in states
        with self._lock:
            self._update(finished_only)
            return list(self._trials) if states is None else [t for t in self._trials if t.state in states]

    def _update(self, finished_only: bool) -> None:
        epoch, after, more = self._epoch, self._finished_to, True
        since = after if finished_only else self._all_to
        changed: dict[int, FrozenTrial] = {}
        while more:
            reply = self._connection.call(m.GetTrialChanges(self._study, epoch, since, after, finished_only))
            if reply.epoch != epoch:
                epoch, since, changed = reply.epoch, 0, {}
            changed.update((trial.number, decode_trial(self._study, trial)) for trial in reply.trials)
            after, more = reply.version, reply.more
        if epoch != self._epoch:
            self._trials, self._epoch, self._finished_to, self._all_to = [], epoch, 0, 0
        self._trials += [_UNFINISHED] * (max(changed, default=-1) + 1 - len(self._trials))
        for number, trial in changed.items():
            self._trials[number] = trial
        # These come last, so that after Ctrl-C the same changes are fetched again.
        self._finished_to, self._all_to = after, self._all_to if finished_only else after
