"""Minari's datasets go in and come out as they were, judged by Minari's own reader."""

import json

import numpy as np
import pytest

import replaydb
from episode_data import assert_same, ends_of
from replaydb._tools.cli import main
from support import peak_memory, run_python

minari = pytest.importorskip("minari")
gymnasium = pytest.importorskip("gymnasium")
spaces = gymnasium.spaces

import replaydb.gym  # noqa: E402
from replaydb.minari import export_dataset, import_dataset  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.*is (set to )?None")

IMAGE = spaces.Box(0, 255, (40, 36, 3), np.uint8)
NESTED = spaces.Dict(
    screen=IMAGE, mission=spaces.Text(9), arm=spaces.Tuple([spaces.Box(-1, 2, (2,)), spaces.Discrete(5, start=-2)])
)
BUTTONS = spaces.Tuple([spaces.MultiBinary(3), spaces.MultiDiscrete([2, 7])])


@pytest.fixture(scope="module")
def db(tmp_path_factory):
    with replaydb.open(tmp_path_factory.mktemp("minari") / "run.duckdb") as db:
        yield db
        assert db.check() == []


@pytest.fixture(autouse=True)
def root(db, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    yield tmp_path / "datasets"
    for name in db:
        db.drop(name)


def drawn(space, count):
    if isinstance(space, spaces.Dict):
        return {key: drawn(member, count) for key, member in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(drawn(member, count) for member in space)
    values = [space.sample() for _ in range(count)]
    return values if isinstance(space, spaces.Text) else np.array(values)


def create(episodes, observed=None, acted=None, **options):
    """Each episode is its length, and what differs from random steps that end as terminated."""
    observed, acted = observed or spaces.Box(-1, 1, (3,)), acted or spaces.Discrete(4)
    observed.seed(0), acted.seed(0)
    buffers = []
    for steps, changes in episodes:
        columns = {"observations": drawn(observed, steps + 1), "actions": drawn(acted, steps)}
        columns |= {"rewards": np.arange(steps) / 3, "terminations": np.arange(steps) == steps - 1}
        buffers.append(
            minari.data_collector.EpisodeBuffer(**columns | {"truncations": np.zeros(steps, bool)} | changes)
        )
    options = {"observation_space": observed, "action_space": acted, "jpeg_encoding": False} | options
    return minari.create_dataset_from_buffers("lab/source-v0", buffers, **options)


def round_trip(db, dataset):
    done = import_dataset(db, dataset.id, "e")
    export_dataset(db, "e", "other/copy-v1")
    copy = minari.load_dataset("other/copy-v1")
    assert (copy.observation_space, copy.action_space) == (dataset.observation_space, dataset.action_space)
    assert (copy.total_steps, copy.total_episodes) == (done.read, done.episodes) == (dataset.total_steps, len(dataset))
    for given, back in zip(dataset, copy, strict=True):
        assert_same(vars(given) | {"infos": given.infos or {}}, vars(back) | {"infos": back.infos or {}})
    return copy


def metadata_of(dataset):
    return list(dataset.storage.get_episode_metadata(dataset.episode_indices))


def test_a_round_trip_is_exact(db):
    def infos(count):
        return {"qpos": np.full((count, 2), count, "f2"), "task": {"won": np.arange(count) > 1, "name": ["é"] * count}}

    cut = {"terminations": np.zeros(1, bool), "truncations": np.ones(1, bool)}
    episodes = [
        (4, {"infos": infos(5) | {"q": np.arange(4)}, "seed": 2**64 - 1, "options": {"goal": {"cell": 3}}}),
        (1, {"infos": infos(2) | {"level": np.int8(7), "qpos": np.ones((2, 3))}, "seed": 0} | cut),
        (3, {"infos": {}, "terminations": np.zeros(3, bool), "rewards": np.array([np.nan, -np.inf, 1e-300])}),
        (2, {"infos": infos(3), "truncations": np.array([False, True])}),
    ]
    about = {"author": {"a lab"}, "description": "Random steps", "env": "CartPole-v1", "requirements": ["numpy"]}
    dataset = create(episodes, NESTED, BUTTONS, **about)
    dataset.storage.update_episode_metadata([{"operator": "night shift"}], [3])
    copy = round_trip(db, dataset)
    assert metadata_of(copy) == metadata_of(dataset)
    assert {key for key, value in dataset.storage.metadata.items() if copy.storage.metadata[key] != value} <= {
        *("dataset_id", "dataset_size")
    }
    assert "other/copy-v1" in minari.list_local_datasets() and copy.recover_environment().spec.id == "CartPole-v1"
    assert replaydb.minari.spaces(db, "e") == (NESTED, BUTTONS)
    assert ends_of(db, "e") == [(4, "terminated"), (1, "truncated"), (3, "interrupted"), (2, "terminated")]
    query = "SELECT infos.task.won, infos.q, minari.seed, obs.mission FROM e ORDER BY _seq LIMIT 2"
    missions = dataset[0].observations["mission"][:2]
    assert db.sql(query).to_pydict() == {
        "won": [False, True],
        "q": [0, 1],
        "seed": [2**64 - 1, None],
        "mission": missions,
    }


@pytest.mark.parametrize("data_format", ["hdf5", "arrow", "parquet"])
def test_each_of_minaris_formats_is_read_as_minari_reads_it(db, data_format):
    episodes = [(n, {"infos": {"x": np.ones((n + 1, 1))}, "rewards": np.arange(n), "seed": n}) for n in (3, 2)]
    dataset = create(episodes, IMAGE, data_format=data_format, jpeg_encoding=True)
    dataset.storage.update_episode_metadata(list(dataset.storage.apply(minari.EpisodeMetadataCallback())))
    assert metadata_of(round_trip(db, dataset)) == metadata_of(dataset)
    assert db["e"].sample(1)["minari"].keys() == {"seed"}  # the statistics are worked out again
    assert db["e"].sample(1, n_step=2, gamma=0.5, where="minari.seed = 2", every_step=False)["reward"] == 0.5


def test_stacked_frames_are_taken_apart_and_put_together(db):
    stacks = np.arange(6, dtype="f4")[:, None] + np.arange(3, dtype="f4")
    dataset = create([(5, {"observations": stacks, "infos": {"t": np.arange(6) + 1}})])
    db.episodes("e", frame_stack=3)
    round_trip(db, dataset)
    assert db.sql("SELECT next_obs FROM e ORDER BY _seq")["next_obs"].to_pylist() == [[3], [4], [5], [6], [7]]


def test_a_recorded_set_is_exported_with_its_environment(db, caplog):
    env = replaydb.gym.RecordEpisodes(gymnasium.make("CartPole-v1"), db.episodes("e", capacity=25))
    for seed in range(3):
        seen = [env.reset(seed=seed)[0], *(env.step(step % 2)[0] for step in range(10))]
    dataset = export_dataset(db, "e", "cart-v0", env=env, metadata={"author": "a lab"})
    assert [len(episode) for episode in dataset] == [5, 10, 10] and not caplog.text
    assert_same(dataset[2].observations, np.array(seen))
    assert dataset[2].truncations.tolist() == [False] * 9 + [True]
    assert dataset.action_space == spaces.Discrete(2) and dataset.storage.metadata["author"] == {"a lab"}
    assert (
        "RecordEpisodes" not in str(recovered := dataset.recover_environment()) and recovered.spec.id == "CartPole-v1"
    )


def test_without_an_environment_the_spaces_allow_every_value(db, tmp_path, caplog):
    obs = {"x": np.array([[1e30], [2], [3], [4]], "f4"), "lit": np.ones(4, bool)}
    db.episodes("e").add_episode(obs, [-5, 1, 2], np.ones(3), fields={"log_prob": [0.5, None, 1], "raw": [b"a"] * 3})
    assert db.export("e", tmp_path / "here-v2", where="step != ?", params=[1], format="minari") == 2
    first, last = dataset = minari.MinariDataset(tmp_path / "here-v2" / "data")
    assert dataset.id == "here-v2" and "action_space is not known" in caplog.text
    assert last.observations["x"].tolist() == [[3], [4]]
    np.testing.assert_array_equal(first.infos["log_prob"], [np.nan, 0.5])
    assert {key: np.asarray(values[0]) for key, values in first.observations.items()} in dataset.observation_space
    assert np.asarray(first.actions[0]) in dataset.action_space


def test_no_field_is_left_out_and_no_gap_reads_as_data(db):
    fields = {"x": [0.5, None], "n": [None, 7], "raw": [b"\0", b"a"]}
    db.episodes("e").add_episode(np.zeros(3), [0, 1], np.ones(2), fields=fields)
    infos = export_dataset(db, "e", "e-v0")[0].infos
    np.testing.assert_array_equal(infos.pop("x"), [np.nan, 0.5, np.nan])
    assert {key: values.tolist()[1:] for key, values in infos.items()} == {
        "n": [0, 7], "_n": [False, True], "raw": [b"AA==", b"YQ=="],
    }  # fmt: skip
    db["e"].add_episode(np.zeros(2), [0], [0.0])
    db.episodes("gaps").add_episode([{"a": 0.0, "b": 1}, {"a": 1.0}], [0], [0.0])
    assert export_dataset(db, "e", "e-v1")[1].infos == {}
    with pytest.raises(replaydb.InvalidInput, match=r"lack 'obs.b'"):
        export_dataset(db, "gaps", "gaps-v0")


@pytest.mark.parametrize("key", ["walker/pos", "/root", "end/", ".", "..", "_index_0", "a.b", "é "])
@pytest.mark.parametrize("part", ["obs", "action", "info"])
def test_any_key_comes_back_as_it_was(db, key, part):
    def nested(name, values):
        return {key: values, "in": {key: values[:, 0]}} if name == part else {"plain": values}

    obs, steps = np.arange(6, dtype="f4").reshape(3, 2), np.arange(4, dtype="f4").reshape(2, 2)
    fields = nested("info", steps) | {"said": ["a", "b"], "count": [1, 2]}
    db.episodes("e").add_episode(nested("obs", obs), nested("action", steps), [0.0, 1.0], fields=fields)
    (episode,) = export_dataset(db, "e", "e-v0")
    np.testing.assert_equal((episode.observations, episode.actions), (nested("obs", obs), nested("action", steps)))
    assert episode.infos.keys() == fields.keys() and episode.infos["count"].tolist() == [0, 1, 2]
    import_dataset(db, "e-v0", "back")
    back = db["back"].get(db["back"].ids())
    np.testing.assert_equal(dict(back["next_obs"]), nested("obs", obs[1:]))
    np.testing.assert_equal(back["infos"][key if part == "info" else "plain"], steps)


class Remembering(replaydb.gym.MemoryBounded):
    pass


@pytest.mark.parametrize("way", ["env", "subclass", "metadata", "imported"])
def test_a_dataset_neither_names_the_store_nor_touches_it(db, root, way):
    wrapper = Remembering if way == "subclass" else replaydb.gym.MemoryBounded
    options = {"embed": lambda obs, info: obs} if way == "env" else {}
    with replaydb.gym.RecordEpisodes(
        wrapper(gymnasium.make("CartPole-v1"), db, "1MB", **options), db.episodes("e")
    ) as env:
        env.reset(seed=0)
        env.step(0)
    if way == "imported":
        import_dataset(db, create([(2, {})], env=env), "again")
        dataset = export_dataset(db, "again", "e-v0")
    else:
        given = dict.fromkeys(["env_spec", "eval_env_spec"], env.spec.to_json()) if way == "metadata" else None
        dataset = export_dataset(db, "e", "e-v0", env=env, metadata=given)
    assert "duckdb" not in (root / "e-v0/data/metadata.json").read_text()
    dataset.recover_environment().reset()
    assert len(db["memory"]) == 1


def test_an_environment_whose_own_arguments_name_the_store_is_refused(db):
    env = gymnasium.make("CartPole-v1")
    env.unwrapped.spec.kwargs["log"] = db._connection.address.location
    db.episodes("e").add_episode(np.zeros((2, 4), "f4"), [0], [0.0])
    with pytest.raises(replaydb.InvalidInput, match="names this store"):
        export_dataset(db, "e", "e-v0", env=env)


@pytest.mark.parametrize("by_id", [False, True])
def test_an_import_lowers_a_limit_below_what_is_held_only_with_shrink(db, by_id):
    dataset = create([(4, {})])
    import_dataset(db, source := dataset.id if by_id else dataset, "e")
    with pytest.raises(replaydb.InvalidInput, match="shrink"):
        import_dataset(db, source, "e", capacity=2, again=True)
    assert len(db["e"]) == 4
    import_dataset(db, source, "e", capacity=2, again=True, shrink=True)
    assert len(db["e"]) == 2


def test_a_flag_in_mid_episode_ends_an_episode(db):
    done = import_dataset(db, create([(4, {"terminations": np.array([0, 1, 0, 1], bool)})]), "e")
    assert ends_of(db, "e") == [(2, "terminated")] * 2 and "mid-episode" in done.notes[0]


def test_a_dataset_is_imported_once_however_it_is_named(db, root, capsys):
    dataset = create([(2, {}), (3, {})])
    assert import_dataset(db, dataset.filter_episodes(lambda episode: len(episode) == 3), "long").kept == 3
    with pytest.raises(SystemExit) as ended:
        main(["import", db._connection.address.location, dataset.id, "--format", "minari", "--into", "e"])
    assert not ended.value.code and "5 steps of 2 episodes" in capsys.readouterr().out
    assert db.import_file(root / dataset.id, "e").already and import_dataset(db, dataset, "e").already
    assert db.sql("SELECT DISTINCT stream FROM meta.episodes")["stream"].to_pylist() == ["source-v0"]
    db.drop("e")
    db.episodes("e").add_episode([0, 1], [0], [0])
    with pytest.raises(replaydb.NotFound, match="spaces are not known"):
        replaydb.minari.spaces(db, "e")


def test_a_refused_export_leaves_no_dataset(db, root):
    import_dataset(db, create([(2, {})]), "e")
    db.buffer("b")
    db.episodes("none")

    def interrupt(done, total):
        raise replaydb.InvalidInput("stopped")

    for name, target, options, cause in [
        ("e", "lab/source-v0", {}, "never written over"),
        ("e", "unversioned", {}, "with a version"),
        ("e", "x-v0", {"observation_space": spaces.Box(0, 1, (4,))}, r"\(4,\) in the observation_space, but .*\(3,\)"),
        ("e", "x-v0", {"action_space": "discrete"}, "must be a Gymnasium space"),
        ("e", "x-v0", {"metadata": {"total_steps": 1}}, "sets 'total_steps' itself"),
        ("e", "x-v0", {"metadata": {"author": 1}}, "author must be text"),
        ("e", "x-v0", {"metadata": {"env_spec": "CartPole-v1"}}, "to_json"),
        ("e", "x-v0", {"metadata": {"env_spec": "{}"}}, "could not read x-v0 back"),
        ("e", "x-v0", {"progress": interrupt}, "stopped"),
        ("b", "x-v0", {}, "is a buffer"),
        ("none", "x-v0", {}, "no steps"),
    ]:
        with pytest.raises(replaydb.InvalidInput, match=cause):
            export_dataset(db, name, target, **options)
    assert [path.name for path in root.iterdir()] == ["lab"]


def test_a_dataset_that_cannot_be_read_is_refused_by_name(db, root):
    with pytest.raises(replaydb.FileMissing, match="minari download lab/source-v0"):
        import_dataset(db, "lab/source-v0", "e")
    data = create([(2, {}), (2, {"observations": np.zeros((2, 3), "f4")})], env="CartPole-v1").storage.data_path
    with pytest.raises(replaydb.InvalidInput, match="source-v0: episode 1 has 2 steps, but Minari gives 2 of 'obs'"):
        db.import_file(data, "e")
    with pytest.raises(replaydb.InvalidInput, match="part of a Minari dataset"):
        db.import_file(data / "main_data.hdf5", "e")
    (data / "main_data.hdf5").write_bytes(b"cut")
    with pytest.raises(replaydb.InvalidInput, match="source-v0 is damaged"):
        db.import_file(data, "e")
    metadata = json.loads((data / "metadata.json").read_text())
    del metadata["action_space"]
    (data / "metadata.json").write_text(json.dumps(metadata))
    with pytest.raises(replaydb.InvalidInput, match="would run the code"):
        db.import_file(data, "e")
    assert list(db) == []


@pytest.mark.slow
def test_a_missing_library_says_how_to_install_it(db, tmp_path):
    (path := tmp_path / "a.h5").write_bytes(b"\x89HDF")
    code = """
        import importlib
        sys.modules["minari"] = sys.modules["h5py"] = None
        db = replaydb.open(sys.argv[1])
        for call in [
            lambda: importlib.import_module("replaydb.minari"),
            lambda: db.import_file("a-v0", "e", format="minari"),
            lambda: db.export("e", "a-v0", format="minari"),
            lambda: db.import_file(sys.argv[2], "e"),
        ]:
            try:
                call()
            except replaydb.Error as error:
                print(str(error).partition("pip install ")[2])
    """
    assert run_python(code, db._connection.address.location, path).split() == [
        *["'replaydb[minari]'"] * 3,
        "'replaydb[hdf5]'",
    ]


@pytest.mark.slow
def test_memory_does_not_grow_with_the_dataset(db):
    def peak(count):
        for _ in range(count):
            db.episodes(f"e{count}").add_episode(np.zeros((101, 10_000), "f4"), np.zeros(100), np.zeros(100))  # 4 MB
        db.flush()
        code = """
            db, name = replaydb.open(sys.argv[1]), sys.argv[2]
            steps = db.export(name, f"{name}-v0", format="minari")
            assert db.import_file(f"{name}-v0", f"{name}_copy", format="minari", capacity=100).read == steps
        """
        return peak_memory(code, db._connection.address.location, f"e{count}")

    assert peak(20) - peak(4) < 16 * 4e6 / 3
