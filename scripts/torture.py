"""Kill, stop and interrupt a store's clients and owners at random, then compare the file with what was acknowledged.

    python scripts/torture.py [--kills 200] [--seed 0] [--tcp]

One store is shared through an owner, or with --tcp through a server on loopback. A second is held with in_process=True
by one worker that plays every role.
The seed fixes the order of victims and the pauses; where each signal lands is up to the scheduler. It needs fork.
"""

import argparse
import importlib
import itertools
import multiprocessing
import os
import pkgutil
import random
import subprocess
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from signal import SIGCONT, SIGINT, SIGKILL, SIGSTOP, SIGTERM, Signals, default_int_handler, signal
from typing import Any

import ordeals
import replaydb
from ordeals.notes import Note, Role, notebook, read_notes
from replaydb._transport.election import Seat

_MODULES = [importlib.import_module(module.name) for module in pkgutil.iter_modules(ordeals.__path__, "ordeals.")]
ORDEALS = [module for module in _MODULES if hasattr(module, "ROLES")]
ROLES: list[Role] = [role for ordeal in ORDEALS for role in ordeal.ROLES]
VICTIMS = {"a client": 5, "the owner": 3, "both": 1, "the in-process holder": 2}  # with their odds
SIGNALS = {SIGKILL: 6, SIGTERM: 2, SIGINT: 2}
STALL_SECONDS = 180.0
LEASE_SECONDS = 5
TOKEN = os.urandom(16).hex()


def every_role(db: replaydb.Store, me: int, note: Note) -> Iterator[None]:
    for _ in zip(*(role(db, me, note) for role in dict.fromkeys(ROLES)), strict=False):
        yield


def connected(address: str) -> replaydb.Store:
    """A first connection does not wait for a server that is being restarted."""
    deadline = time.monotonic() + STALL_SECONDS
    while time.monotonic() < deadline:
        with suppress(replaydb.ConnectionFailed):
            return replaydb.open(address, token=TOKEN)
        time.sleep(0.1)
    return replaydb.open(address, token=TOKEN)


def work(role: Role, path: Path, address: str | None, me: int) -> None:
    note = notebook(path.parent, me)

    def save_and_exit(*_: object) -> None:
        """As a job does when it is pre-empted."""
        db.state[f"saved {me}"] = me
        db.flush()
        note("saved")
        sys.exit()

    try:
        signal(SIGINT, default_int_handler)
        db = connected(address) if address else replaydb.open(path, in_process=role is every_role)
        with db, suppress(KeyboardInterrupt, SystemExit):
            signal(SIGTERM, save_and_exit)
            for _ in role(db, me, note):
                if path.with_name("stop").exists():
                    break
                time.sleep(0.05 if me % 4 else 0.005)  # some hardly rest, so that signals land inside calls
        note("closed")
    except (KeyboardInterrupt, SystemExit):
        pass  # during the open or the close
    except Exception:
        note("problem", traceback.format_exc())


class Server:
    """`replaydb serve` on loopback, started again on the same port as a service manager would."""

    def __init__(self, path: Path) -> None:
        self._path, self.address = path, "127.0.0.1:0"
        self.start()

    def start(self) -> None:
        options = ["--listen", self.address, "--lease", str(LEASE_SECONDS)]
        command = [sys.executable, "-m", "replaydb", "serve", str(self._path), *options]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | {"REPLAYDB_TOKEN": TOKEN})
        with self.process.stdout as said:
            self.address = said.readline().decode().split()[-1]

    def stop(self) -> None:
        self.process.terminate()
        self.process.wait(STALL_SECONDS)


