"""Embedding fields: what is stored, what `nearest` finds, and what evicted rows leave behind."""

import pickle

import numpy as np
import pytest

import replaydb
from vectors import recall_at_10, steep

DIM = 64
CODE = DIM // 2 + 8  # at 4 bits
CODE_ROW = 32 + 8 + CODE
ROW = 32 + 4 * DIM + 8 + CODE  # with a float32 embedding and an int64 beside it


def vectors(count, seed=0, dim=DIM):
    return np.random.default_rng(seed).normal(size=(count, dim)).astype(np.float32)


def fill(buffer, embeddings, first=0):
    return buffer.extend({"e": embeddings, "n": first + np.arange(len(embeddings))})


def cosines(a, b):
    return np.vecdot(a, b) / np.linalg.norm(a, axis=-1) / np.linalg.norm(b, axis=-1)


def compressed_ids(db, name="b"):
    return sorted(db.sql("SELECT _id FROM meta.codes WHERE collection = ?", [name])["_id"].to_pylist())


# What is stored


def test_a_row_keeps_its_exact_vector_and_is_charged_for_its_code(db):
    buffer, given = db.buffer("b", embedding="e"), vectors(20)
    batch = buffer.get(fill(buffer, given))
    assert list(batch) == list(buffer.fields) == ["e", "n"]
    np.testing.assert_array_equal(batch["e"], given)
    assert buffer.stats().bytes == 20 * ROW
    rows = db.sql("SELECT DISTINCT octet_length(_code) AS code, _bytes, len(e) AS dim FROM b").to_pylist()
    assert rows == [{"code": CODE, "_bytes": ROW, "dim": DIM}]


@pytest.mark.also_on("ray")
def test_without_keep_exact_only_the_code_is_stored_and_every_read_decodes_it(site):
    buffer, given = site.db.buffer("b", embedding="e", keep_exact=False, score="n"), vectors(40)
    ids = fill(buffer, given)
    decoded = buffer.get(ids)["e"]
    assert decoded.dtype == np.float32
    assert 0.98 < cosines(decoded, given).min() < 0.9999
    assert buffer.stats().bytes == 40 * (ROW - 4 * DIM)
    assert "e" not in site.db.sql("FROM b").column_names
    buffer = site.reopen().buffer("b")
    reads = [buffer.sample(9, 0), buffer.top_k(9), next(buffer.batches(9, 0)), buffer.nearest(given[0], 9)]
    for batch in [*reads, buffer.to_dict()]:
        np.testing.assert_allclose(batch["e"], decoded[batch["n"]], atol=1e-5)


@pytest.mark.parametrize("keep_exact", [True, False])
def test_lists_and_integer_vectors_are_embeddings_too(db, keep_exact):
    buffer = db.buffer("b", embedding="e", keep_exact=keep_exact, bits=8)
    first = buffer.add({"e": [3, 0, 1]})
    assert buffer.get([first])["e"].tolist() == [[3, 0, 1]]
    second = buffer.add({"e": [0.5, 2.5, 0]})  # the field widens
    assert [batch.ids.tolist() for batch in buffer.nearest([[3, 0, 1], [0, 1, 0]], 1)] == [[first], [second]]
    np.testing.assert_allclose(buffer.get([first, second])["e"], [[3, 0, 1], [0.5, 2.5, 0]], atol=0.05)


BAD_EMBEDDINGS = [[np.nan, 0], [np.inf, 1], [0, 0], 1.0, [[1.0, 2.0]], [], "text", b"xy", {"inner": [1.0, 2.0]}]


