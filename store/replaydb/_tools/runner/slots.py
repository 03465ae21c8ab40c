"""Telling a slot that fails, as on a dead GPU, from a candidate that fails."""

import threading
import time
from dataclasses import dataclass, field

_SUSPECT_AFTER = 3  # unexplained failures in a row
_LONGEST_PAUSE = 30.0


@dataclass
class _Slot:
    present: bool = True
    busy: bool = False
    successes: int = 0
    failures: int = 0
    unexplained: set[bytes] = field(default_factory=set)  # failed here since its last success, and nowhere else
    to_blame: int = 0  # how many of those have succeeded elsewhere
    failed_at: float = 0

    @property
    def doubt(self) -> tuple[bool, int, bool, bool]:
        """Lowest for the slot that is most likely to work. One on its first candidate may be about to prove itself."""
        untested = not (self.successes or self.failures)
        return bool(self.failures and not self.successes), len(self.unexplained), untested, untested and not self.busy


class Vacancies:
    """A candidate that has failed is tried again only by the slots least in doubt, so no one slot uses up its retries.

    Some slot is always least in doubt, so a program that fails everywhere still ends. Any thread may call it.
    """

    def __init__(self, count: int) -> None:
        self._slots = [_Slot() for _ in range(count)]
        self._lock = threading.Lock()

    @property
    def busy(self) -> int:
        return sum(slot.busy for slot in self._slots)

    def set_present(self, number: int, present: bool) -> None:
        self._slots[number].present = present

    def set_busy(self, number: int, busy: bool) -> None:
        self._slots[number].busy = busy

    def succeeded(self, number: int, action: bytes) -> None:
        with self._lock:
            mine = self._slots[number]
            mine.successes, mine.unexplained, mine.to_blame = mine.successes + 1, set(), 0
            for slot in self._slots:
                slot.to_blame += action in slot.unexplained

    def failed(self, number: int, action: bytes) -> None:
        with self._lock:
            mine = self._slots[number]
            mine.failures, mine.failed_at = mine.failures + 1, time.monotonic()
            elsewhere = [slot for slot in self._slots if slot is not mine and action in slot.unexplained]
            for slot in elsewhere:
                slot.unexplained.remove(action)
            if not elsewhere:
                mine.unexplained.add(action)

    def is_unproven(self, number: int) -> bool:
        return len(self._slots) > 1 and not self._slots[number].successes

    def is_in_doubt(self, number: int) -> bool:
        return bool(self._slots[number].unexplained)

    def may_retry(self, number: int) -> bool:
        with self._lock:
            if not any(slot.failures for slot in self._slots):
                return True
            return self._slots[number].doubt <= min(slot.doubt for slot in self._slots if slot.present)

    def is_pausing(self, number: int) -> bool:
        """A suspect waits ever longer between candidates while another slot is not one. It may yet recover."""
        with self._lock:
            mine = self._slots[number]
            if (excess := len(mine.unexplained) - _SUSPECT_AFTER) < 0:
                return False
            if all(len(slot.unexplained) >= _SUSPECT_AFTER for slot in self._slots if slot.present):
                return False
            return time.monotonic() < mine.failed_at + min(2.0 ** min(excess, 16), _LONGEST_PAUSE)

    def failing(self) -> dict[int, int]:
        """The slots that seem broken, each with its failures since its last success."""
        any_success = any(slot.successes for slot in self._slots)
        return {
            number: len(slot.unexplained)
            for number, slot in enumerate(self._slots)
            if slot.to_blame >= 2 or (any_success and not slot.successes and len(slot.unexplained) >= _SUSPECT_AFTER)
        }
