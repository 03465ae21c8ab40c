import os
import shutil
import signal
import subprocess

import pytest

# Before numpy loads. With the cores busy, OpenBLAS's threads spin for one another, and take twenty times as long.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import replaydb
from support import start_python


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share a store or a cluster run in one worker, so that it is started once."""
    for item in items:
        kind = getattr(getattr(item, "callspec", None), "params", {}).get("kind")
        group = kind if item.path.parent.name == "contract" and kind else item.path.stem
        item.add_marker(pytest.mark.xdist_group(group))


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
