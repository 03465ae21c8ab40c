"""A store of format 0001 as `kill -9` left it, with DuckDB's log and a note of a claim beside it.

`python tests/frozen/killed_0001.py`, under that format's release, wrote killed_0001.tar.xz. It is never written again.
"""

import io
import socket
import sys
import tarfile
import tempfile
from pathlib import Path

import replaydb

ARCHIVE = Path(__file__).with_suffix(".tar.xz")
NAME = "killed.duckdb"


def verify(db):
    assert db["steps"].to_dict()["n"].tolist() == [2, 3, 4]
    assert db["search"].lookup("paid").score == 4 and db.state["generation"] == 1
    assert db.check() == []


def verify_claim_was_lost(db):
    assert db["search"].evaluate("under way", len, timeout=30) == 9
    attempts = db.sql("""SELECT status FROM meta.attempts WHERE action_str = '"under way"' ORDER BY finished""")
    assert attempts["status"].to_pylist() == ["lost", "done"]


def copy_to(folder):
    with tarfile.open(ARCHIVE) as archive:
        for member in archive:
            (folder / member.name).write_bytes(archive.extractfile(member).read())
    return folder / NAME


def archive_files(action):
    files = {file.name: file.read_bytes() for file in Path(scratch).glob(f"{NAME}*")}
    with tarfile.open(ARCHIVE, "x:xz") as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    sys.exit()


if __name__ == "__main__":
    socket.gethostname = lambda: "host"  # the ledger names the worker's machine
    with tempfile.TemporaryDirectory() as scratch, replaydb.open(Path(scratch) / NAME) as store:
        store.buffer("steps", capacity=3).extend({"n": range(5)})
        store.search("search").evaluate("paid", len, state={"generation": 1})
        store["search"].evaluate("under way", archive_files)
