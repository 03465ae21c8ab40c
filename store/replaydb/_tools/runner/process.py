"""Knowing a command, and running it once: with no shell, a time limit and bounded output, leaving nothing behind."""

import hashlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import IO

from replaydb._core import platform
from replaydb._core.errors import InvalidInput
from replaydb._transport import tokens

_LARGEST_FILE = 64 * 2**20
_CODE = frozenset(
    ".py .sh .bash .zsh .r .jl .js .mjs .ts .rb .pl .lua .awk .m .jar .php .ps1 .bat .yaml .yml .toml".split()
)
STDOUT_BYTES = 2**20  # kept from the end of each stream
STDERR_BYTES = 8 * 2**10
GRACE_SECONDS = 2.0  # between asking a command to end and killing it

# Commands have their own process groups, so they would outlive a runner that is killed. This program hears
# of each group as it starts and ends, and kills those that are left when its input closes.
_GUARD = """
import os, signal, sys
groups = set()
for line in sys.stdin:
    (groups.add if line[0] == "+" else groups.discard)(int(line[1:]))
for group in groups:
    try:
        os.killpg(group, signal.SIGKILL)
    except OSError:
        pass
"""


@dataclass(frozen=True)
class Exit:
    problem: str | None  # why it does not count as having finished
    last_line: str
    stderr: str


def check_command(command: Sequence[str]) -> None:
    if shutil.which(command[0]) is not None:
        return
    if os.path.isfile(command[0]):
        advice = "Make it executable and give its path, such as ./NAME, or put its interpreter first."
        raise InvalidInput(f"The file {command[0]!r} cannot be run. {advice}")
    advice = "Check its name and your PATH."
    if " " in command[0]:
        advice = "No shell is used, so give each word as its own argument, or run sh -c '...'."
    raise InvalidInput(f"There is no program {command[0]!r} to run. {advice}")


class Launcher:
    """Any number of threads may call `run`. Setting `stop` ends the commands that are running.

    A command may run code that nobody has read, so it is given no token of the store's.
    """

    def __init__(self, command: Sequence[str], timeout: float | None, stop: threading.Event) -> None:
        self._command, self._timeout, self._stop = list(command), timeout, stop
        self._secrets = tokens.in_environment()
        self._environment = {
            name: value
            for name, value in os.environ.items()
            if name not in tokens.VARIABLES and not any(secret in value for secret in self._secrets)
        }
        self._guard = None
        if sys.platform != "win32":
            self._guard = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _GUARD], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL, bufsize=0, env=self._environment, **platform.detached(),
            )  # fmt: skip

    def close(self) -> None:
        if self._guard:
            self._guard.communicate(timeout=30)

    def run(self, candidate: bytes, slot: int) -> Exit:
        process = self._start(candidate, slot)
        self._tell_guard(f"+{process.pid}\n")
        try:
            assert process.stdout is not None and process.stderr is not None
            stdout, stderr = _Tail(process.stdout, STDOUT_BYTES), _Tail(process.stderr, STDERR_BYTES)
            problem = self._wait(process)
            for tail in (stdout, stderr):
                tail.join(GRACE_SECONDS / 2)  # a process that it left behind may hold the pipes open
        finally:
            _end_group(process, force=True)
            process.wait()
            self._tell_guard(f"-{process.pid}\n")
        text = self._without_secrets(stdout).rstrip()
        last_line = text[max(text.rfind("\n"), text.rfind("\r")) + 1 :]
        if stdout.cut and len(last_line) == len(text):
            problem = problem or f"the last line of output is longer than {STDOUT_BYTES >> 20} MiB"
        return Exit(problem, _without_colour(last_line).strip(), "[...]" * stderr.cut + self._without_secrets(stderr))

    def _without_secrets(self, output: "_Tail") -> str:
        """A command may come by a token itself, as from its file, and what it prints is stored for all readers."""
        text = output.text()
        for secret in self._secrets:
            text = text.replace(secret, "[token]")
        return text

    def _start(self, candidate: bytes, slot: int) -> "subprocess.Popen[bytes]":
        with tempfile.TemporaryFile() as stdin:  # a pipe would block on a command that does not read
            stdin.write(candidate + b"\n")
            stdin.seek(0)
            try:
                return subprocess.Popen(
                    self._command, stdin=stdin, stdout=subprocess.PIPE, stderr=subprocess.PIPE, bufsize=0,
                    env=self._environment | {"REPLAYDB_SLOT": str(slot)}, **platform.detached(),
                )  # fmt: skip
            except OSError as error:
                raise InvalidInput(
                    f"Could not start {self._command[0]!r}: {error.strerror}. If it is a script, check its #! line. "
                    "The candidates stay queued."
                ) from None

    def _wait(self, process: "subprocess.Popen[bytes]") -> str | None:
        started = time.monotonic()
        while not _has_ended(process, 0.1):
            late = self._timeout is not None and time.monotonic() - started > self._timeout
            if late or self._stop.is_set():
                _end_group(process, force=False)
                _has_ended(process, GRACE_SECONDS)
                _end_group(process, force=True)
                return f"timed out after {self._timeout:g} s" if late else "interrupted"
        code = process.returncode
        return None if not code else f"exit code {code}" if code > 0 else f"killed by signal {-code}"

    def _tell_guard(self, line: str) -> None:
        if self._guard and self._guard.stdin:
            with suppress(OSError, ValueError):
                self._guard.stdin.write(line.encode())


class _Tail(threading.Thread):
    """Drains a pipe, and keeps only its end."""

    def __init__(self, pipe: IO[bytes], limit: int) -> None:
        super().__init__(daemon=True)
        self.cut = False
        self._pipe, self._limit, self._kept = pipe, limit, bytearray()
        self.start()

    def run(self) -> None:
        with self._pipe as pipe:
            while data := pipe.read(2**16):
                self._kept += data
                if len(self._kept) > self._limit:
                    self.cut = True
                    del self._kept[: -self._limit]

    def text(self) -> str:
        return bytes(self._kept).decode("utf-8-sig", "replace")


def _without_colour(line: str) -> str:
    return re.sub("\x1b\\[[0-9;]*[mK]", "", line)


def _has_ended(process: "subprocess.Popen[bytes]", seconds: float) -> bool:
    with suppress(subprocess.TimeoutExpired):
        process.wait(seconds)
    return process.returncode is not None


def _end_group(process: "subprocess.Popen[bytes]", *, force: bool) -> None:
    if sys.platform == "win32":
        import psutil

        with suppress(psutil.Error):
            for child in psutil.Process(process.pid).children(recursive=True) if process.poll() is None else ():
                child.kill()
        process.kill()
    else:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL if force else signal.SIGTERM)


def fingerprint(command: Sequence[str], score_key: str) -> str:
    """A short name for a command, which changes when its arguments or the scripts that it names do.

    Other files are left out, since they may be its own logs. Scripts that are named as `-m module` or `--option=file`
    make a second part, which results of release 0.2 lack.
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
