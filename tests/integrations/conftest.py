"""One store for all these tests, emptied and recounted after each."""

from importlib.util import find_spec

import pytest

import replaydb
from support import check_and_empty

NEEDS = {
    "test_gym_recording.py": "gymnasium",
    "test_sb3_her.py": "stable_baselines3",
    "test_sb3_samples.py": "stable_baselines3",
    "test_sb3_saving.py": "stable_baselines3",
    "test_sb3_surroundings.py": "stable_baselines3",
    "test_sb3_training.py": "stable_baselines3",
    "test_torch_dataset.py": "torch",
    "test_torchrl_buffer.py": "torchrl",
    "test_torchrl_slices.py": "torchrl",
}
collect_ignore = [file for file, extra in NEEDS.items() if not find_spec(extra)]


@pytest.fixture(scope="session")
def store_path(tmp_path_factory):
    return tmp_path_factory.mktemp("integrations") / "run.duckdb"


@pytest.fixture(scope="session")
def shared_store(store_path):
    with replaydb.open(store_path) as store:
        yield store


@pytest.fixture
def db(shared_store):
    yield shared_store
    check_and_empty(shared_store)
