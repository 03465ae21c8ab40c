"""Files of transitions become episode sets: our own exports, and D4RL's flat arrays."""

import numpy as np
import pytest

import replaydb
from episode_data import assert_same, ends_of, steps_of
from support import peak_memory


@pytest.fixture(params=["whole", "in chunks of 2"])
def chunking(request, monkeypatch):
    if request.param != "whole":
        monkeypatch.setattr("replaydb._files.source.Source._rows_per_chunk", lambda self: 2)


@pytest.fixture
def hdf5(tmp_path):
    h5py = pytest.importorskip("h5py")

    def write(**arrays):
        with h5py.File(path := tmp_path / "data.hdf5", "w") as file:
            for name, values in arrays.items():
                file.create_dataset(name, data=values, compression="gzip" if np.ndim(values) else None)
        return path

    return write


def transitions(db, name):
    query = f"SELECT step, obs, next_obs, terminated, truncated FROM {name} ORDER BY _seq"
    return [tuple(row.values()) for row in db.sql(query).to_pylist()]


def record_interleaved(episodes):
    """Two streams take turns. Their episodes end in every way."""
    writers = [episodes.writer(f"env-{n}") for n in range(2)]
    for end in {"terminated": True}, {"truncated": True}, {}:
        for n, writer in enumerate(writers):
            writer.reset({"x": np.array([n, 0.5]), "say": "go"})
        for step in range(3):
            for n, writer in enumerate(writers):
                obs = {"x": np.array([n, step + 1.5]), "say": f"at {step}"}
                writer.step(step, n + 0.25, obs, fields={"lives": 3} if step else None, **end if step == 2 else {})
    for writer in writers:
        writer.close()


@pytest.mark.parametrize("suffix", ["parquet", "npz", "jsonl", "csv"])
def test_an_exported_set_comes_back_on_request(db, name, tmp_path, suffix, chunking):
    record_interleaved(episodes := db.episodes(name))
    db.export(name, path := tmp_path / f"steps.{suffix}")
    assert db.import_file(path, f"{name}_plain").kind == "buffer"
    done = db.import_file(path, f"{name}_copy", episodes=True)
    assert (done.kind, done.read, done.kept, done.skipped, done.episodes) == ("episodes", 18, 18, 0, 6)
    copy = db[done.name]
    assert_same(steps_of(episodes), steps_of(copy))
    assert ends_of(db, done.name) == ends_of(db, name)
    assert copy.get(copy.ids()).present("lives").sum() == 12
    runs = copy.sequences(20, 3)
    assert (runs["obs"]["x"][:, :, 1] == [0.5, 1.5, 2.5]).all() and (np.ptp(runs["reward"], axis=1) == 0).all()
    assert db.import_file(path, done.name).already
    assert db.import_file(path, done.name, again=True).kept == 18 and len(copy) == 36


@pytest.mark.parametrize("axis", [0, -1])
def test_stacked_frames_are_stored_once_again(db, name, tmp_path, axis, chunking):
    frames = np.random.default_rng(0).integers(256, size=(12, 40, 40), dtype=np.uint8)
    episodes = db.episodes(name, capacity=13, frame_stack=3, stack_axis=axis)
    for _ in range(2):
        episodes.add_episode([np.stack(frames[t : t + 3], axis) for t in range(10)], range(9), np.ones(9, "f4"))
    db.export(name, path := tmp_path / "steps.parquet")
    copy = db[db.import_file(path, f"{name}_copy", episodes=True).name]
    assert_same(steps_of(episodes), steps_of(copy))
    assert steps_of(copy)["step"][0] == 5  # the first episode had worn away
    assert copy.stats().bytes <= episodes.stats().bytes
    assert copy.sequences(1, 13, across=True)["is_first"][0].tolist() == [False] * 4 + [True] + [False] * 8


def test_a_gap_in_an_export_splits_its_episode(db, name, tmp_path):
    db.episodes(name).add_episode(np.zeros(6), range(5), np.ones(5))  # only the steps' numbers show the gap
    db.export(name, path := tmp_path / "steps.npz", where="step != 2")
    done = db.import_file(path, f"{name}_copy", episodes=True)
    assert ends_of(db, done.name) == [(2, "interrupted"), (2, "terminated")] and "in 1 places" in done.notes[0]
    assert db[done.name].sample(50, n_step=5, gamma=1)["reward"].max() == 2


D4RL = {
    "observations": np.arange(8, dtype="f4"),
    "actions": np.zeros((8, 2), "f4"),
    "rewards": np.ones((8, 1), "f4"),
    "terminals": np.array([0, 1, 0, 0, 0, 1, 0, 0], "f4"),
    "timeouts": np.array([0, 0, 0, 0, 1, 1, 0, 0], bool),
}


