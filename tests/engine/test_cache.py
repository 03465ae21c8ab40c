"""Data larger than the memory limit: the cache moves to a file, and gives way when the disk is short."""

import shutil
import sys
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

import replaydb
from frequencies import follows
from replaydb._kernel.storage.row_table import RowTable
from support import eventually, owner_pid

LIMIT = "16MiB"  # of which a cache gets 8


@pytest.fixture
def fetches(monkeypatch):
    """Grows by an entry whenever an engine in this process reads rows from the tables."""
    seen, fetch = [], RowTable.fetch
    monkeypatch.setattr(RowTable, "fetch", lambda *given, **named: seen.append(1) or fetch(*given, **named))
    return seen


@pytest.fixture
def disk(monkeypatch):
    """Set `disk.free` to what the engine should find."""
    usage = SimpleNamespace(free=2**40)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    return usage


def cache_files(path, pid="self"):
    """The disk space of the nameless files that a process has open in the store's scratch folder."""
    found = {}
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            if f"{path.name}.scratch" in str(link.readlink()):
                found[link.stat().st_ino] = link.stat().st_blocks * 512
    return sum(size for size in found.values() if size > 2**16)  # a freed file may keep a block or two


def wide(numbers):
    numbers = np.asarray(numbers)
    return {
        "n": numbers,
        "pad": np.repeat(numbers[:, None], 250, axis=1),
        "tag": [str(n) * (n % 50) for n in numbers],
        "tokens": [None if n % 7 == 0 else np.full(n % 90, n) for n in numbers],
    }


FIELDS = {"n": "int64", "pad": ("int64", (250,)), "tag": str, "tokens": ("int64", (None,))}


def is_whole(batch):
    expected = wide(batch["n"])
    tokens, read = ([None if row is None else row.tolist() for row in each["tokens"]] for each in (expected, batch))
    return (
        (batch["pad"] == expected["pad"]).all()
        and batch["tag"].tolist() == expected["tag"]
        and read == tokens
        and (batch.present("tokens") == (batch["n"] % 7 > 0)).all()
    )


def filled(db, **settings):
    buf = db.buffer("b", fields=FIELDS, capacity=8000, **settings)  # 20 MB
    for start in range(0, 8000, 2000):
        buf.extend(wide(range(start, start + 2000)))
    return buf


def until_cached(buf, fetches):
    eventually(lambda: (fetches.clear(), buf.sample(500, rng=np.random.default_rng()), not fetches)[-1])


needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="looks at a process's open files")


@needs_proc
@pytest.mark.slow
def test_samples_beyond_the_memory_limit_need_no_sql_and_the_file_levels_off(path, fetches, disk):
    with replaydb.open(path, in_process=True, memory_limit=LIMIT) as db:
        buf = filled(db)
        assert cache_files(path) == 0  # nobody has sampled yet
        until_cached(buf, fetches)
        for start in range(8000, 24_000, 500):
            buf.extend(wide(range(start, start + 500)))
            for batch in (buf.sample(50), buf.sample(50, rng=start), buf.sample(50, prioritized=True)):
                assert is_whole(batch) and (buf.get(batch.ids)["n"] == batch["n"]).all()
        assert all(is_whole(batch) for batch in buf.batches(4000))
        assert not fetches
        assert buf.stats().bytes < cache_files(path) < 1.4 * buf.stats().bytes
        seeded = buf.sample(100, rng=3)
    assert cache_files(path) == 0
    with replaydb.open(path, in_process=True) as db:
        assert (db["b"].sample(100, rng=3)["n"] == seeded["n"]).all()


@pytest.mark.slow
def test_windows_of_episodes_beyond_the_memory_limit_need_no_sql(path, fetches, disk):
    with replaydb.open(path, in_process=True, memory_limit=LIMIT) as db:
        eps = db.episodes("e")
        for start in range(0, 8000, 100):
            eps.add_episode(wide(range(start, start + 101))["pad"], np.arange(start, start + 100), np.ones(100))
        until_cached(eps, fetches)
        runs, returns = eps.sequences(16, 20), eps.sample(200, n_step=3, gamma=1)
        assert (runs["obs"][..., 7] == runs["action"]).all() and (np.diff(runs["action"]) == 1).all()
        assert (returns["next_obs"][:, -1] == returns["action"] + returns["reward"]).all()
        assert not fetches


@needs_proc
@pytest.mark.slow
def test_the_cache_leaves_a_nearly_full_disk_to_the_writers_and_draws_stay_uniform(path, fetches, disk):
    with replaydb.open(path, in_process=True, memory_limit=LIMIT) as db:
        buf = filled(db, evict="fifo")
        until_cached(buf, fetches)
        seeded = buf.sample(100, rng=3)
        disk.free = 100 * 2**20
        eventually(lambda: cache_files(path) == 0)
        assert (buf.sample(100, rng=3)["n"] == seeded["n"]).all() and fetches
        ages = []
        for newest in range(8040, 9640, 40):
            buf.extend(wide(range(newest - 40, newest)))
            batch = buf.sample(200)
            assert is_whole(batch)
            ages += list(newest - 1 - batch["n"])
        assert follows(np.array(ages) // 200, np.ones(40))
        assert cache_files(path) == 0 and db.check() == []


@needs_proc
@pytest.mark.slow
def test_a_disk_that_fills_under_the_cache_kills_nobody(path):
    with replaydb.open(path, memory_limit=LIMIT) as db:
        buf = filled(db)
        eventually(lambda: all(is_whole(buf.sample(20)) for _ in range(40)) and cache_files(path, owner_pid(path)))
        db.flush()
        owner = psutil.Process(owner_pid(path))
        limits = owner.rlimit(psutil.RLIMIT_FSIZE)
        owner.rlimit(psutil.RLIMIT_FSIZE, (4096, limits[1]))
        buf.extend(wide(range(8000, 8100)))
        assert all(is_whole(buf.sample(20)) for _ in range(5))
        eventually(lambda: cache_files(path, owner.pid) == 0)
        owner.rlimit(psutil.RLIMIT_FSIZE, limits)
        db.flush()
        assert owner_pid(path) == owner.pid and db.check() == []
