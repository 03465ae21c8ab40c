"""Recovery from the commit log: cut, zeroed, damaged, stale, and after a power cut at each step."""

import random
import shutil
from contextlib import contextmanager

import duckdb
import pytest

import replaydb
from replaydb._core import platform
from replaydb._kernel.commit import log, pace
from replaydb._kernel.commit.changes import Commit, StateSet
from replaydb._kernel.storage.database import Database
from support import contents

COMMITS = 4
SECTOR = 512


def log_of(path):
    return path.with_name(path.name + ".commits")


def wal_of(path):
    return path.with_name(path.name + ".wal")


@pytest.fixture
def slow_tables(monkeypatch):
    """The tables follow the log only when something reads them."""
    monkeypatch.setattr(pace, "TABLES_DELAY", 3600)


def result(number):
    return {"action": number, "score": float(number), "fields": {"text": f"result {number}"}, "state": {"n": number}}


def results_in(path, **options):
    """How many results the store has. They must be the first ones, each with its row and its state."""
    with replaydb.open(path, in_process=True, **options) as db:
        texts = db.sql("SELECT text FROM s ORDER BY _seq")["text"].to_pylist()
        assert texts == [f"result {number}" for number in range(len(texts))]
        assert db.state["n"] + 1 == db["s"].stats().evaluated == len(texts)
        assert db.check() == []
        return len(texts)


@pytest.fixture
def killed(path, tmp_path, slow_tables):
    """A copy of a store as a kill leaves it, with its first result in the tables and the rest only in the log."""
    (folder := tmp_path / "killed").mkdir()
    with replaydb.open(path, in_process=True) as db:
        db.search("s").record(**result(0))
        db.sql("FROM s")
        for number in range(1, 1 + COMMITS):
            db["s"].record(**result(number))
        for file in (path, wal_of(path), log_of(path)):
            shutil.copy(file, folder)
    return folder / path.name


@pytest.fixture
def written(tmp_path):
    """A log's id and bytes, and where each of its commits ends."""
    (store := tmp_path / "store.duckdb").touch()
    writer, ends = log.Log(store), []
    writer.prepare(0)
    for number in range(1, 1 + COMMITS):
        assert writer.append(Commit(number, [StateSet("key", bytes([number]) * 20)]), number - 1)
        assert writer.sync(number)
        ends.append(log.read(writer.path.read_bytes(), writer.id, 0).kept[-1].end)
    writer.close(remove=False)
    return writer.id, writer.path.read_bytes()[: ends[-1] + 64], ends


@pytest.mark.parametrize("filler", [b"", b"\0", b"\xff"], ids=["cut", "zeroed", "garbage"])
def test_a_log_that_ends_at_any_byte_gives_its_whole_commits(written, filler):
    log_id, data, ends = written
    for size in range(len(data)):
        found = log.read(data[:size] + filler * (len(data) - size), log_id, 0)
        whole = sum(end <= size for end in ends)
        assert [commit.changes for commit in found.commits] == [
            [StateSet("key", bytes([number]) * 20)] for number in range(1, whole + 1)
        ]
        assert not found.damaged


def test_a_flipped_byte_anywhere_in_an_acknowledged_commit_is_damage(written):
    log_id, data, ends = written
    for at in range(data.index(data[:8], 1), ends[-1]):
        found = log.read(data[:at] + bytes([data[at] ^ 0x10]) + data[at + 1 :], log_id, 0)
        assert found.damaged
        assert len(found.commits) == sum(end <= at for end in ends)


def test_the_room_of_commits_that_the_tables_hold_is_used_again(tmp_path, monkeypatch):
    monkeypatch.setattr(log, "LOG_BYTES", 4 * SECTOR)
    monkeypatch.setattr(log, "_MOST_LOG_BYTES", 16 * SECTOR)
    (store := tmp_path / "store.duckdb").touch()
    writer, rng, written, in_tables, refused = log.Log(store), random.Random(0), [], 0, 0
    writer.prepare(0)
    for _ in range(1000):
        commit = Commit(len(written) + 1, [StateSet("key", rng.randbytes(rng.choice([10, 100, 2000])))])
        if writer.append(commit, in_tables) and writer.sync(commit.number):
            written.append(commit)
        else:
            refused += 1
        if rng.random() < 0.2:
            writer.release(in_tables := rng.randint(in_tables, len(written)))
            writer.shrink()
        found = log.read(data := writer.path.read_bytes(), writer.id, in_tables)
        assert (found.commits, found.damaged) == (written[in_tables:], False)
        assert len(data) <= 16 * SECTOR
    assert 0 < refused < 300
    writer.close(remove=True)