def test_d4rl_is_split_at_terminals_and_timeouts(cli, db, store, name, hdf5, chunking):
    more = {"infos/qpos": np.arange(16).reshape(8, 2), "metadata/policy/bias": np.ones(8), "metadata/algorithm": "SAC"}
    path = hdf5(**D4RL, next_observations=np.array([1, 20, 3, 4, 50, 60, 7, 80], "f4"), step=np.arange(8), **more)
    ran = cli("import", store, path, "--into", name)
    assert f"into the episode set {name!r}: 8 steps of 4 episodes read, 8 kept" in ran.out
    assert "metadata/policy/bias" in ran.err and "'step' is stored as 'step_2'" in ran.err
    assert transitions(db, name) == [
        *[(0, 0, 1, False, False), (1, 1, 20, True, False)],
        *[(0, 2, 3, False, False), (1, 3, 4, False, False), (2, 4, 50, False, True)],
        (0, 5, 60, True, True),
        *[(0, 6, 7, False, False), (1, 7, 80, False, False)],
    ]
    assert ends_of(db, name) == [(2, "terminated"), (3, "truncated"), (1, "terminated"), (2, "interrupted")]
    assert_same(steps_of(db[name])["infos"], {"qpos": more["infos/qpos"]})
    assert cli("import", store, path, "--into", f"{name}_plain", "--no-episodes", "--json").json()["kind"] == "buffer"
    assert_same(db[f"{name}_plain"].to_dict()["terminals"], D4RL["terminals"])


def test_d4rl_without_next_observations_gives_no_false_transition(db, name, hdf5, chunking):
    done = db.import_file(hdf5(**D4RL), name)
    assert transitions(db, name) == [
        *[(0, 0, 1, False, False), (1, 1, 1, True, False)],
        *[(0, 2, 3, False, False), (1, 3, 4, False, True)],
        (0, 5, 5, True, True),
        (0, 6, 7, False, False),
    ]
    assert (done.read, done.kept, done.skipped) == (8, 6, 2)
    assert "2 terminal steps" in done.notes[0] and "2 steps at a timeout" in done.notes[1]


def test_an_unmarked_reset_is_found_by_the_next_observation(db, name, tmp_path):
    arrays = {"observations": [0, 1, 5], "next_observations": [1, 2.5, 6], "actions": [0] * 3, "rewards": [1] * 3}
    np.savez(path := tmp_path / "flat.npz", terminals=[0] * 3, **arrays)
    db.import_file(path, name, episodes=True)
    assert [row[:3] for row in transitions(db, name)] == [(0, 0, 1), (1, 1, 2.5), (0, 5, 6)]
    assert db[name].sample(1, n_step=2, gamma=0.5, where="obs = 0")["reward"] == 1.5


def test_any_other_hdf5_file_fills_a_buffer(db, name, hdf5):
    done = db.import_file(
        hdf5(**{"x": np.arange(2, dtype=">i2"), "a/text": [b"a", "é".encode()], "odd": [1j, 2]}), name
    )
    assert db.sql(f"SELECT x, a.text FROM {name}").to_pydict() == {"x": [0, 1], "text": ["a", "é"]}
    assert done.notes == ("left out 'odd': no field can hold that type",)


@pytest.mark.parametrize(
    ("changes", "options", "cause"),
    [
        ({"actions": np.zeros(7)}, {}, "lacks 'actions'.*the length is not 8"),
        ({"terminals": np.full(8, 0.5)}, {}, "row 1 has 0.5 for whether it is terminated"),
        ({"rewards": np.ones((8, 2))}, {}, "'rewards' must hold one number"),
        ({"next_observations": np.ones((8, 2))}, {}, r"float32 before a step and float64\[2\] after"),
        ({}, {"score": "rewards"}, "no --score"),
        ({}, {"evict": "lru"}, "only by fifo"),
    ],
)
def test_a_refused_file_leaves_nothing(db, name, hdf5, changes, options, cause):
    with pytest.raises(replaydb.InvalidInput, match=cause):
        db.import_file(hdf5(**D4RL | changes), name, **options)
    assert name not in db


def test_mistakes_are_named(db, name, hdf5, tmp_path):
    (rows := tmp_path / "rows.csv").write_text("obs,next_obs,action,reward,terminated\n1,2,0,1,0\n2,3,0,,1\n")
    with pytest.raises(replaydb.InvalidInput, match="line 3 has no reward"):
        db.import_file(rows, name, episodes=True)
    rows.write_text("obs,next_obs,action,reward,terminated\n1,2,0,1,0\n2,#REF!,0,1,1\n")
    with pytest.raises(replaydb.InvalidInput, match="text after it; line 3 has '#REF!'"):
        db.import_file(rows, name, episodes=True)
    db.buffer(name)
    with pytest.raises(replaydb.InvalidInput, match="is a buffer, not an episode set"):
        db.import_file(path := hdf5(**D4RL), name, episodes=True)
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(replaydb.InvalidInput, match="damaged, cut short"):
        db.import_file(path, f"{name}_cut")


@pytest.mark.slow
def test_memory_does_not_grow_with_one_endless_episode(db, store, name, hdf5):
    def peak(rows):
        flags = np.zeros(rows, bool)
        path = hdf5(observations=np.zeros((rows, 2000), "f4"), actions=flags, rewards=flags, terminals=flags)
        code = "assert replaydb.open(sys.argv[1]).import_file(*sys.argv[2:], capacity=1000).kept == 1000"
        return peak_memory(code, store, path, f"{name}_{rows}")

    assert peak(24_000) - peak(9_000) < 15_000 * 8000 / 3