class Torture:
    def __init__(self, shared: Path, alone: Path, server: Server | None, rng: random.Random) -> None:
        self.tally = Counter[str]()
        self._shared, self._alone, self._server, self._rng = shared, alone, server, rng
        self._seat, self._numbers = Seat(shared), itertools.count()
        self._roles = [*(role for role in ROLES if not (server and getattr(role, "is_local", False))), every_role]
        self._workers = [self._start(role) for role in self._roles]

    def _start(self, role: Role) -> multiprocessing.process.BaseProcess:
        place = (self._alone, None) if role is every_role else (self._shared, self._server and self._server.address)
        arguments = role, *place, next(self._numbers)
        worker = multiprocessing.get_context("fork").Process(target=work, args=arguments, daemon=True)
        worker.start()
        return worker

    def strike(self) -> None:
        rng = self._rng
        victim = rng.choices(list(VICTIMS), list(VICTIMS.values()))[0]
        number = rng.choices(list(SIGNALS), list(SIGNALS.values()))[0]
        if rng.random() < 0.8:  # the others strike during a start or a recovery
            self._await_progress(self._alone if victim == "the in-process holder" else self._shared)
        time.sleep(rng.uniform(0, 0.4))
        self.tally.update([victim, number.name])
        if victim in ("the owner", "both"):
            holder = self._await(lambda: self._seat.holder()[0] and self._seat.holder())
            self._end(int(holder[1]), number, lambda: self._seat.holder() != holder)
            if self._server:
                self._server.process.wait(STALL_SECONDS)
                self._server.start()
        if victim != "the owner":
            slot = -1 if victim == "the in-process holder" else rng.randrange(len(self._roles) - 1)
            worker = self._workers[slot]
            self._end(worker.pid, number, lambda: not worker.is_alive())
            self._workers[slot] = self._start(self._roles[slot])

    def _end(self, pid: int, number: Signals, has_ended: Callable[[], bool]) -> None:
        """A third of the victims are first stopped for a while."""
        with suppress(ProcessLookupError):
            if self._rng.random() < 1 / 3:
                self.tally[SIGSTOP.name] += 1
                os.kill(pid, SIGSTOP)
                time.sleep(self._rng.choice([0.05, 0.3, 1.3]))
                if number != SIGKILL or self._rng.random() < 0.5:
                    os.kill(pid, SIGCONT)
                    time.sleep(self._rng.uniform(0, 0.1))
            os.kill(pid, number)
            again = time.monotonic() + 30
            self._await(lambda: has_ended() or time.monotonic() > again)
            if not has_ended():  # Python drops an exception that is raised inside a finalizer
                self.tally["sent twice"] += 1
                os.kill(pid, number)
                self._await(has_ended)

    def _await_progress(self, path: Path) -> None:
        def noted() -> int:
            return sum(file.stat().st_size for file in path.parent.glob("*.notes"))

        self._await(lambda: path == self._alone or self._seat.is_served())
        enough = noted() + 200
        self._await(lambda: noted() > enough)

    def _await(self, condition: Callable[[], Any]) -> Any:
        deadline = time.monotonic() + STALL_SECONDS
        while not (result := condition()):
            if time.monotonic() > deadline:
                problems = [read_notes(path.parent)["problem"] for path in (self._shared, self._alone)]
                raise SystemExit(f"Nothing happened for {STALL_SECONDS:g} s. {problems}")
            time.sleep(0.02)
        return result

    def finish(self) -> None:
        for path in (self._shared, self._alone):
            path.with_name("stop").touch()
        self._await(lambda: not any(worker.is_alive() for worker in self._workers))
        if self._server:
            time.sleep(LEASE_SECONDS + 1)  # what the last victims held is given back


def prepared(folder: Path) -> Path:
    folder.mkdir()
    with replaydb.open(path := folder / "run.duckdb") as db:
        for ordeal in ORDEALS:
            ordeal.prepare(db)
    return path


def problems_of(path: Path) -> list[str]:
    notes = read_notes(path.parent)
    with replaydb.open(path) as db:
        problems = [f"worker {me}: {problem}" for me, problem in notes["problem"]] + db.check()
        problems += [f"worker {me} lost its save" for (me,) in notes["saved"] if db.state.get(f"saved {me}") != me]
        for ordeal in ORDEALS:
            problems += ordeal.problems(db, notes)
        print(f"{path.parent.name}: {', '.join(ordeal.summary(db) for ordeal in ORDEALS)}.")
        print(f"{len(notes['began']) + len(notes['saw']):,} calls on the shared rows and keys were put in order.")
    return problems


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tcp", action="store_true", help="share the store through `replaydb serve`")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        shared, alone = (prepared(Path(folder).resolve() / name) for name in ("Shared", "In process"))
        server = Server(shared) if options.tcp else None
        try:
            torture = Torture(shared, alone, server, random.Random(options.seed))
            for _ in range(options.kills):
                torture.strike()
            torture.finish()
        finally:
            if server:
                server.stop()
        print(
            f"{options.kills} kills: {', '.join(f'{name} {count}' for name, count in sorted(torture.tally.items()))}."
        )
        problems = problems_of(shared) + problems_of(alone)
    print(*problems, f"{len(problems)} problems", sep="\n")
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main())
