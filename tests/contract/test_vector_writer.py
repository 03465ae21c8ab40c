"""A vector writer is held to single writers, which the other tests of episodes hold to the manual."""

import pickle

import numpy as np
import pytest

import replaydb
from episode_data import stored_by_stream

ENVS = 5


class Writers:
    """A single writer for each environment, behind the vector writer's calls."""

    def __init__(self, episodes, count):
        self.writers = [episodes.writer(f"env-{env}") for env in range(count)]

    def chosen(self, mask):
        return [(env, writer) for env, writer in enumerate(self.writers) if mask is None or mask[env]]

    def reset(self, obs, mask=None):
        for env, writer in self.chosen(mask):
            writer.reset(row(obs, env))

    def step(self, *columns, mask=None):
        for env, writer in self.chosen(mask):
            writer.step(*(row(column, env) for column in columns))

    def close(self, mask=None):
        for _, writer in self.chosen(mask):
            writer.close()


def row(column, env):
    if isinstance(column, dict):
        return {key: row(inner, env) for key, inner in column.items()}
    return None if column is None else column[env]


class Stacks:
    def __init__(self, rng, axis, frame):
        self.frame = lambda: rng.integers(256, size=(ENVS, *frame), dtype=np.uint8)
        self.axis, self.frames = axis or 1, [self.frame() for _ in range(3)]

    def __call__(self, is_reset, mask):
        moved = [self.frame() for _ in range(3)] if is_reset else [*self.frames[1:], self.frame()]
        mask = np.ones(ENVS, bool) if mask is None else mask
        self.frames = [np.where(mask[:, None, None], new, old) for new, old in zip(moved, self.frames, strict=True)]
        return np.concatenate(self.frames, self.axis)


SHAPES = {
    "arrays": ({}, lambda rng: lambda *_: rng.random((ENVS, 3), np.float32)),
    "evicting": ({"capacity": 60}, lambda rng: lambda *_: rng.random(ENVS)),
    "dicts": ({}, lambda rng: lambda *_: {"at": {"x": rng.random(ENVS)}, "say": list(map(str, rng.random(ENVS)))}),
    "stacks": ({"frame_stack": 3}, lambda rng: Stacks(rng, 0, (2, 2))),
    "stacked images": ({"frame_stack": 3, "stack_axis": -1}, lambda rng: Stacks(rng, -1, (32, 32))),
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.also_on("tcp", "ray")
def test_it_stores_what_that_many_writers_would(site, shape):
    settings, observer = SHAPES[shape]
    vector = site.db.episodes("vector", **settings).vector_writer(ENVS)
    singles = Writers(site.db.episodes("singles", **settings), ENVS)
    rng = np.random.default_rng(0)
    observe, reset = observer(rng), None
    for turn in range(40):
        obs = observe(True, reset)
        stepping = None if turn % 3 else rng.random(ENVS) < 0.7
        next_obs, ends = observe(False, stepping), rng.random((2, ENVS)) < 0.1
        notes = [None if gap and turn else turn for gap in rng.random(ENVS) < 0.5]
        fields = {"note": notes, "value": rng.random((ENVS, 2))} if shape == "dicts" else None
        outcome = (rng.integers(4, size=ENVS), rng.random(ENVS), next_obs, *ends, fields)
        closed = rng.random(ENVS) < 0.05
        for writer in (vector, singles):
            writer.reset(obs, mask=reset)
            writer.step(*outcome, mask=stepping)
            writer.close(mask=closed)
        reset = (vector.episodes < 0) | (rng.random(ENVS) < 0.05)
        if turn % 7 == 0:
            site.db.flush()
    statuses = {record["status"] for record in stored_by_stream(site.db, "vector")["records"]}
    assert statuses == {"open", "terminated", "truncated", "interrupted"}
    np.testing.assert_equal(stored_by_stream(site.db, "vector"), stored_by_stream(site.db, "singles"))
    np.testing.assert_equal(stored_by_stream(site.reopen(), "vector"), stored_by_stream(site.db, "singles"))


@pytest.mark.also_on("ray")
def test_ids_come_back_for_every_environment_and_windows_stay_within_one(db):
    episodes = db.episodes("e")
    writer = episodes.vector_writer(3, stream="pool")
    first = writer.reset([0.0, 100.0, None], mask=[True, True, False])
    assert (first == writer.episodes).all() and first[2] == -1
    writer.reset(np.full(3, 200.0), mask=np.array([0, 0, 1]))
    for step in range(1, 7):
        ids = writer.step(np.arange(3), np.ones((3, 1)), np.array([0.0, 100.0, 200.0]) + step, truncated=step == 3)
        assert episodes.get(ids)["action"].tolist() == [0, 1, 2]
        if step == 3:
            writer.reset(np.array([3.0, 103.0, 203.0]))
    ids = writer.step([0, 1, 2], [1, 1, 1], [7, 0, 0], fields=[{"hit": 1}, {}, {}], mask=[True, False, False])
    assert ids[1:].tolist() == [-1, -1] and episodes.get(ids[:1])["hit"] == 1
    batch = episodes.sample(200, n_step=2, gamma=1.0, rng=0)
    assert (batch["next_obs"] - batch["obs"] == batch["reward"]).all() and set(batch["reward"]) == {1, 2}
    runs = episodes.sequences(50, 6, across=True, rng=0)
    assert (np.diff(runs["obs"]) == 1).all() and set(runs["action"][:, 0]) == {0, 1, 2}


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        (lambda w, x: w.step(x, x, x[:2]), "next_obs must have a row for each of the 3"),
        (lambda w, x: w.step(x[:1], x[:1], x[:1], mask=[True, False, False]), "also with a mask"),
        (lambda w, x: w.step(x, 1.0, x), "rewards must be one number for each"),
        (lambda w, x: w.step(x, x, np.zeros((3, 2))), r"'obs' has shape \(\)"),
        (lambda w, x: w.step(x, x, x, [0, 2, 0]), "terminated must be True or False"),
        (lambda w, x: w.step(x, x, x, mask=[0, 1, 2]), "mask must be True or False"),
        (lambda w, x: w.step(x, x, x, fields={"reward": x}), "'reward'"),
        (lambda w, x: w.step(x, x, [0.0, None, 0.0]), "Each entry of next_obs"),
        (lambda w, x: w.reset((x, {})), "obs, info"),
        (lambda w, x: w.reset(["a", "b", "c"]), "'obs'"),
        (lambda w, x: pickle.loads(pickle.dumps(w)).step(x, x, x), "'env-0' has no open episode, nor have 2 others"),
    ],
)
@pytest.mark.only_on("in_process")
def test_a_mistake_is_named_and_changes_nothing(db, mistake, advice):
    writer, zeros = db.episodes("e").vector_writer(3), np.zeros(3)
    episodes = writer.reset(zeros)
    writer.step(zeros, zeros, zeros)
    with pytest.raises((replaydb.InvalidInput, replaydb.InvalidType), match=advice):
        mistake(writer, zeros)
    writer.step(zeros, zeros, zeros, terminated=[False, True, False])
    with pytest.raises(replaydb.InvalidInput, match=r"'env-1' has no open episode\. .*mask=ended"):
        writer.step(zeros, zeros, zeros)
    assert db.sql("SELECT episode, length FROM meta.episodes ORDER BY 1").to_pydict() == {
        "episode": episodes.tolist(),
        "length": [2, 2, 2],
    }


