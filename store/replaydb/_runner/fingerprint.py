"""A short name for a command, which changes when its arguments or its code do."""

import hashlib
import json
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

_LARGEST_FILE = 64 * 2**20
_CODE = frozenset(
    ".py .sh .bash .zsh .r .jl .js .mjs .ts .rb .pl .lua .awk .m .jar .php .ps1 .bat .yaml .yml .toml".split()
)


def fingerprint(command: Sequence[str], score_key: str) -> str:
    """It covers the scripts that the command names. Other files are left out, since they may be its own logs."""
    hashed = hashlib.blake2b(json.dumps([score_key, *command]).encode(), digest_size=6)
    words = dict.fromkeys([*command, *(word for argument in command for word in argument.split())])  # as in sh -c
    for word in words:
        with suppress(OSError, ValueError):
            if _is_code(Path(word), is_program=word == command[0] and bool(os.path.dirname(word))):
                hashed.update(Path(word).read_bytes())
    return hashed.hexdigest()


def _is_code(path: Path, is_program: bool) -> bool:
    if not path.is_file() or path.stat().st_size > _LARGEST_FILE:
        return False
    with path.open("rb") as file:
        return is_program or path.suffix.lower() in _CODE or file.read(2) == b"#!"
