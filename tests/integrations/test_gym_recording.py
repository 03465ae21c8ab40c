import json

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from gymnasium.utils.env_checker import check_env
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

import replaydb
from episode_data import stored_by_stream
from replaydb.gym import MemoryBounded, RecordEpisodes, RecordVectorEpisodes
from support import eventually, run_python


class Counter(gymnasium.Env):
    """Counts up from a new hundred each episode, reuses its array, and keeps its own log of transitions."""

    observation_space = spaces.Dict(
        count=spaces.Box(0, np.inf, (1,), np.float32),
        pair=spaces.Tuple([spaces.Discrete(2), spaces.Discrete(10**6)]),
    )
    action_space = spaces.Tuple([spaces.Discrete(5), spaces.Box(-1, 1, (2,), np.float32)])

    def __init__(self, number=0):
        self.length, self.start, self.log = 2 + number, 10_000 * number, []
        self.count = np.zeros(1, np.float32)

    def observe(self):
        return {"count": self.count, "pair": (int(self.count[0]) % 2, int(self.count[0]))}

    def reset(self, *, seed=None, options=None):
        self.start += 100
        self.count[0] = self.start
        return self.observe(), {"lives": -1}

    def step(self, action):
        before = self.count.item()
        self.count += 1
        ended, even = before + 1 - self.start == self.length, self.start % 200 == 0
        info = {"lives": int(before)} | ({"last": {"at": before}} if ended else {})
        ends = (ended and even, ended and not even)
        self.log.append((before, int(action[0]), before / 2, before + 1, *ends, int(before), ended))
        return {**self.observe(), "count": self.count.copy() if ended else self.count}, before / 2, *ends, info


def transitions(episodes):
    batch = episodes.get(episodes.ids())
    assert batch["next_obs"]["pair"]["1"].tolist() == batch["next_obs"]["count"][:, 0].tolist()
    columns = [batch["obs"]["count"][:, 0], batch["action"]["0"], batch["reward"], batch["next_obs"]["count"][:, 0]]
    columns += [batch["terminated"], batch["truncated"], batch["lives"], batch.present("last")]
    return sorted(zip(*(column.tolist() for column in columns), strict=True))


def ends(db):
    return [
        tuple(row.values()) for row in db.sql("SELECT status, length FROM meta.episodes ORDER BY episode").to_pylist()
    ]


def test_one_environment_is_recorded_with_its_three_kinds_of_end(db):
    env = RecordEpisodes(Counter(1), db.episodes("steps"), info=["lives", "last"])
    for steps in (3, 3, 1, 0, 2):
        env.reset()
        for _ in range(steps):
            env.step(env.action_space.sample())
    env.close()
    assert transitions(db["steps"]) == sorted(env.unwrapped.log)
    assert ends(db) == [("truncated", 3), ("terminated", 3), ("interrupted", 1), ("interrupted", 2)]


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("vector", [SyncVectorEnv, AsyncVectorEnv])
def test_a_vector_environment_stores_exactly_the_real_transitions(db, vector, mode):
    inner = vector([lambda number=number: Counter(number) for number in range(3)], autoreset_mode=mode)
    env, rng = RecordVectorEpisodes(inner, db.episodes("steps"), info=["lives", "last"]), np.random.default_rng(0)
    env.reset()
    for step in range(60):
        _, _, terminated, truncated, _ = env.step(env.action_space.sample())
        mask = (rng.random(3) < 0.15) | ((terminated | truncated) & (mode is AutoresetMode.DISABLED))
        if step == 30:
            env.reset()
        elif mask.any():
            env.reset(options={"reset_mask": mask})
    expected = sorted(entry for log in inner.get_attr("log") for entry in log)
    env.close()
    assert transitions(db["steps"]) == expected
    assert {status for status, _ in ends(db)} == {"terminated", "truncated", "interrupted"}
    streams = db.sql("SELECT DISTINCT stream FROM meta.episodes ORDER BY 1")["stream"].to_pylist()
    assert streams == ["env-0", "env-1", "env-2"]


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("stacked", [False, True])
def test_the_vector_writer_stores_what_single_writers_do_under_every_autoreset_mode(db, mode, stacked):
    def make(number):
        if stacked:
            env = gymnasium.wrappers.FrameStackObservation(gymnasium.make("CartPole-v1", max_episode_steps=15), 3)
        else:
            env = Counter(number)
        return RecordEpisodes(env, singles, f"env-{number}", info=keys)

    singles, vector = (db.episodes(name, frame_stack=3 if stacked else 1) for name in ("singles", "vector"))
    keys, rng = ["lives", "last"], np.random.default_rng(0)
    inner = SyncVectorEnv([lambda number=number: make(number) for number in range(4)], autoreset_mode=mode)
    env = RecordVectorEpisodes(inner, vector, info=keys)
    env.reset(seed=0)
    env.action_space.seed(0)
    for _ in range(80):
        _, _, terminated, truncated, _ = env.step(env.action_space.sample())
        if (mask := (rng.random(4) < 0.04) | ((terminated | truncated) & (mode is AutoresetMode.DISABLED))).any():
            env.reset(options={"reset_mask": mask})
    assert len(vector) > 200 and {status for status, _ in ends(db)} >= {"terminated", "truncated", "interrupted"}
    np.testing.assert_equal(stored_by_stream(db, "vector"), stored_by_stream(db, "singles"))


