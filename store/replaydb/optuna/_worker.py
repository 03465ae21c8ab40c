"""What a storage remembers of its own recent calls, to save round trips to the store's owner."""

import threading

from replaydb._features.studies import messages as study_messages
from replaydb._features.studies.trial_references import TRIAL_IDS_PER_STUDY


class Asking(threading.local):
    """One thread's way through `Study.ask`, which lists the waiting trials, starts a trial and reads it.

    The owner does all three in one step, in which no other worker can take the waiting trial first.
    """

    study: int | None = None  # whose waiting trials were passed over, for the owner to choose from
    started: tuple[int, study_messages.Trial] | None = None  # a trial's id, and the answer to the next read of it


class RunningTrial:
    """The trials that `optimize` is running here, and the distributions that the owner has accepted.

    A parameter of such a trial from such a distribution needs no answer, since nothing could be wrong with it.
    """

    def __init__(self) -> None:
        self.trials: set[int] = set()
        self._accepted: dict[tuple[int, str], str] = {}

    def accept(self, write: study_messages.SetTrialParam) -> None:
        self._accepted[write.trial // TRIAL_IDS_PER_STUDY, write.key] = write.distribution

    def is_routine(self, write: study_messages.SetTrialParam) -> bool:
        accepted = self._accepted.get((write.trial // TRIAL_IDS_PER_STUDY, write.key))
        return write.trial in self.trials and accepted == write.distribution