def test_a_bad_embedding_is_refused_by_name_and_nothing_is_stored(db, subtests):
    buffer, search = db.buffer("b", embedding="vec"), db.search("s", embedding="vec")
    writes = (
        lambda bad: buffer.add({"vec": bad}),
        lambda bad: buffer.extend({"vec": [[1.0, 2.0], bad]}),
        lambda bad: buffer.stage({"vec": [bad]}),
        lambda bad: search.record("a", 1.0, {"vec": bad}),
    )
    for held in (0, 1):
        for bad in BAD_EMBEDDINGS:
            with subtests.test(f"{bad!r} beside {held} rows"):
                for write in writes:
                    with pytest.raises(replaydb.InvalidInput, match="'vec"):
                        write(bad)
                assert (len(buffer), len(buffer.fields), search.lookup("a")) == (held, held, None)
        buffer.add({"vec": [1.0, 2.0]})
        search.record("b", 1.0, {"vec": [1.0, 2.0]})


def test_an_embedding_that_rounds_to_zero_is_refused(db):
    buffer = db.buffer("b", embedding="e", fields={"e": ("float16", 2)})
    with pytest.raises(replaydb.InvalidInput, match="all zeros as float16"):
        buffer.add({"e": [1e-30, 0]})


@pytest.mark.parametrize(
    "settings",
    [{"fields": {"e": ("float32", (None,))}}, {"fields": {"e": str}}, {"fields": {"x": int}}, {"score": "e"}],
    ids=repr,
)
def test_settings_that_cannot_give_a_vector_are_refused(db, settings):
    with pytest.raises(replaydb.InvalidInput, match="'e'"):
        db.buffer("b", embedding="e", **settings)
    assert "b" not in db


def test_the_size_that_must_fit_the_budget_is_the_stored_one(db):
    with pytest.raises(replaydb.InvalidInput, match=f"{ROW} bytes"):
        db.buffer("b", budget=ROW - 1, embedding="e").add({"e": vectors(1)[0], "n": 0})
    coded = db.buffer("c", budget=ROW - 1, embedding="e", keep_exact=False)
    assert coded.get([coded.add({"e": vectors(1)[0], "n": 0})])["n"] == [0]


@pytest.mark.also_on("ray")
def test_staged_rows_are_charged_for_their_codes_and_found_once_published(site):
    buffer, given = site.db.buffer("b", embedding="e"), vectors(30)
    ids = buffer.stage({"e": given, "n": np.arange(30)})
    assert (buffer.stats().bytes, len(buffer.nearest(given[0]))) == (30 * ROW, 0)
    buffer = site.reopen().buffer("b")
    buffer.refresh()
    assert [batch.ids[0] for batch in buffer.nearest(given, 1)] == ids.tolist()


# Search


@pytest.mark.parametrize("metric", ["cosine", "ip", "l2"])
@pytest.mark.also_on("ray")
def test_nearest_is_exact_where_exact_vectors_are_kept(db, metric):
    buffer, queries = db.buffer("b", embedding="e"), vectors(70, 1)
    given = vectors(300) * np.linspace(0.5, 2, 300, dtype=np.float32)[:, None]
    fill(buffer, given)
    for query, batch in zip(queries, buffer.nearest(queries, 5, metric=metric), strict=True):
        truth = {"cosine": cosines(given, query), "ip": given @ query, "l2": -np.linalg.norm(given - query, axis=1)}
        best = np.argsort(-truth[metric])[:5]
        assert batch["n"].tolist() == best.tolist()
        np.testing.assert_allclose(batch.similarities, truth[metric][best], rtol=1e-5)
        assert not batch.compressed.any()


@pytest.mark.also_on("ray")
def test_nearest_gives_what_there_is(db):
    buffer = db.buffer("b", embedding="e")
    assert len(buffer.nearest([1, 0])) == 0
    buffer.add({"n": 0})
    with pytest.raises(replaydb.InvalidInput, match="embedding"):
        buffer.nearest(np.eye(2))
    ids = buffer.extend({"e": [[1.0, 0.0], None, [2.0, 0.0], [0.0, 1.0]], "n": [1, 2, 3, 4]})
    batch = pickle.loads(pickle.dumps(buffer.nearest([1, 0], 10**9)))
    assert (batch.ids.tolist(), batch.similarities.tolist()) == (ids[[0, 2, 3]].tolist(), [1, 1, 0])
    assert len(buffer.nearest([1, 0], 0)) == 0
    assert buffer.nearest(np.zeros((0, 2))) == []