def test_a_natively_vectorised_environment_has_its_own_returns_in_sql(db):
    env = RecordVectorEpisodes(gymnasium.make_vec("CartPole-v1", 4), db.episodes("steps"))
    env = gymnasium.wrappers.vector.RecordEpisodeStatistics(env)
    env.reset(seed=0)
    env.action_space.seed(0)
    for _ in range(200):
        env.step(env.action_space.sample())
    returns = db.sql("SELECT return FROM meta.episodes WHERE status = 'terminated'")["return"].to_pylist()
    assert len(returns) > 10 and sorted(returns) == sorted(env.return_queue)


def assert_cartpole_moves_by_its_velocity(episodes):
    """A reset that was recorded as a step breaks this law."""
    batch = episodes.get(episodes.ids())
    moved = batch["next_obs"][:, 0] - batch["obs"][:, 0]
    np.testing.assert_allclose(moved, 0.02 * batch["obs"][:, 1], atol=1e-6)
    assert (batch["reward"] == 1).all() and batch["terminated"].any()


@pytest.mark.parametrize("modes", [("SameStep", "NextStep"), ("NextStep", "SameStep")])
def test_the_mode_is_the_environments_own_though_its_metadata_is_shared(db, modes):
    first, second = (SyncVectorEnv([Counter], autoreset_mode=mode) for mode in modes)
    first.metadata = second.metadata  # as in Gymnasium 1.1 to 1.3
    env = RecordVectorEpisodes(gymnasium.vector.VectorWrapper(first), db.episodes("steps"), info=["lives", "last"])
    env.reset()
    for _ in range(12):
        env.step(env.action_space.sample())
    assert transitions(db["steps"]) == sorted(first.envs[0].log)


@pytest.mark.parametrize("at_an_end", [False, True])
def test_a_reset_mask_that_is_ignored_leaves_no_transition_across_the_reset(db, at_an_end):
    env = RecordVectorEpisodes(gymnasium.make_vec("CartPole-v1", 4), db.episodes("steps"))
    env.reset(seed=0)
    push = np.ones(4, int)
    while not env.step(push)[2][1:].any() and at_an_end:
        pass
    env.reset(options={"reset_mask": np.array([True, False, False, False])})
    held = len(db["steps"])
    env.step(push)
    assert len(db["steps"]) == held + 4
    for _ in range(15):
        env.step(push)
    assert_cartpole_moves_by_its_velocity(db["steps"])


