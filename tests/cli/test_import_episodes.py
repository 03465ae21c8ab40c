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
    assert_same(steps_of(episodes, ["lives"]), steps_of(copy, ["lives"]))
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
    assert db[name].sample(1, n_step=2, gamma=0.5, where="obs = 0", every_step=False)["reward"] == 1.5


def test_any_other_hdf5_file_fills_a_buffer(db, name, hdf5):
    path = hdf5(**{"x": np.arange(2, dtype=">i2"), "a/text": [b"a", "é".encode()], "odd": [1j, 2]})
    with pytest.raises(replaydb.InvalidInput, match=r"no field can hold complex128.*--skip 'odd'"):
        db.import_file(path, name)
    assert db.import_file(path, name, skip="odd").notes == ()
    assert db.sql(f"SELECT x, a.text FROM {name}").to_pydict() == {"x": [0, 1], "text": ["a", "é"]}


@pytest.mark.parametrize(
    ("changes", "options", "cause"),
    [
        ({"actions": np.zeros(7)}, {}, "'actions'.*its length is 7, not 8"),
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
    rows.write_text("obs,next_obs,action,reward,terminated\n1,2,0,1,0\n2,3,0,1,\n")
    with pytest.raises(replaydb.InvalidInput, match="line 3 does not say whether it is terminated"):
        db.import_file(rows, name, episodes=True)
    db.buffer(name)
    with pytest.raises(replaydb.InvalidInput, match="is a buffer, not an episode set"):
        db.import_file(path := hdf5(**D4RL), name, episodes=True)
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(replaydb.InvalidInput, match="damaged, cut short"):
        db.import_file(path, f"{name}_cut")


STEPS = {"observations": [0, 1, 2, 50, 51, 52], "actions": [0] * 6, "rewards": [1.0] * 6}
LAST, NONE = [0, 0, 1, 0, 0, 1], [0] * 6
CUT_OFF = [(0, 0, 1, False, False), (1, 1, 2, False, True), (0, 50, 51, False, False), (1, 51, 52, False, True)]
ENDED = [
    *[(0, 0, 1, False, False), (1, 1, 2, False, False), (2, 2, 2, True, False)],
    *[(0, 50, 51, False, False), (1, 51, 52, False, False), (2, 52, 52, True, False)],
]
STILL_OPEN = [*CUT_OFF[:3], (1, 51, 52, False, False)]


@pytest.mark.parametrize(
    ("marks", "ends", "expected"),
    [
        ({"terminals": NONE, "episode_terminals": LAST}, None, CUT_OFF),
        ({"terminals": LAST, "episode_terminals": LAST}, None, ENDED),
        ({"terminations": NONE, "truncations": LAST}, None, CUT_OFF),
        ({"dones": LAST, "timeouts": LAST}, None, CUT_OFF),
        ({"dones": LAST, "terminals": NONE}, None, CUT_OFF),
        ({"dones": LAST}, None, ENDED),
        ({"dones": LAST}, "truncated", CUT_OFF),
        ({"terminals": LAST}, "terminated", ENDED),
        ({"terminals": NONE, "is_first": LAST[::-1]}, None, STILL_OPEN),
        ({"terminals": NONE, "traj_id": [7, 7, 7, 3, 3, 3]}, None, STILL_OPEN),
        ({"episode_starts": LAST[::-1]}, "truncated", CUT_OFF),
        ({"episode": [*"aaabbb"]}, "terminated", ENDED),
        ({}, None, "ends it does not mark"),
        ({"terminals": LAST}, None, "ends it does not mark"),
        ({"timeouts": LAST}, None, "ends it does not mark"),
        ({"episode_starts": LAST[::-1]}, None, "does not say whether.*--ends terminated"),
        ({"terminals": NONE, "episode": [1, 2] * 3}, None, "row 3 goes back to an earlier episode"),
        ({"is_terminal": LAST, "is_last": LAST}, None, "marks an observation"),
    ],
)
def test_every_usual_mark_ends_an_episode(db, name, tmp_path, chunking, marks, ends, expected):
    np.savez(path := tmp_path / "steps.npz", **STEPS, **marks)
    if isinstance(expected, str):
        with pytest.raises(replaydb.InvalidInput, match=expected):
            db.import_file(path, name, episodes=True, ends=ends)
    else:
        assert db.import_file(path, name, episodes=True, ends=ends).episodes == 2
        assert transitions(db, name) == expected


def test_a_table_without_next_observations_is_cut_by_its_steps(db, name, tmp_path):
    rows = "obs,action,reward,terminated,truncated,step\n0,0,1,0,0,0\n1,0,1,0,0,1\n50,0,1,0,0,0\n51,0,1,1,0,{}\n"
    (path := tmp_path / "steps.csv").write_text(rows.format(2))
    with pytest.raises(replaydb.InvalidInput, match="line 5 has a step that does not follow"):
        db.import_file(path, name, episodes=True)
    path.write_text(rows.format(1))
    db.import_file(path, name, episodes=True)
    assert [row[1:3] for row in transitions(db, name)] == [(0, 1), (50, 51), (51, 51)]


@pytest.mark.parametrize("format", ["npz", "hdf5"])
@pytest.mark.parametrize(
    ("observations", "timeouts", "following"),
    [
        ([0, 1, 2, 3, 4], [0, 0, 0, 1], [1, 2, 3, 4]),
        ([0, 1, 2, 50, 51, 52], [0, 1, 0, 1], [1, 2, 51, 52]),  # each episode has its final one
        ([0, 1, 50, 51, 52], [0, 1, 0, 1], [1, None, 51, 52]),  # the one below an end is a reset's
    ],
)
def test_a_final_observation_gives_next_obs(
    db, name, tmp_path, hdf5, chunking, format, observations, timeouts, following
):
    arrays = {"obs": observations, "actions": [0] * 4, "rewards": [1] * 4, "terminals": [0] * 4, "timeouts": timeouts}
    np.savez(tmp_path / "steps.npz", **arrays)
    path = hdf5(**arrays) if format == "hdf5" else tmp_path / "steps.npz"
    db.import_file(path, name, episodes=False)
    assert db.sql(f"SELECT next_obs FROM {name} ORDER BY _seq")["next_obs"].to_pylist() == following
    db.import_file(path, f"{name}_set", episodes=True)
    assert [row[1:3] for row in transitions(db, f"{name}_set")] == [(n - 1, n) for n in following if n]


def test_robomimics_demonstrations_are_episodes(db, name, hdf5, chunking):
    arrays = {"mask/train": [b"demo_10"]}
    for number, dones in (10, [0, 0]), (2, [0, 1, 1]):  # it stays done once the task is solved
        steps = 100 * number + np.arange(len(dones))
        demo = {"obs/pos": steps, "next_obs/pos": steps + 1, "actions": steps, "rewards": dones, "dones": dones}
        arrays |= {f"data/demo_{number}/{key}": values for key, values in demo.items()}
    done = db.import_file(hdf5(**arrays), name)
    assert (done.kind, done.episodes, done.kept) == ("episodes", 2, 5)
    assert ends_of(db, name) == [(3, "terminated"), (2, "truncated")]
    steps = db.sql(f"SELECT next_obs.pos, dones, episode_id, mask.train FROM {name} ORDER BY _seq").to_pydict()
    assert list(steps.values()) == [
        [201, 202, 203, 1001, 1002], [0, 1, 1, 0, 0], ["demo_2"] * 3 + ["demo_10"] * 2, [False] * 3 + [True] * 2,
    ]  # fmt: skip


def test_d3rlpys_numbered_arrays_are_episodes(db, name, hdf5, chunking):
    arrays = {"num_episodes": 2, "version": "2.1", "columns": [b"observations", b"actions", b"rewards", b"terminated"]}
    for number, start in enumerate([0, 50]):
        episode = {"observations": start + np.arange(3), "actions": [0] * 3, "rewards": [1] * 3, "terminated": number}
        arrays |= {f"{key}_{number}": values for key, values in episode.items()}
    db.import_file(hdf5(**arrays), name)
    assert transitions(db, name) == CUT_OFF[:2] + ENDED[3:]


def test_links_are_followed_only_inside_the_file(db, name, hdf5):
    import h5py

    with h5py.File(path := hdf5(x=[1, 2]), "a") as file:
        file.update(hard=file["x"], soft=h5py.SoftLink("/x"), away=h5py.ExternalLink("other.h5", "x"), loop=file)
    with pytest.raises(replaydb.InvalidInput, match=r"'away'.*another file"):
        db.import_file(path, name)
    db.import_file(path, name, skip="away")
    assert list(db[name]) == [dict.fromkeys(["hard", "soft", "x"], value) for value in (1, 2)]


@pytest.mark.slow
def test_memory_does_not_grow_with_one_endless_episode(db, store, name, hdf5):
    def peak(rows):
        flags = np.zeros(rows, bool)
        path = hdf5(observations=np.zeros((rows, 2000), "f4"), actions=flags, rewards=flags, terminals=flags)
        code = "assert replaydb.open(sys.argv[1]).import_file(*sys.argv[2:], capacity=99, ends='truncated').kept == 99"
        return peak_memory(code, store, path, f"{name}_{rows}")

    assert peak(24_000) - peak(9_000) < 15_000 * 8000 / 3