def test_a_killed_store_opens_whole_and_read_only_changes_no_byte(killed):
    before = contents(killed.parent)
    assert results_in(killed, readonly=True) == 1 + COMMITS
    assert contents(killed.parent) == before
    assert results_in(killed) == 1 + COMMITS
    assert list(contents(killed.parent)) == [killed.name]


@pytest.mark.parametrize("filler", [b"", b"\0"], ids=["cut", "zeroed"])
def test_a_torn_tail_is_a_crash(killed, filler):
    data = log_of(killed).read_bytes()
    size = data.index(b"result 3")
    log_of(killed).write_bytes(data[:size] + filler * (len(data) - size))
    assert results_in(killed) == 3


def test_damage_before_good_commits_is_refused_until_repaired(killed):
    log_of(killed).write_bytes(log_of(killed).read_bytes().replace(b"result 2", b"result ?"))
    before = contents(killed.parent)
    for readonly in (True, False):
        with pytest.raises(replaydb.BadFile, match="replaydb repair"):
            replaydb.open(killed, readonly, in_process=True)
    assert contents(killed.parent) == before
    repair = replaydb.repair(killed)
    assert contents(repair.copy) == before
    assert repair.dropped_bytes > 0
    assert results_in(killed) == 2


def test_a_stale_log_is_never_replayed_into_a_restored_backup(killed, tmp_path):
    with replaydb.open(other := tmp_path / "other.duckdb", in_process=True) as db:
        db.search("s").record(**result(0))
    wal_of(killed).unlink()
    shutil.copy(other, killed)
    assert results_in(killed) == 1


def test_stock_duckdb_reads_a_killed_store_as_of_its_tables(killed):
    with duckdb.connect(killed, read_only=True) as stock:
        assert stock.sql("SELECT text FROM s").fetchall() == [("result 0",)]


class PowerCuts:
    """Copies of a store as a power cut could leave it: whatever was not synced is dropped, kept or torn."""

    def __init__(self, path, monkeypatch):
        self.images, self.acknowledged = [], 1
        self._path, self._rng = path, random.Random(0)
        self._synced_log = log_of(path).read_bytes()
        sync, transaction, checkpoint = platform.sync_data, Database.transaction, Database.checkpoint

        def watched_sync(descriptor):
            self.take()
            sync(descriptor)
            self._synced_log = log_of(path).read_bytes()

        @contextmanager
        def watched_transaction(database):
            synced = wal_of(path).stat().st_size if wal_of(path).exists() else 0
            with transaction(database) as cursor:
                yield cursor
            self.take(wal_size=self._rng.randint(synced, wal_of(path).stat().st_size - 1))
            self.take()

        def watched_checkpoint(database, **options):
            checkpoint(database, **options)
            self.take()

        monkeypatch.setattr(platform, "sync_data", watched_sync)
        monkeypatch.setattr(Database, "transaction", watched_transaction)
        monkeypatch.setattr(Database, "checkpoint", watched_checkpoint)

    def take(self, wal_size=None):
        (folder := self._path.with_name(f"cut-{len(self.images)}")).mkdir()
        shutil.copy(self._path, image := folder / self._path.name)
        if wal_of(self._path).exists():
            wal_of(image).write_bytes(wal_of(self._path).read_bytes()[:wal_size])
        # Removing the log is not synced either, so it may come back.
        latest = log_of(self._path).read_bytes() if log_of(self._path).exists() else self._synced_log
        share_kept = self._rng.choice([0, 0.5, 1])
        sectors = [
            (latest if self._rng.random() < share_kept else self._synced_log)[start : start + SECTOR]
            for start in range(0, len(latest), SECTOR)
        ]
        log_of(image).write_bytes(b"".join(sectors))
        self.images.append((image, self.acknowledged))


@pytest.mark.slow
def test_a_power_cut_at_any_step_loses_nothing_acknowledged(path, slow_tables, monkeypatch):
    monkeypatch.setattr(log, "LOG_BYTES", 6 * SECTOR)  # so that it fills, and is reused
    with monkeypatch.context() as watching, replaydb.open(path, in_process=True) as db:
        db.search("s").record(**result(0))
        db.sql("FROM s")
        cuts = PowerCuts(path, watching)
        for number in range(1, 13):
            db["s"].record(**result(number))
            cuts.acknowledged += 1
            if number == 3:
                db.sql("FROM s")
    assert len(cuts.images) > 15
    for image, acknowledged in cuts.images:
        assert results_in(image) in (acknowledged, acknowledged + 1), image


def test_a_store_with_a_log_has_a_format_that_the_first_release_refuses(killed):
    with duckdb.connect(killed, read_only=True) as stock:
        assert stock.sql("FROM _replaydb.alembic_version").fetchall() > [("0001",)]