def test_the_resets_of_the_autoreset_wrapper_are_no_steps(db):
    inner = gymnasium.wrappers.RecordEpisodeStatistics(gymnasium.make("CartPole-v1"))
    env = RecordEpisodes(gymnasium.Wrapper(gymnasium.wrappers.Autoreset(inner)), db.episodes("steps"))
    env.reset(seed=0)
    rewards = [env.step(1)[1] for _ in range(60)]
    assert len(db["steps"]) == sum(rewards) < 60
    assert [length for status, length in ends(db) if status == "terminated"] == list(inner.length_queue)
    assert_cartpole_moves_by_its_velocity(db["steps"])


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_infos_are_kept_when_they_come_as_a_list(db, mode):
    inner = SyncVectorEnv([lambda number=number: Counter(number) for number in range(3)], autoreset_mode=mode)
    env = gymnasium.wrappers.vector.DictInfoToList(inner)
    env = RecordVectorEpisodes(env, db.episodes("steps"), info=["lives", "last"])
    env.reset()
    for _ in range(12):
        env.step(env.action_space.sample())
    assert transitions(db["steps"]) == sorted(entry for log in inner.get_attr("log") for entry in log)


@pytest.mark.slow
def test_atari_in_the_same_step_mode_has_no_info_at_an_end_and_obeys_a_reset_mask(db):
    atari = pytest.importorskip("ale_py.vector_env").AtariVectorEnv
    options = {"max_num_frames_per_episode": 16, "noop_max": 0, "use_fire_reset": False, "num_threads": 1}
    inner = atari("pong", 2, autoreset_mode="SameStep", **options)
    atari("pong", 1, autoreset_mode="NextStep", **options)  # overwrites the mode in the first one's metadata
    env = RecordVectorEpisodes(inner, db.episodes("steps"), info=["episode_frame_number"])
    env.reset(seed=0)
    for step in range(8):
        env.step(np.zeros(2, int))
        if step == 4:
            env.reset(options={"reset_mask": np.array([True, False])})
    kept = "SELECT episode_frame_number AS n FROM steps JOIN meta.episodes e USING (episode) WHERE stream = 'env-1'"
    assert db.sql(f"{kept} ORDER BY episode, step")["n"].to_pylist() == [4, 8, 12, None] * 2
    assert sorted(ends(db)) == [("interrupted", 1), ("open", 3), *[("truncated", 4)] * 3]


@pytest.mark.parametrize("through_json", [False, True])
def test_the_spec_converts_to_json_and_makes_the_same_wrappers(db, store_path, through_json):
    env = MemoryBounded(RecordEpisodes(gymnasium.make("CartPole-v1"), db.episodes("steps"), "first"), db, "1MB")
    text = env.spec.to_json()
    assert json.loads(text)["additional_wrappers"][0]["kwargs"]["episodes"]["store"] == str(store_path)
    env = gymnasium.make(EnvSpec.from_json(text) if through_json else env.spec)
    env.reset(seed=0)
    env.step(0)
    env.close()
    assert len(env.memory) == 1
    assert eventually(lambda: ends(db) == [("interrupted", 1)])
    with pytest.raises(replaydb.FileMissing, match="additional_wrappers"):
        gymnasium.make(EnvSpec.from_json(text.replace("run.duckdb", "gone.duckdb")))


def test_two_recorders_on_one_stream_keep_their_episodes_apart(db):
    envs = [RecordEpisodes(Counter(number), db.episodes("steps")) for number in (20, 21)]
    for env in envs:
        env.reset()
    for env in [*envs, *envs, envs[0]]:
        env.step(env.action_space.sample())
    envs[1].reset()
    envs[0].step(envs[0].action_space.sample())
    batch = db["steps"].get(db["steps"].ids())
    assert (batch["next_obs"]["count"] - batch["obs"]["count"] == 1).all()
    assert sorted(ends(db)) == [("interrupted", 2), ("open", 4)]