BAD_QUERIES = [
    ({"vector": [1, 2, 3]}, "'e' has 2 numbers, but the query has 3"),
    ({"vector": [np.nan, 1]}, "NaN"),
    ({"vector": [0, 0]}, "all zeros"),
    ({"vector": "text"}, "real numbers"),
    ({"vector": [[1, 2], [3]]}, "rectangular"),
    ({"vector": 1.0}, "shape"),
    ({"k": -1}, "k must"),
    ({"metric": "cos"}, "metric must"),
]


def test_a_bad_query_is_refused(db, subtests):
    buffer = db.buffer("b", embedding="e")
    buffer.add({"e": [1.0, 0.0]})
    for arguments, message in BAD_QUERIES:
        with subtests.test(message), pytest.raises(replaydb.InvalidInput, match=message):
            buffer.nearest(**{"vector": [1, 0]} | arguments)


@pytest.mark.also_on("ray")
def test_a_collection_without_an_embedding_says_so(db):
    with pytest.raises(replaydb.InvalidInput, match="embedding"):
        db.buffer("b").nearest([1, 0])
    with pytest.raises(replaydb.InvalidInput, match="embedding"):
        db.search("s").diverse_top_k(2)


@pytest.mark.also_on("ray")
def test_where_selects_among_whole_rows_only(db):
    buffer, given = db.buffer("b", capacity=48, embedding="e", evict="fifo"), vectors(60)
    fill(buffer, given)
    assert buffer.nearest(given[3], 1).compressed.all()
    assert not buffer.nearest(given[3], 60, compressed=False).compressed.any()
    batch = buffer.nearest(given[3], 60, where="n % 2 = ?", params=[1])
    assert sorted(batch["n"]) == list(range(13, 60, 2))


def test_search_keeps_up_with_turnover(db):
    buffer, given = db.buffer("b", capacity=300, embedding="e", keep_exact=False, max_codes=200), vectors(4000)
    ids = np.zeros(0, np.int64)
    for start in range(0, 4000, 250):
        ids = np.concatenate([ids, fill(buffer, given[start : start + 250], start)])
        if start >= 500:
            held = np.concatenate([buffer.ids(), compressed_ids(db)])[::23]
            assert [batch.ids[0] for batch in buffer.nearest(given[ids.searchsorted(held)], 1)] == held.tolist()


def test_near_duplicate_answers_before_an_evaluation_is_paid_for(db):
    search, given = db.search("s", capacity=2, keep_best=0, embedding="e", max_codes=9), vectors(5)
    assert search.near_duplicate(given[0]) is None
    search.record_many(list("abcd"), [1, 2, 3, 4], {"e": given[:4]})
    evicted, held, new = (search.near_duplicate(given[[n]] + 0.01) for n in (0, 3, 4))
    assert (evicted["action"][0], evicted["score"][0], evicted.compressed[0]) == ("a", 1, True)
    assert (held["action"][0], held.compressed[0], new) == ("d", False, None)
    assert search.near_duplicate(given[3] + 0.01, -0.1, metric="l2")
    assert not search.near_duplicate(given[3] + 0.02, -0.1, metric="l2")
    for threshold in (None, 0.1):
        with pytest.raises(replaydb.InvalidInput, match="threshold"):
            search.near_duplicate(given[0], threshold, metric="l2")


