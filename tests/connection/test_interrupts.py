"""A signal handler may raise, or use the store, at any point of any call. The handles and the store stay sound."""

import inspect
import itertools
import random
import signal
import sys
import threading

import numpy as np
import pytest

import replaydb
from support import eventually, run_python

TRIES = 8


def interrupted(call, at=None, number=signal.SIGINT, raises=KeyboardInterrupt):
    """Raise a signal at a place where Python looks for signals. Returns how many such places were passed."""
    passed = 0

    def watch(frame, event, function):
        nonlocal passed
        code = frame.f_code  # Python itself drops exceptions in finalizers and in weak references' callbacks
        finalizing = code.co_flags & inspect.CO_GENERATOR or "weakref" in code.co_filename
        # From Python 3.14 a profiler sees a lock's __enter__ return, though no signal may be handled there.
        entering = event == "c_return" and function.__name__ == "__enter__"
        if event in ("call", "c_return") and not (finalizing or entering):
            passed += 1
            if passed == at:
                sys.setprofile(None)
                signal.raise_signal(number)

    try:
        sys.setprofile(watch)
        call()
        sys.setprofile(None)
        assert at is None or passed < at or not raises, "the interrupt was swallowed"
    except raises:
        pass
    finally:
        sys.setprofile(None)
    return passed


def calls_of(db, fresh):
    buffer, search, episodes = db.buffer("b", score="n"), db.search("s"), db.episodes("e")
    writer = episodes.writer("env")

    def play():
        writer.reset(0.0)
        writer.step(0, 1.0, 1.0)
        writer.step(0, 1.0, 2.0, terminated=True)

    def triple():
        return {"n": np.full(3, next(fresh)), "of": np.full(3, 3)}

    return {
        "add": lambda: buffer.add({"n": next(fresh), "of": 1}),
        "extend": lambda: buffer.extend(triple()),
        "flush": lambda: (buffer.extend(triple()), db.flush()),
        "stage": lambda: (buffer.stage(triple()), buffer.refresh()),
        "sample": lambda: (buffer.extend(triple()), buffer.sample(4, prioritized=True), buffer.top_k(2)),
        "filter": lambda: buffer.sample(2, where="n >= 0"),
        "priorities": lambda: buffer.set_priorities(buffer.ids()[:2], 2.0),
        "settings": lambda: db.buffer("b", capacity=10**6 + next(fresh)),
        "record": lambda: search.record(next(fresh), 1.0, state={"k": 1}),
        "evaluate": lambda: search.evaluate(next(fresh), float),
        "queue": lambda: (search.enqueue([next(fresh)]), search.work(float, timeout=20)),
        "episode": play,
        "state": lambda: db.state.update(k=db.state["k"]),
        "sql": lambda: db.sql("FROM b"),
    }


@pytest.fixture
def on_sigterm():
    handler = signal.getsignal(signal.SIGTERM)
    yield lambda action: signal.signal(signal.SIGTERM, lambda *_: action())
    signal.signal(signal.SIGTERM, handler)


@pytest.mark.slow
@pytest.mark.parametrize("in_process", [False, True])
@pytest.mark.parametrize(("number", "raises"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
def test_an_exception_anywhere_leaves_the_handles_usable(path, in_process, number, raises, on_sigterm):
    rng = random.Random(int(number))
    on_sigterm(sys.exit)
    with replaydb.open(path, in_process=in_process) as db:
        for name, call in calls_of(db, itertools.count()).items():
            call()
            places = interrupted(call)
            tries = 5 * TRIES if name in ("add", "evaluate", "queue") else TRIES
            for at in rng.sample(range(1, places + 1), min(places, tries)):
                interrupted(call, at, number, raises)
                assert db["s"].stats().running == 0, f"{name} left a claim behind, interrupted at {at}"
            call()
        other = threading.Thread(target=lambda: (db["b"].add({"n": -1, "of": 1}), db["b"].ids()), daemon=True)
        other.start()  # a lock that was left held would stop only another thread
        eventually(lambda: not other.is_alive())
        assert len(db.sql('SELECT n FROM b GROUP BY n, "of" HAVING count(*) != "of"')) == 0
        assert len(db.sql("SELECT digest FROM meta.attempts WHERE final GROUP BY ALL HAVING count(*) > 1")) == 0
        assert len(db.sql("FROM meta.episodes WHERE status = 'open'")) == 0
        assert db.check() == []


@pytest.mark.parametrize("in_process", [False, True])
def test_an_interrupted_close_can_be_repeated(path, in_process):
    places = None
    for n, share in enumerate([None, 0.02, 0.5, 0.9, 0.99]):
        db = replaydb.open(path, in_process=in_process)
        assert len(db.buffer("b")) == n
        db["b"].add({"n": n})
        passed = interrupted(db.close, share and int(share * places))
        places = places or passed
        db.close()


@pytest.mark.slow
@pytest.mark.parametrize("in_process", [False, True])
def test_a_handler_can_save_and_flush_wherever_the_signal_lands(path, in_process, on_sigterm):
    rng, saves = random.Random(0), []

    def save():
        saves.append(len(saves))
        db["log"].add({"save": saves[-1]})
        db.state["saved"] = saves[-1]
        db.flush()

    on_sigterm(save)
    with replaydb.open(path, in_process=in_process) as db:
        db.buffer("log")
        for name, call in calls_of(db, itertools.count()).items():
            call()
            places = interrupted(call)
            for at in rng.sample(range(1, places + 1), min(places, 100 if name in ("add", "flush") else TRIES)):
                interrupted(call, at, signal.SIGTERM, raises=())
        assert len(saves) > 150
        assert db.state["saved"] == saves[-1]
        assert db.sql("SELECT save FROM log ORDER BY _seq")["save"].to_pylist() == saves
        assert len(db.sql('SELECT n FROM b GROUP BY n, "of" HAVING count(*) != "of"')) == 0
        assert db.check() == []


def test_an_alarms_timeout_error_ends_a_wait(db):
    def ring(*_):
        raise TimeoutError("rung")

    previous = signal.signal(signal.SIGUSR1, ring)
    try:
        threading.Timer(0.4, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR1)).start()
        with pytest.raises(TimeoutError, match="rung"):
            db.sql("SELECT count(*) FROM range(10000000000000)", timeout=30)
    finally:
        signal.signal(signal.SIGUSR1, previous)


def test_a_real_signal_is_not_swallowed_and_leaves_no_lock_held(path):
    """Python 3.14 may handle one between taking a lock and entering its `with` block."""
    code = """
        import os, signal, threading
        db = replaydb.open(sys.argv[1])
        buffer = db.buffer("b", capacity=10)
        buffer.add({"n": 0})
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for n in range(2000):
            try:
                signal.setitimer(signal.ITIMER_REAL, 1e-4)
                while True:
                    buffer.add({"n": n})
            except KeyboardInterrupt:
                pass
        (other := threading.Thread(target=lambda: (buffer.add({"n": -1}), db.flush()))).start()
        other.join(30)
        print(other.is_alive())
        sys.stdout.flush()
        os._exit(0)
    """
    assert run_python(code, path) == "False\n"
