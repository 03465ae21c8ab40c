"""Optuna's own tests of a storage, unchanged."""

import pytest
from optuna.testing.pytest_storages import StorageTestCase

import replaydb
from served import Served


@pytest.fixture(scope="module", params=["local", "tcp"])
def opened(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "local":
        with replaydb.optuna.Storage(folder / "run.duckdb") as storage:
            yield storage
    else:
        with Served(folder, tls=False) as server, replaydb.optuna.Storage(server.url, token=server.token) as storage:
            yield storage


class TestStorage(StorageTestCase):
    @pytest.fixture
    def storage(self, opened):
        yield opened
        for study in opened.get_all_studies():
            opened.delete_study(study._study_id)
