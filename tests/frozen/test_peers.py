"""Studies and saved TorchRL buffers of release 0.2.0 carry on."""

import pickle

import pytest

pytest.importorskip("optuna")
pytest.importorskip("torchrl")

import replaydb
from frozen import peers_0002
from replaydb.torchrl import ReplayBuffer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:optuna")


@pytest.fixture
def old(tmp_path):
    peers_0002.unpack_to(tmp_path)
    with replaydb.open(tmp_path / peers_0002.STORE) as db:
        yield db


def test_genetic_samplers_have_their_parents_and_a_grid_of_tuples_ends(old):
    storage = replaydb.optuna.Storage(old)
    for name in ("kept", "restored", "imported"):
        study = peers_0002.evolve(storage, name, 3, seed=1)
        for generation in (3, 4):
            assert [trial.number for trial in study.sampler.get_parent_population(study, generation)] == [0, 1]
    trials = peers_0002.grid(storage, 9).trials
    assert [trial.system_attrs.get("grid_id") for trial in trials] == [0, 1, None, 3, 2]
    assert trials[2].params == {"layers": (8, 8), "n": 1}


@pytest.mark.filterwarnings("error::UserWarning")
def test_saves_that_point_to_their_rows_load(old, tmp_path):
    state = pickle.loads((tmp_path / "state.pkl").read_bytes())
    unpickled = pickle.loads((tmp_path / "buffer.pkl").read_bytes())
    with ReplayBuffer(tmp_path / "other.duckdb", slice_len=2) as elsewhere:
        elsewhere.loads(tmp_path / "dumped")
        (beside := ReplayBuffer(old, "beside", slice_len=2)).load_state_dict(state)
        (same := ReplayBuffer(old, slice_len=2)).loads(tmp_path / "dumped")
        for buffer in (elsewhere, beside, same, unpickled, pickle.loads(pickle.dumps(unpickled))):
            assert (buffer["x"].tolist(), buffer.write_count) == ([0, 1, 2, 3, 4, 5], 6)
            assert {tuple(pair) for pair in buffer.sample()["x"].reshape(2, 2).tolist()} <= {
                (0, 1),
                (1, 2),
                (3, 4),
                (4, 5),
            }
    unpickled.store.close()
    old.drop("replay")
    with pytest.raises(replaydb.FileMissing, match="only points to"):
        ReplayBuffer(old, "empty").load_state_dict(state)
