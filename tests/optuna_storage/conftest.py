import pytest

import replaydb
from support import check_and_empty

optuna = pytest.importorskip("optuna")


@pytest.fixture(scope="module")
def shared_db(tmp_path_factory):
    with replaydb.open(tmp_path_factory.mktemp("studies") / "run.duckdb") as db:
        yield db


@pytest.fixture
def storage(shared_db):
    """Over an empty store, which must be sound when the test ends."""
    yield replaydb.optuna.Storage(shared_db)
    check_and_empty(shared_db)