def test_an_environment_is_not_recorded_twice_to_one_set(db):
    inner = RecordEpisodes(Counter(), db.episodes("steps"))
    with pytest.raises(replaydb.InvalidInput, match="each step twice"):
        RecordEpisodes(gymnasium.Wrapper(inner), db["steps"], "outer")
    with pytest.raises(replaydb.InvalidInput, match="each step twice"):
        RecordVectorEpisodes(SyncVectorEnv([lambda: inner]), db["steps"])
    assert RecordEpisodes(inner, db.episodes("other")).env is inner


def test_text_observations_stay_text(db):
    env = gymnasium.wrappers.TransformObservation(Counter(), lambda obs: f"{obs['pair'][1]:05}", spaces.Text(5))
    env = RecordEpisodes(env, db.episodes("steps"))
    env.reset()
    env.step(env.action_space.sample())
    assert db.sql("SELECT obs, next_obs FROM steps").to_pylist() == [{"obs": "00100", "next_obs": "00101"}]


def test_a_step_that_could_not_be_stored_leaves_no_false_transition(db):
    episodes = db.episodes("steps", samples_per_insert=1, tolerance=2, min_size=1)
    inner = SyncVectorEnv([lambda: Counter(20), lambda: Counter(21)])
    env = RecordVectorEpisodes(inner, episodes, timeout=0)
    env.reset()
    with pytest.raises(replaydb.Timeout):
        for _ in range(10):
            env.step(env.action_space.sample())
    held = len(db.episodes("steps", samples_per_insert=None))
    env.step(env.action_space.sample())
    batch = episodes.get(episodes.ids())
    assert len(batch) == held + 2
    assert (batch["next_obs"]["count"] - batch["obs"]["count"] == 1).all()


@pytest.mark.filterwarnings("ignore")
def test_the_wrapper_passes_gymnasiums_own_checks(db):
    env = RecordEpisodes(gymnasium.make("Pendulum-v1"), db.episodes("steps"))
    check_env(env, skip_render_check=True)
    env.reset()
    env.step([0])
    assert db["steps"].sample(1)["action"].dtype == np.float32


def test_mistakes_are_named_before_anything_runs(db):
    episodes, env = db.episodes("steps"), Counter()
    with pytest.raises(replaydb.InvalidType, match="RecordVectorEpisodes"):
        RecordEpisodes(SyncVectorEnv([Counter]), episodes)
    with pytest.raises(replaydb.InvalidType, match="use RecordEpisodes"):
        RecordVectorEpisodes(env, episodes)
    with pytest.raises(replaydb.InvalidType, match=r"db\.episodes"):
        RecordEpisodes(env, db.buffer("rows"))
    with pytest.raises(replaydb.InvalidType, match="list of keys"):
        RecordEpisodes(env, episodes, info="lives")
    env.observation_space = spaces.Dict(words=spaces.Sequence(spaces.Discrete(3)))
    with pytest.raises(replaydb.InvalidType, match=r"obs\.words is a Sequence"):
        RecordEpisodes(env, episodes)


@pytest.mark.parametrize(
    ("extra", "module"), [("gym", "gymnasium"), ("sb3", "stable_baselines3"), ("torch", "torch"), ("torchrl", "torch")]
)
def test_a_missing_extra_says_what_to_install(extra, module):
    code = """
        sys.modules[sys.argv[2]] = None
        try:
            __import__("replaydb." + sys.argv[1])
        except ImportError as error:
            print(isinstance(error, replaydb.Error), error)
    """
    assert run_python(code, extra, module).startswith(f"True replaydb.{extra} needs {module}. Install it with")


def test_recording_goes_on_after_a_rewind_in_mid_episode(db):
    with RecordEpisodes(gymnasium.make("CartPole-v1"), db.episodes("e")) as env:
        db.checkpoint("start")
        env.reset(seed=0)
        seen = [env.step(0)[0]]
        db.rewind("start")
        seen += [env.step(action)[0] for action in (1, 0, 1)]
    steps = db["e"].get(db["e"].ids())
    assert np.array_equal(steps["obs"], seen[:-1]) and np.array_equal(steps["next_obs"], seen[1:])
