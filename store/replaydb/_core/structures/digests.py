"""Compact maps whose keys are action digests."""

from array import array

import numpy as np

from replaydb._core.arrays import Array

_DIGEST = np.dtype("S16")


class DigestNumbers:
    """Numbers digests from 0 as they arrive. 20 bytes each in sorted arrays, with a dict in front for the latest."""

    def __init__(self, digests: bytes = b"") -> None:
        """Of a repeated digest, the first counts, and the others' numbers go unused."""
        self._latest: dict[bytes, int] = {}
        self.end = len(digests) // 16
        self._sort(np.frombuffer(digests, _DIGEST), np.arange(self.end, dtype=np.uint32))

    def __len__(self) -> int:
        return len(self._numbers) + len(self._latest)

    @property
    def nbytes(self) -> int:
        return 20 * len(self._numbers) + 140 * len(self._latest)

    def get(self, digest: bytes) -> int | None:
        found = self._latest.get(digest)
        if found is None and len(self._numbers):
            at = self._digests.searchsorted(digest)
            if self._digests[at : at + 1].tobytes() == digest:
                found = self._numbers.item(at)
        return found

    def get_all(self, digests: list[bytes]) -> list[int | None]:
        found = list(map(self._latest.get, digests))
        if not len(self._numbers) or None not in found:
            return found
        if len(digests) < 4:
            return list(map(self.get, digests))
        wanted = np.frombuffer(b"".join(digests), _DIGEST)
        places = self._digests.searchsorted(wanted).clip(max=len(self._numbers) - 1)
        for at in np.flatnonzero(self._digests[places] == wanted).tolist():
            found[at] = self._numbers.item(places.item(at))
        return found

    def starting_with(self, prefix: bytes) -> list[bytes]:
        """Of those that it was made with. Later ones may be left out."""
        start = self._digests.searchsorted(prefix)
        stop = self._digests.searchsorted(prefix.ljust(16, b"\xff"), "right")
        return [self._digests[at : at + 1].tobytes() for at in range(start, stop)]

    def add(self, digest: bytes) -> int:
        """The digest must be new."""
        self._latest[digest] = self.end
        self.end += 1
        if len(self._latest) > max(2**17, len(self._numbers) // 16):
            digests = np.frombuffer(b"".join(self._latest), _DIGEST)
            numbers = np.fromiter(self._latest.values(), np.uint32)
            self._sort(np.concatenate([digests, self._digests]), np.concatenate([numbers, self._numbers]))
            self._latest = {}
        return self.end - 1

    def _sort(self, digests: Array, numbers: Array) -> None:
        self._digests, first = np.unique(digests, return_index=True)
        self._numbers = numbers[first]


class DigestMap:
    """A float and an integer for each digest."""

    def __init__(self, digests: bytes, scores: Array, ids: Array) -> None:
        """Of a repeated digest, the first counts."""
        self._numbers = DigestNumbers(digests)
        self._scores, self._ids = array("d", scores.tolist()), array("q", ids.tolist())

    def __len__(self) -> int:
        return len(self._numbers)

    def get(self, digest: bytes) -> tuple[float, int] | None:
        number = self._numbers.get(digest)
        return None if number is None else (self._scores[number], self._ids[number])

    def set(self, digest: bytes, score: float, row_id: int) -> None:
        if (number := self._numbers.get(digest)) is None:
            self._numbers.add(digest)
            self._scores.append(score)
            self._ids.append(row_id)
        else:
            self._scores[number], self._ids[number] = score, row_id
