"""Telling an action that fails from a time in which everything does, so that only the first uses up its attempts."""

import random
import re
import time
from collections import Counter, defaultdict

from replaydb._features.searches.engine.ledger import Ledger
from replaydb._features.searches.messages import OUTAGE_ACTIONS, Pacing

_FIRST_REST, _LONGEST_REST = 0.75, 12.0  # it doubles, so five attempts at one action span over 11 seconds
_CLOSE_SECONDS = 1.0  # a failure so soon before a success cannot be put down to an outage
_FORGOTTEN_SECONDS = 30.0  # without any attempt, after which nothing is known of an outage
_MOST_ALLOWANCES = 3  # times `max_attempts`, for a bad action whose error is also that of passing faults

Failures = dict[bytes, list[int]]  # the numbers of the attempts that count, by action


class Outages:
    """Follows the workers of one queue. It is kept only in memory, and forgetting it costs a few attempts at most.

    A suspect is an action that has failed while others worked. When several that are no suspects fail with no success
    in between, that is an outage: the failures since the last success are excused, as are all until the next.

    A rate limit may let some calls through all along. It shows when several actions have had the same error and one of
    them then works, and the others' failures with that error are excused too.
    """

    def __init__(self, ledger: Ledger, max_attempts: int) -> None:
        self._ledger, self._most_strikes, self._random = ledger, _MOST_ALLOWANCES * max_attempts, random.Random()
        self.forget()

    def forget(self) -> None:
        self._suspects: set[bytes] = set()
        self._due: dict[bytes, float] = {}  # when each action may be tried again
        self._strikes = Counter[bytes]()  # its failures outside an outage, excused since or not
        self._error_of: dict[bytes, str] = {}
        self._by_error: dict[str, Failures] = defaultdict(dict)
        self._common_errors: set[str] = set()
        self._counted: set[int] = set()
        self._end_streak()

    def _end_streak(self) -> None:
        self.is_on = False
        self._failed_at: dict[bytes, float] = {}  # of the actions that have failed since the last success
        self._streak: Failures = defaultdict(list)
        self._unexplained: set[bytes] = set()  # those of them that were no suspects
        self._began = self._last = 0.0

    def hear(self, pacing: Pacing, *, is_idle: bool) -> None:
        """A worker asks for a job."""
        now = time.monotonic()
        if self._failed_at and pacing.success and now - pacing.success[1] > self._began:
            since = now - pacing.success[0] - _CLOSE_SECONDS
            self._suspects.update(key for key, failed_at in self._failed_at.items() if failed_at > since)
            self._end_streak()
        elif self._failed_at and is_idle and now - self._last > _FORGOTTEN_SECONDS:
            self._end_streak()

    def is_suspect(self, key: bytes) -> bool:
        return key in self._suspects or self._ledger.setbacks[key, "failed"] > len(self._streak.get(key, ()))

    def rest(self, key: bytes) -> float:
        """The seconds until the action may be tried again."""
        if (left := self._due.get(key, 0.0) - time.monotonic()) <= 0 or self.is_on:
            self._due.pop(key, None)
            return 0.0
        return left

    def failing(self, key: bytes, error: str, pacing: Pacing) -> list[bytes]:
        """Before a failure is logged. Returns the actions whose earlier failures it excuses."""
        self._failed_at[key] = self._last = time.monotonic()
        self._began = self._began or self._last
        self._error_of[key] = kind = re.sub(r"\w*\d\w*", "", error.rstrip().rpartition("\n")[2][:200])  # without ids
        self._by_error[kind].setdefault(key, [])
        if len(self._by_error[kind]) >= OUTAGE_ACTIONS:
            self._common_errors.add(kind)
        if not self.is_suspect(key):
            self._unexplained.add(key)
        if self.is_on or (len(self._unexplained) < OUTAGE_ACTIONS and not pacing.in_outage):
            return []
        self.is_on, streak, self._streak = True, self._streak, defaultdict(list)
        return self._excuse(streak)

    def charged(self, key: bytes, number: int) -> None:
        """After a failure that counts has been logged."""
        self._streak[key].append(number)
        self._by_error[self._error_of[key]][key].append(number)
        self._counted.add(number)
        self._strikes[key] = strikes = max(self._strikes[key] + 1, self._ledger.setbacks[key, "failed"])
        rest = min(_FIRST_REST * 2 ** min(strikes - 1, 16), _LONGEST_REST)
        self._due[key] = time.monotonic() + rest * self._random.uniform(1, 1.5)  # so that retries come in no burst

    def worked(self, key: bytes) -> list[bytes]:
        """The action has a result. Returns the actions whose failures that excuses."""
        if (kind := self._error_of.pop(key, None)) is None:
            return []
        alike = self._by_error[kind]
        alike.pop(key, None)
        if kind not in self._common_errors:
            return []
        excused = self._excuse(
            {other: some for other, some in alike.items() if self._strikes[other] < self._most_strikes}
        )
        self._suspects.update(excused)
        return excused

    def _excuse(self, failures: Failures) -> list[bytes]:
        counted = {
            key: some for key, numbers in failures.items() if (some := sorted(self._counted.intersection(numbers)))
        }
        self._counted.difference_update(*counted.values())
        self._ledger.excuse(counted)
        return list(counted)
