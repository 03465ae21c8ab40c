from importlib.util import find_spec

import pytest

import replaydb
from support import check_and_empty

collect_ignore_glob = [] if find_spec("optuna") else ["test_*.py"]


@pytest.fixture(scope="module")
def shared_path(tmp_path_factory):
    return tmp_path_factory.mktemp("studies") / "run.duckdb"


@pytest.fixture(scope="module")
def shared_db(shared_path):
    with replaydb.open(shared_path) as db:
        yield db


@pytest.fixture
def storage(shared_db):
    """Over an empty store, which must be sound when the test ends."""
    yield replaydb.optuna.Storage(shared_db)
    check_and_empty(shared_db)