def test_a_stack_that_does_not_follow_refuses_the_whole_step(db):
    writer = db.episodes("e", frame_stack=2).vector_writer(2)
    writer.reset([[0, 1], [5, 6]])
    with pytest.raises(replaydb.InvalidInput, match="moved on"):
        writer.step([0, 0], [0, 0], [[1, 2], [7, 8]])
    writer.step([0, 0], [0, 0], [[1, 2], [6, 7]])
    assert sorted(db["e"].get(db["e"].ids())["next_obs"].tolist()) == [[1, 2], [6, 7]]


@pytest.mark.also_on("ray")
def test_the_others_go_on_when_one_episode_is_deleted_or_the_set_is_cleared(db):
    episodes = db.episodes("e")
    writer, ones = episodes.vector_writer(3), np.ones(3)
    first = writer.reset(0 * ones)
    writer.step(ones, ones, ones)
    episodes.delete(first[1:2])
    ids = writer.step(ones, ones, 2 * ones)
    assert sorted(episodes.get(episodes.ids())["episode"]) == [first[0]] * 2 + [first[2]] * 2 + [ids[1]]
    episodes.clear()
    for step in (3, 4):
        writer.step(ones, ones, step * ones)
    assert episodes.get(episodes.ids())["obs"].tolist() == [3, 3, 3]
    del writer
    assert db.sql("SELECT DISTINCT status, length FROM meta.episodes ORDER BY 2").to_pylist() == [
        {"status": "interrupted", "length": length} for length in (3, 4)
    ]


@pytest.mark.parametrize(
    ("loss", "depth", "envs"),
    [
        ("rewind", 1, None),
        ("rewind", 3, 2),
        ("restore", 3, None),
        ("delete", 1, 2),
        ("delete", 3, None),
        ("drop", 1, 2),
    ],
)
def test_a_writer_loses_no_step_after_its_open_episode_is_taken(db, tmp_path, loss, depth, envs):
    def seen(time):
        stack = np.arange(time, time + depth, dtype=float)
        return np.tile(stack, (envs, 1)) if envs else stack

    def step(time, terminated=False):
        return writer.step([time] * envs if envs else time, np.ones(envs or ()), seen(time + 1), terminated)

    episodes = db.episodes("e", frame_stack=depth)
    writer = episodes.vector_writer(envs, stream="s") if envs else episodes.writer("s-0")
    writer.reset(seen(0))
    step(0)
    db.checkpoint("then"), db.backup(copy := tmp_path / "copy.duckdb")
    take = {
        "rewind": lambda: db.rewind("then"),
        "restore": lambda: db.restore(copy),
        "delete": lambda: episodes.delete(where="true"),
        "drop": lambda: (db.drop("e"), db.episodes("e", frame_stack=depth).add_episode(*whole)),
    }[loss]
    whole = [[-2.0], [-1.0]], [-2], [1.0]
    for start in (1, 4):  # the second time, what is taken is the episode that the first began
        step(start)
        take()
        ids = np.ravel([step(start + 1), step(start + 2)])
        steps = episodes.get(ids)
        assert steps["step"].tolist() == np.repeat([0, 1], envs or 1).tolist()
        assert steps["obs"][:, 0].tolist() == steps["action"].tolist() == (steps["next_obs"][:, 0] - 1).tolist()
    step(7, terminated=True)
    ended = db.sql("SELECT stream, length FROM meta.episodes WHERE status = 'terminated' AND length > 1 ORDER BY 1")
    assert ended.to_pylist() == [{"stream": f"s-{env}", "length": 3} for env in range(envs or 1)]
    runs = episodes.sequences(50, 2)
    assert (np.diff(runs["action"]) == 1).all() and db.check() == []
    assert db.sql("FROM meta.episodes WHERE status = 'open'").num_rows == 0
