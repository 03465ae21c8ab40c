import pickle

import numpy as np
import pytest

import replaydb
from replaydb import Mixture


@pytest.fixture
def other(path):
    with replaydb.open(path, in_process=True) as other:
        yield other


def walks(db, name, start, dtype, **fields):
    episodes = db.episodes(name)
    obs = np.arange(start, start + 11).astype(dtype)
    episodes.add_episode(obs, np.zeros(10, dtype), np.ones(10, "float32"), fields=fields or None)
    return episodes


@pytest.mark.also_on("tcp")
def test_transitions_and_sequences_come_in_exact_shares_with_common_dtypes(db, other):
    mixed = Mixture([(walks(other, "w", 0, "uint8"), 0.25), (walks(db, "w", 1000.5, "float32"), 0.75)])
    batch = mixed.sample(256, n_step=3, gamma=1.0, rng=0)
    assert batch.sources.tolist() == [0] * 64 + [1] * 192
    assert batch["obs"].dtype == np.float32 and ((batch["obs"] > 1000) == batch.sources).all()
    assert (batch["next_obs"] - batch["obs"] == batch["reward"]).all() and batch["reward"].max() == 3
    assert (batch.ids == mixed.sample(256, n_step=3, rng=0).ids).all()
    assert (batch["obs"][:64] != batch["obs"][64:128] - 1000.5).any()
    assert batch.population == 20 and set(batch.probabilities.round(6)) == {0.025, 0.075}
    assert (pickle.loads(pickle.dumps(batch)).sources == batch.sources).all() and len(batch.to_arrow()) == 256
    runs = mixed.sequences(8, 12, pad=True)
    assert runs.sources.sum() == 6 and (runs.present("reward") == (runs.step_ids >= 0)).all()


def test_a_share_that_is_no_whole_number_of_rows_is_exact_on_average(db):
    buffers = [db.buffer(name) for name in "abcd"]
    for buffer in buffers[:3]:
        buffer.extend({"x": [1, 2, 3]})
    mixed, rng = Mixture(zip(buffers, (1, 39, 60, 0), strict=True)), np.random.default_rng(0)
    counts = np.array([np.bincount(mixed.sample(10, rng=rng).sources, minlength=4) for _ in range(300)])
    assert {tuple(row) for row in counts} == {(0, 4, 6, 0), (1, 3, 6, 0)}
    assert 15 < counts[:, 0].sum() < 48


def test_priorities_go_back_to_their_source_though_two_stores_use_the_same_ids(tmp_path, template, other, db):
    (tmp_path / "twin.duckdb").write_bytes(template.read_bytes())
    with replaydb.open(tmp_path / "twin.duckdb", in_process=True) as twin:
        left, right = other.buffer("b"), twin.buffer("b")
        assert (left.extend({"x": range(4)}) == right.extend({"x": range(4)})).all()
        mixed = Mixture([(left, 1), (right, 1)])
        batch = mixed.sample(8, replace=False)
        ways = [(batch, {}), (batch.ids, {}), (batch.ids.tolist(), {"sources": batch.sources})]
        for favourite, (rows, options) in enumerate(ways):
            assert mixed.set_priorities(rows, batch["x"] == favourite + batch.sources, **options) == 8
            drawn = mixed.sample(20, prioritized=True)
            assert (drawn["x"] == favourite + drawn.sources).all()
        with pytest.raises(replaydb.InvalidInput, match="sources="):
            mixed.set_priorities(batch.ids[:3], 1.0)
        with pytest.raises(replaydb.InvalidInput, match="abs"):
            mixed.set_priorities(batch, 0.5 - batch.sources)
        assert set(left.sample(20, prioritized=True)["x"]) == {2}


def test_weights_undo_the_priorities_and_leave_the_shares(db):
    even, skewed = db.buffer("even", alpha=1), db.buffer("skewed", alpha=1)
    ids = np.concatenate([even.extend({"x": range(6)}), skewed.extend({"x": range(3)})])
    mixed = Mixture([(even, 0.5), (skewed, 0.5)])
    assert mixed.set_priorities(ids, [1, 1, 1, 1, 1, 1, 1, 2, 7]) == 9
    batch = mixed.sample(400, prioritized=True, beta=1, rng=0)
    mass = batch.weights * batch.probabilities * np.where(batch.sources, 3, 6)
    np.testing.assert_allclose(mass, mass[0])
    assert batch.weights.max() == pytest.approx(1)


def test_gaps_text_and_arrays_of_any_length_are_kept(db):
    short = db.buffer("short", fields={"tokens": ("int16", (None,)), "text": str, "label": "int8"})
    long = db.buffer("long", fields={"label": "int64", "text": str, "tokens": ("int64", (None,))})
    short.add({"tokens": [1], "text": "a"})
    long.add({"tokens": [2**40, 3], "text": "b", "label": 5})
    batch = Mixture([(short, 1), (long, 1)]).sample(2)
    assert [(tokens.dtype, tokens.tolist()) for tokens in batch["tokens"]] == [("int64", [1]), ("int64", [2**40, 3])]
    assert batch.padded("tokens", 0)[0].tolist() == [[1, 0], [2**40, 3]]
    assert batch["text"].tolist() == ["a", "b"] and batch.filled("label", -1).tolist() == [-1, 5]


def test_sources_that_do_not_agree_are_refused_by_name(db):
    plain, noted, later = walks(db, "plain", 0, int), walks(db, "noted", 0, int, note=range(10)), db.episodes("later")
    with pytest.raises(replaydb.InvalidInput, match=r"'plain' in .* and 'noted' in .*'note' is missing"):
        Mixture([(plain, 1), (noted, 1)])
    assert list(Mixture([(plain, 1), (noted, 1)], fields=["obs", "discount"]).sample(4)) == ["obs", "discount"]
    with pytest.raises(replaydb.InvalidInput, match="no field 'ob'"):
        Mixture([(plain, 1), (noted, 1)], fields=["ob"]).sample(4)
    mixed = Mixture([(plain, 1), (later, 1)])
    with pytest.raises(replaydb.Empty, match="'later'"):
        mixed.sample(4)
    later.add_episode(np.zeros((2, 3)), [0], [0])
    with pytest.raises(replaydb.InvalidInput, match=r"'obs' is numbers of shape \(\) .* shape \(3,\)"):
        mixed.sample(4)
    rows = db.buffer("rows")
    rows.add({"obs": 7})
    both = Mixture([(plain, 1), (rows, 1)], fields=["obs"])
    assert both.sample(2)["obs"][1] == 7
    with pytest.raises(replaydb.InvalidType, match="'rows' cannot be drawn with n_step="):
        both.sample(2, n_step=3)
    for sources in ([], [(plain, 0)], [(plain, -1)], [(plain, np.nan)], [plain, rows], plain, [(db.search("s"), 1)]):
        with pytest.raises((replaydb.InvalidInput, replaydb.InvalidType), match="share"):
            Mixture(sources)