@pytest.mark.parametrize("goal", ["max", "min"])
@pytest.mark.also_on("ray")
def test_diverse_top_k_passes_over_copies_of_the_best(db, goal):
    search, sign = db.search("s", goal=goal, embedding="e"), 1 if goal == "max" else -1
    assert len(search.diverse_top_k(2)) == 0
    embeddings = [None, [1.0, 0.0], [1.0, 0.01], [0.0, 1.0], [-1.0, 0.0]]
    search.record_many(
        ["blind", "best", "copy", "other", "poor"], sign * np.array([11, 10, 9.9, 9, -99]), {"e": embeddings}
    )
    assert search.diverse_top_k(2, 0)["action"].tolist() == ["best", "copy"]
    assert search.diverse_top_k(2, 0.3)["action"].tolist() == ["best", "other"]
    assert search.diverse_top_k(2, 1)["action"].tolist() == ["best", "poor"]
    assert search.diverse_top_k(2, 1, candidates=4)["action"].tolist() == ["best", "other"]
    assert search.diverse_top_k(1, where="action_str != ?", params=['"best"'])["action"].tolist() == ["copy"]


# Compress before forgetting


def test_evicted_rows_are_found_but_never_sampled(site):
    budget, given = 40_000, vectors(500)
    buffer = site.db.buffer("b", budget=budget, evict="fifo", score="n", embedding="e")
    ids = fill(buffer, given)
    codes = budget // 4 // CODE_ROW
    rows = (budget - codes * CODE_ROW) // ROW
    for _ in range(2):
        stats = buffer.stats()
        assert (stats.rows, stats.compressed, stats.codes_dropped) == (rows, codes, 500 - rows - codes)
        assert (stats.bytes, stats.evicted) == (rows * ROW + codes * CODE_ROW, 500 - rows)
        assert compressed_ids(site.db) == ids[-rows - codes : -rows].tolist()
        batch = buffer.nearest(given[-rows - 1], 500)
        assert (len(batch), batch.ids[0], batch["n"][0]) == (rows + codes, ids[-rows - 1], 499 - rows)
        assert (batch.compressed == (batch["n"] < 500 - rows)).all()
        assert cosines(batch["e"], given[batch["n"]]).min() > 0.98
        assert (np.diff(batch.similarities) <= 0).all()
        assert buffer.sample(2000, 0)["n"].min() == 500 - rows
        assert len(buffer.get(ids, skip_missing=True)) == rows
        assert site.reopen().stats() == [stats]
        buffer = site.db.buffer("b")


def test_codes_age_out_by_lru_across_a_restart(site):
    buffer, given = site.db.buffer("b", capacity=1, embedding="e", max_codes=3), vectors(6)
    ids = fill(buffer, given[:4])
    buffer.nearest(given[0], 1)
    site.reopen(readonly=True).buffer("b").nearest(given[1], 1)  # not a use
    buffer = site.reopen().buffer("b")
    assert buffer.near_duplicate(given[1] + given[5]) is None  # nor is a miss
    fill(buffer, given[4:5])
    assert compressed_ids(site.db) == ids[[0, 2, 3]].tolist()


def test_a_row_found_by_nearest_counts_as_used(db):
    buffer, given = db.buffer("b", capacity=3, embedding="e"), vectors(4)
    fill(buffer, given[:3])
    buffer.nearest(given[0], 1)
    fill(buffer, given[3:], 3)
    assert buffer.to_dict()["n"].tolist() == [0, 2, 3]


def test_a_row_with_no_embedding_is_simply_dropped(db):
    buffer = db.buffer("b", capacity=1, embedding="e", max_codes=9)
    ids = buffer.extend({"e": [[1.0, 0.0], None, [0.0, 1.0]], "n": [0, 1, 2]})
    assert (buffer.stats().evicted, buffer.stats().codes_dropped, compressed_ids(db)) == (2, 0, [ids[0]])
    assert buffer.nearest([1, 0]).present("n").tolist() == [False, True]


def test_new_limits_apply_to_codes_at_once(db):
    buffer = db.buffer("b", budget=40_000, embedding="e")
    fill(buffer, vectors(400))
    assert db.buffer("b", budget=20_000, shrink=True).stats().compressed == 5000 // CODE_ROW
    assert db.buffer("b", max_codes=7, shrink=True).stats().compressed == 7
    stats = db.buffer("b", keep_codes=0, shrink=True).stats()
    assert (stats.compressed, stats.codes_dropped) == (0, stats.evicted)


