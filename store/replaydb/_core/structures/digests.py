"""A compact map from action digests to results."""

import numpy as np

from replaydb._core.arrays import Array

_DIGEST = np.dtype("S16")


class DigestMap:
    """32 bytes an action in sorted arrays, with a dict in front for the latest ones."""

    def __init__(self, digests: bytes, scores: Array, ids: Array) -> None:
        """Of a repeated digest, the first counts."""
        self._latest: dict[bytes, tuple[float, int]] = {}
        self._sort(np.frombuffer(digests, _DIGEST), scores, ids)
        self._count = len(self._scores)

    def __len__(self) -> int:
        return self._count

    @property
    def nbytes(self) -> int:
        return 32 * len(self._scores) + 200 * len(self._latest)

    def get(self, digest: bytes) -> tuple[float, int] | None:
        """The action's score and row id."""
        found = self._latest.get(digest)
        if found is None and len(self._scores):
            at = self._digests.searchsorted(digest)
            if self._digests[at : at + 1].tobytes() == digest:
                return self._scores.item(at), self._ids.item(at)
        return found

    def set(self, digest: bytes, score: float, row_id: int) -> None:
        self._count += self.get(digest) is None
        self._latest[digest] = score, row_id
        if len(self._latest) > max(2**17, len(self._scores) // 16):
            self._fold()

    def _fold(self) -> None:
        digests = np.frombuffer(b"".join(self._latest), _DIGEST)
        scores, ids = zip(*self._latest.values(), strict=True)
        self._sort(
            *(np.concatenate(pair) for pair in ((digests, self._digests), (scores, self._scores), (ids, self._ids)))
        )
        self._latest = {}

    def _sort(self, digests: Array, scores: Array, ids: Array) -> None:
        self._digests, first = np.unique(digests, return_index=True)
        self._scores, self._ids = scores[first], ids[first]
