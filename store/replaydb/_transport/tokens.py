"""The secret that lets a client in, kept out of messages, logs and pickles."""

import hashlib
import hmac
import os
import secrets
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from replaydb._core.errors import AccessDenied, InvalidInput, InvalidType

VARIABLE = "REPLAYDB_TOKEN"
READONLY_VARIABLE = "REPLAYDB_READONLY_TOKEN"
VARIABLES = (VARIABLE, READONLY_VARIABLE, f"{VARIABLE}_FILE", f"{READONLY_VARIABLE}_FILE")
SHORTEST, LONGEST = 16, 1024


@dataclass(frozen=True)
class Token:
    """A pickle holds the key sealed, so that only this process's multiprocessing family can use it."""

    key: bytes | None = field(repr=False)  # None after unpickling anywhere else
    file: Path | None = field(default=None, repr=False)

    def usable_key(self) -> bytes:
        if self.key is not None:
            return self.key
        found = find(self.file if self.file and os.path.exists(self.file) else None)
        if found is None:
            raise AccessDenied(f"A pickled handle does not carry its token. Set {VARIABLE}_FILE or {VARIABLE} here.")
        return found.usable_key()

    def __reduce__(self) -> tuple[Any, ...]:
        if self.key is None:
            return Token, (None, self.file)
        tag = _family_mac(b"tag" + self.key)
        return _unsealed, (tag, _masked(self.key, tag), self.file)


def _family_mac(data: bytes) -> bytes:
    import multiprocessing

    return hmac.digest(multiprocessing.current_process().authkey, b"replaydb token " + data, "sha256")


def _masked(key: bytes, tag: bytes) -> bytes:
    return bytes(a ^ b for a, b in zip(key, _family_mac(b"pad" + tag), strict=True))


def _unsealed(tag: bytes, sealed: bytes, file: Path | None) -> Token:
    key = _masked(sealed, tag)
    return Token(key if hmac.compare_digest(tag, _family_mac(b"tag" + key)) else None, file)


def find(given: str | os.PathLike[str] | None, variable: str = VARIABLE) -> Token | None:
    """Text is the token and a Path names its file. With neither, the environment may give one or the other."""
    if given is None:
        file = os.environ.get(f"{variable}_FILE")
        if (given := os.environ.get(variable) or (Path(file) if file else None)) is None:
            return None
    if isinstance(given, str):
        return Token(_key(given.encode(errors="replace"), "The token"))
    if not isinstance(given, os.PathLike):
        raise InvalidType(f"token must be text, or the Path of a file that holds it; got a {type(given).__name__}.")
    path = Path(os.path.abspath(os.path.expanduser(given)))
    try:
        with path.open("rb") as stream:
            return Token(_key(stream.read(2 * LONGEST), f"The token in {path}"), path)
    except OSError as error:  # without the path, which might be a token in the wrong place
        raise AccessDenied(f"The token's file cannot be read: {error.strerror}. Check its path.") from None


def in_environment() -> list[str]:
    """The text of every token that the environment holds or names."""
    found = []
    for variable in (VARIABLE, READONLY_VARIABLE):
        found.append(os.environ.get(variable, ""))
        if os.path.isfile(file := os.path.expanduser(os.environ.get(f"{variable}_FILE", ""))):
            with suppress(OSError), open(file, errors="replace") as stream:
                found.append(stream.read(2 * LONGEST))
    return [token for token in map(str.strip, found) if len(token) >= SHORTEST]


def _key(token: bytes, what: str) -> bytes:
    if not SHORTEST <= len(token := token.strip()) <= LONGEST:
        raise InvalidInput(
            f"{what} must have {SHORTEST} to {LONGEST:,} characters. Make one with `openssl rand -hex 32`. "
            "To name a file in Python, pass a Path."
        )
    return hashlib.sha256(b"replaydb token " + token).digest()


def create_if_missing(path: Path) -> bool:
    """Write a random token that only this user can read. Returns whether it did."""
    if os.path.lexists(path):
        return False
    try:
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as stream:
            stream.write(secrets.token_hex(32) + "\n")
    except OSError as error:
        raise AccessDenied(f"Cannot write a new token to {path}: {error.strerror}. Choose another path.") from None
    return True
