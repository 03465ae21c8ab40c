"""Claims that are granted but not committed, in a small file beside the store.

A holder may be stuck in C code when the owner dies, so the next owner must find its claim without being told.
A commit would double the cost of `evaluate`. A plain write is enough for a local holder: it survives the
owner's death, and whatever stops the machine stops the holder too.
"""

import os
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec

T = TypeVar("T")

_REWRITE_EVERY = 1024


class ClaimNotes:
    """Each line is JSON: `[token, claim]`, or `[token, null]` once a commit has made that note needless."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lines: dict[str, bytes] = {}
        self._expiring: deque[tuple[int, str]] = deque()
        self._appended = 0

    def read(self, kind: type[T]) -> list[T]:
        claims: dict[str, T | None] = {}
        with suppress(OSError):
            for line in self._path.read_bytes().splitlines():
                with suppress(msgspec.DecodeError, UnicodeDecodeError):  # cut short by a power cut or a full disk
                    token, claim = msgspec.json.decode(line, type=tuple[str, kind | None])  # type: ignore[valid-type]
                    claims[token] = claim
        return [claim for claim in claims.values() if claim is not None]

    def add(self, token: str, claim: Any, committed: int) -> bool:
        """Returns whether the claim was written. `committed` is the last commit so far."""
        cancellations = b""
        while self._expiring and self._expiring[0][0] <= committed:
            self._lines.pop(expired := self._expiring.popleft()[1], None)
            cancellations += _line(expired, None)
        self._lines[token] = _line(token, claim)
        self._appended += 1
        try:
            if self._appended < _REWRITE_EVERY + len(self._lines):
                _write(self._path, os.O_APPEND, cancellations + self._lines[token])
            else:
                _write(draft := self._path.with_suffix(".claims-new"), os.O_TRUNC, b"".join(self._lines.values()))
                draft.replace(self._path)
                self._appended = 0
        except OSError:
            return False
        return True

    def expire(self, token: str, generation: int) -> None:
        """That commit will hold the claim, or its end."""
        if token in self._lines:
            self._expiring.append((generation, token))

    def discard(self) -> None:
        """Only when every claim has been committed."""
        self._lines.clear()
        with suppress(OSError):
            self._path.unlink()


def _line(token: str, claim: Any) -> bytes:
    return b"\n" + msgspec.json.encode([token, claim])


def _write(path: Path, mode: int, data: bytes) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | mode, 0o600), "wb") as file:
        file.write(data)