@pytest.mark.also_on("ray")
def test_a_capacity_alone_bounds_the_codes(db):
    buffer = db.buffer("b", capacity=10, embedding="e")
    fill(buffer, vectors(200))
    assert buffer.stats().compressed == 10 * ROW // 4 // CODE_ROW


def test_codes_go_before_the_best_rows_do(db):
    buffer = db.buffer(
        "b", budget=3 * ROW + 2 * CODE_ROW, score="n", goal="min", keep_best=3, embedding="e", keep_codes=1
    )
    fill(buffer, vectors(20))
    assert (buffer.to_dict()["n"].tolist(), buffer.stats().compressed) == ([0, 1, 2], 2)


def test_codes_make_way_for_a_large_row_and_for_staged_rows(db):
    buffer = db.buffer("b", budget=10_000, embedding="e", fields={"e": ("float32", DIM), "n": int, "blob": bytes})
    fill(buffer, vectors(200))
    large = buffer.add({"blob": bytes(9000)})
    assert (buffer.ids().tolist(), buffer.stats().compressed) == ([large], (1000 - ROW) // CODE_ROW)
    buffer.stage({"blob": [bytes(9600)]})
    assert (buffer.stats().staged, buffer.stats().compressed) == (1, 0)


@pytest.mark.parametrize(
    "settings",
    [{}, {"keep_exact": False}, {"evict": "worst"}, {"keep_best": 4, "keep_codes": 1}, {"capacity": 9, "keep_best": 2}],
    ids=repr,
)
@pytest.mark.parametrize("sized", [False, True])
def test_the_outcome_does_not_depend_on_how_adds_travel(db, settings, sized):
    rng = np.random.default_rng(3)
    rows = [
        {"e": vector if n % 7 != 3 else None, "n": int(rng.integers(1000))}
        | ({"blob": bytes(int(rng.integers(75) ** 2))} if sized else {})
        for n, vector in enumerate(vectors(120))
    ]
    outcomes = []
    for name in ("apart", "together"):
        buffer = db.buffer(name, budget=6000, score="n", embedding="e", **settings)
        for row in rows:
            buffer.add(row)
            assert name == "together" or buffer.stats().bytes <= 6000
        query = f"SELECT n, _code FROM {name} UNION ALL SELECT -1 - score, code FROM meta.codes WHERE collection = ?"
        stats = buffer.stats()
        outcomes.append((db.sql(f"{query} ORDER BY 1, 2", [name]).to_pylist(), stats.bytes, stats.codes_dropped))
    assert outcomes[0] == outcomes[1]


@pytest.mark.also_on("ray")
def test_clearing_takes_the_codes_too(db):
    buffer, given = db.buffer("b", capacity=5, embedding="e"), vectors(20)
    fill(buffer, given)
    buffer.clear()
    assert (buffer.stats().bytes, len(buffer.nearest(given[0]))) == (0, 0)
    assert fill(buffer, given[:1]).tolist() == buffer.nearest(given[0]).ids.tolist()


# Searches


def test_a_compressed_sample_gives_its_action_score_and_rank(db):
    search, given = db.search("s", reference=10, capacity=1, keep_best=0, embedding="e", max_codes=9), vectors(3)
    with pytest.warns(UserWarning, match="leaves out actions"):
        search.record_many([{"lr": 0.1}, "x" * 70_000, "held"], [5, 6, 7], {"e": given, "n": [1, 2, 3]})
    short, long, _ = search.nearest(given, 1)
    assert (short["action"][0], short["score"][0], short["rank"][0]) == ({"lr": 0.1}, 5, 0.5)
    assert (long["action"][0], long.present("action")[0], long["score"][0]) == (None, False, 6)
    assert not short.present("n")[0]
    assert db.sql("SELECT count(*) AS n FROM meta.codes JOIN meta.ledger USING (digest)")["n"].to_pylist() == [2]


@pytest.mark.parametrize("again", [{"score": 9}, {"score": 9, "replay": False}, {"score": np.nan}], ids=repr)
def test_an_action_recorded_again_loses_its_compressed_twin(db, again):
    search, given = db.search("s", capacity=1, keep_best=0, embedding="e", max_codes=9), vectors(2)
    search.record_many(["a", "b"], [1, 2], {"e": given})
    assert search.nearest(given[0], 1)["score"] == [1]
    search.record("a", fields={"e": given[0]}, **again)
    assert 1 not in search.nearest(given[0])["score"]


@pytest.mark.parametrize("keep_exact", [True, False])
def test_recording_again_encodes_a_new_embedding_and_keeps_an_omitted_one(site, keep_exact):
    search, given = site.db.search("s", embedding="e", keep_exact=keep_exact), vectors(103)
    search.record_many(range(100), range(100), {"e": given[:100]})
    assert search.nearest(given[0], 1)["action"] == [0]
    search.record(0, 5, {"e": given[100]})
    search.record(1, 5, on_policy=True)
    for _ in range(2):
        found = search.nearest(given[[100, 1, 0]], 1)
        assert [batch["action"][0] for batch in found[:2]] == [0, 1]
        assert found[2].similarities[0] < 0.6
        assert cosines(search.recent(1)["e"][0], given[1]) > 0.98
        search = site.reopen().search("s")


def test_searches_that_share_a_table_keep_their_own_codes(db):
    for dim, name in ((8, "small"), (600, "large")):
        db.search(name, embedding="e", bits=3, quantize_prod=True).record_many(
            "a b".split(), [1, 2], {"e": vectors(2, dim=dim)}
        )
    db.drop("small")
    assert db.search("large").nearest(vectors(2, dim=600)[1], 1)["action"] == ["b"]


# Fits


def test_a_collection_learns_a_fit_unasked_and_keeps_it(site):
    buffer, given = site.db.buffer("b", embedding="e", keep_exact=False, bits=2), steep(5100, DIM)
    given, queries = given[:5000], given[5000:]
    ids = fill(buffer, given[:500])
    assert buffer.stats().fits == 0 and buffer.stats().fit_bytes > 500 * DIM * 2  # the sample so far
    ids = np.concatenate([ids, *(fill(buffer, part) for part in np.split(given[500:], 9))])
    stats, decoded = buffer.stats(), buffer.get(ids)["e"]
    assert stats.fits >= 1 and stats.fit_bytes < stats.fits * 200_000
    assert stats.bytes == 5000 * (32 + 8 + DIM // 4 + 8)
    assert cosines(decoded, given)[-500:].mean() > 0.97 > 0.95 > cosines(decoded, given)[:500].mean()
    assert recall_at_10(buffer, ids, given, queries) > 0.675  # 0.66 without a fit

    buffer = site.reopen().buffer("b")
    assert buffer.stats() == stats
    np.testing.assert_array_equal(buffer.get(ids)["e"], decoded)


def test_searches_between_writes_see_fitted_rows_that_were_evicted_or_updated(db):
    buffer, given = db.buffer("b", embedding="e", capacity=400, evict="fifo", max_codes=5000), steep(3001, DIM)
    ids = []
    for start in range(0, 3000, 250):
        ids += fill(buffer, given[start : start + 250]).tolist()
        asked = np.arange(0, len(ids), 97)
        assert [batch.ids[0] for batch in buffer.nearest(given[asked], 1)] == [ids[row] for row in asked]
    buffer.update([ids[-1]], {"e": given[3000:]})
    assert buffer.near_duplicate(given[3000]).ids == [ids[-1]]
    assert buffer.near_duplicate(given[2999]) is None
    assert buffer.near_duplicate(given[2500], threshold=0.998).compressed == [True]
