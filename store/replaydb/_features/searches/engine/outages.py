"""Telling an action that fails from a time in which everything does, so that only the first uses up its attempts."""

import random
import time
from collections import defaultdict

from replaydb._features.searches.engine.ledger import Ledger
from replaydb._features.searches.messages import OUTAGE_ACTIONS, Pacing

_FIRST_REST, _LONGEST_REST = 0.75, 30.0  # it doubles, so five attempts at one action span over 11 seconds
_CLOSE_SECONDS = 1.0  # a failure so soon before a success cannot be put down to an outage
_FORGOTTEN_SECONDS = 30.0  # without any attempt, after which nothing is known of an outage


class Outages:
    """Follows the workers of one queue. It is kept only in memory, and forgetting it costs a few attempts at most.

    A suspect is an action that has failed while others worked. When several that are no suspects fail with no success
    in between, that is an outage: the failures since the last success are excused, as are all until the next.
    """

    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._random = ledger, random.Random()
        self._suspects: set[bytes] = set()
        self._due: dict[bytes, float] = {}  # when each action may be tried again
        self.forget()

    def forget(self) -> None:
        self.is_on = False
        self._failed_at: dict[bytes, float] = {}  # of the actions that have failed since the last success
        self._charged: dict[bytes, list[int]] = defaultdict(list)  # those of their attempts that count
        self._unexplained: set[bytes] = set()  # those of them that were no suspects
        self._began = self._last = 0.0

    def hear(self, pacing: Pacing, *, is_idle: bool) -> None:
        """A worker asks for a job."""
        now = time.monotonic()
        if self._failed_at and pacing.success and now - pacing.success[1] > self._began:
            since = now - pacing.success[0] - _CLOSE_SECONDS
            self._suspects.update(key for key, failed_at in self._failed_at.items() if failed_at > since)
            self.forget()
        elif self._failed_at and is_idle and now - self._last > _FORGOTTEN_SECONDS:
            self.forget()

    def is_suspect(self, key: bytes) -> bool:
        return key in self._suspects or self._ledger.setbacks[key, "failed"] > len(self._charged.get(key, ()))

    def rest(self, key: bytes) -> float:
        """The seconds until the action may be tried again."""
        if (left := self._due.get(key, 0.0) - time.monotonic()) <= 0 or self.is_on:
            self._due.pop(key, None)
            return 0.0
        return left

    def failing(self, key: bytes, pacing: Pacing) -> list[bytes]:
        """Before a failure is logged. Returns the actions whose earlier failures it excuses."""
        self._failed_at[key] = self._last = time.monotonic()
        self._began = self._began or self._last
        if not self.is_suspect(key):
            self._unexplained.add(key)
        if self.is_on or (len(self._unexplained) < OUTAGE_ACTIONS and not pacing.in_outage):
            return []
        self.is_on, charged, self._charged = True, self._charged, defaultdict(list)
        self._ledger.excuse(charged)
        return list(charged)

    def charged(self, key: bytes, number: int) -> None:
        self._charged[key].append(number)
        rest = min(_FIRST_REST * 2 ** min(self._ledger.setbacks[key, "failed"] - 1, 16), _LONGEST_REST)
        self._due[key] = time.monotonic() + rest * self._random.uniform(
            1, 1.5
        )  # so that retries do not come in a burst
