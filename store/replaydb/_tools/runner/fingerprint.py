"""A short name for a command, which changes when its arguments or its code do."""

import hashlib
import json
import os
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

_LARGEST_FILE = 64 * 2**20
_CODE = frozenset(
    ".py .sh .bash .zsh .r .jl .js .mjs .ts .rb .pl .lua .awk .m .jar .php .ps1 .bat .yaml .yml .toml".split()
)


def fingerprint(command: Sequence[str], score_key: str) -> str:
    """It covers the scripts that the command names. Other files are left out, since they may be its own logs.

    Those that are named as `-m module` or `--option=file` make a second part, which results of release 0.2 lack.
    """
    every = [*command, *(word for argument in command for word in argument.split())]  # as in sh -c
    words = list(dict.fromkeys(every))
    named = b"".join(_code(word, is_program=word == command[0] and bool(os.path.dirname(word))) for word in words)
    modules = [after.replace(".", "/") for word, after in pairwise(every) if word == "-m"]
    implied = [f"{module}{end}" for module in modules for end in (".py", "/__main__.py")]
    more = b"".join(map(_code, dict.fromkeys(implied + [word.partition("=")[2] for word in words if "=" in word])))
    return _hash(json.dumps([score_key, *command]).encode() + named) + (_hash(more) if more else "")


def _hash(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=6).hexdigest()


def _code(word: str, is_program: bool = False) -> bytes:
    with suppress(OSError, ValueError):
        if _is_code(Path(word), is_program):
            return Path(word).read_bytes()
    return b""


def _is_code(path: Path, is_program: bool) -> bool:
    if not path.is_file() or path.stat().st_size > _LARGEST_FILE:
        return False
    with path.open("rb") as file:
        return is_program or path.suffix.lower() in _CODE or file.read(2) == b"#!"
