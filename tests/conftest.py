import gc
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

# Before numpy loads. With the cores busy, OpenBLAS's threads spin for one another, and take twenty times as long.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# The tests start hundreds of processes, and each would compile the package again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

import replaydb
from forked_owners import forking_subprocess
from replaydb._transport import process_hooks
from replaydb._transport.local import launch
from support import start_python

TESTS = Path(__file__).parent
# All other tests start processes or load large libraries, and so are slow without being marked.
QUICK = [TESTS / place for place in ("core", "files", "contract", "engine/commit", "frozen/test_frozen.py")]


def is_quick(path):
    return any(path.is_relative_to(place) for place in QUICK)


def pytest_ignore_collect(collection_path, config):
    """Importing PyTorch only to deselect its tests would take a quarter of a quick run."""
    if config.option.markexpr == "not slow" and collection_path.name.startswith("test_"):
        return not is_quick(collection_path) or None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share a server or a cluster run in one worker, so that it is started once."""
    for item in items:
        kind = getattr(getattr(item, "callspec", None), "params", {}).get("kind")
        site = kind if item.path.parent.name == "contract" else None
        item.add_marker(pytest.mark.xdist_group(site or item.path.stem))
        if site not in (None, "in_process", "owner") or not is_quick(item.path):
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    gc.freeze()  # or each full collection would go through all that PyTorch and the rest have imported


@pytest.fixture(scope="session", autouse=True)
def forked_owners():
    with pytest.MonkeyPatch.context() as patch:
        if sys.platform == "linux":
            patch.setattr(launch, "subprocess", forking_subprocess)
        yield


@pytest.fixture
def fresh_owners(monkeypatch):
    """Owners start as they do for users. For tests of the start itself, and of memory limits."""
    monkeypatch.setattr(launch, "subprocess", subprocess)


@pytest.fixture(scope="module", autouse=True)
def no_idle_owners():
    """Unpickled handles would keep their owners running until the last test."""
    yield
    for address, connection in process_hooks._shared.items():
        if isinstance(address, launch.LocalAddress):
            connection.disconnect(revive=False)


@pytest.fixture(autouse=True)
def ctrl_c_raises():
    """A shell starts its background jobs with SIGINT ignored."""
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, handler)


@pytest.fixture(scope="session")
def template(tmp_path_factory):
    """An empty store, since copying one is quicker than making one."""
    path = tmp_path_factory.mktemp("template") / "empty.duckdb"
    replaydb.open(path).close()
    return path


@pytest.fixture
def path(tmp_path, template):
    return shutil.copy(template, tmp_path / "run.duckdb")


@pytest.fixture
def db(path):
    """A store behind an owner, which must be sound when the test ends."""
    with replaydb.open(path) as db:
        yield db
        assert db.check() == []


@pytest.fixture
def spawn():
    """Starts scripts, and ends those that are still running when the test does."""
    started: list[subprocess.Popen] = []

    def start(code, *args):
        started.append(start_python(code, *args))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()
        process.stdin.close()
        process.stdout.close()
