"""Search over buffer codes, exact similarities and the diverse top-k."""

import tracemalloc

import numpy as np
import pytest

from replaydb._core.errors import InvalidInput
from replaydb._features.embeddings.codes import scan
from replaydb._features.embeddings.codes.codec import Codec
from replaydb._features.embeddings.codes.diverse import diverse_top_k
from replaydb._features.embeddings.codes.ranking import best_first
from replaydb._features.embeddings.codes.scan import METRICS, exact_similarities, nearest
from replaydb._features.embeddings.codes.sketch import Signs
from support import shared_data
from vectors import sketch_of

pytestmark = pytest.mark.filterwarnings("error")


def normal(*shape, seed=1):
    return np.random.default_rng(seed).standard_normal(shape)


def structured(n, dim):
    """Rows with few degrees of freedom, so that, as among real embeddings, each has true neighbours."""
    return normal(n, 16) @ normal(16, dim, seed=2) / 4


def indexed(vectors, bits=4, quantize_prod=False):
    codec = Codec(vectors.shape[1], bits, quantize_prod, 0)
    codes = codec.encode(vectors)
    return codec, codes, sketch_of(codec, codes)


def true_top_10(queries, vectors, metric):
    lengths = np.linalg.norm(vectors, axis=1)
    products = queries @ vectors.T
    if metric == "cosine":
        products /= lengths
    elif metric == "l2":
        products -= lengths**2 / 2
    return np.argpartition(products, -10)[:, -10:]


def recall(found, truth):
    return (found[:, :, None] == truth[:, None, :]).any(axis=1).mean()


@pytest.fixture(scope="module")
def embeddings():
    rows = np.load(shared_data("embeddings/minilm_docstrings.npy")).astype(np.float64)
    return rows[:11_000], rows[11_000:]


def test_recall_survives_a_large_mean_when_rows_arrive_singly(embeddings):
    offset = normal(384)  # about 20 times as long as the embeddings
    vectors, queries = embeddings[0][:6000] + offset, embeddings[1][:200] + offset
    codec = Codec(384, 4, False, 0)
    codes = np.vstack([codec.encode(batch) for batch in np.split(vectors, range(1, 1100))])
    sketch = sketch_of(codec, codes)
    for metric in METRICS:
        found, _ = nearest(codec, codes, sketch, None, queries, 10, metric)
        assert recall(found, true_top_10(queries, vectors, metric)) >= 0.95


SHAPES = {
    "varied norms": lambda rows: rows * np.exp(1.5 * normal(len(rows), 1, seed=3)),
    "large mean": lambda rows: rows + 300,
    "varied residuals": lambda rows: rows * np.exp(normal(len(rows), 1, seed=3)) + 20,
    "drifting mean": lambda rows: rows + 3 * normal(256, seed=4) * (np.arange(len(rows)) < 600)[:, None],
}


@pytest.mark.parametrize("shape", SHAPES)
def test_the_shortlist_keeps_what_a_full_scoring_finds(shape):
    rows = SHAPES[shape](structured(8040, 256))
    vectors, queries = rows[20:-20], np.vstack([rows[:20], rows[-20:]])
    index = indexed(vectors)
    for metric in METRICS:
        full, _ = nearest(*index, None, queries, 10, metric, shortlist_share=1)
        assert recall(nearest(*index, None, queries, 10, metric)[0], full) >= 0.99
        assert recall(full, true_top_10(queries, vectors, metric)) >= 0.85


def test_the_shortlist_tells_apart_a_crowd_of_close_rows():
    rows = normal(2, 384, seed=2)[np.arange(8020) % 2] + 0.3 * structured(8020, 384)
    index, queries = indexed(rows[20:]), rows[:20]
    full, _ = nearest(*index, None, queries, 10, "cosine", shortlist_share=1)
    assert recall(nearest(*index, None, queries, 10, "cosine")[0], full) >= 0.99


@pytest.mark.parametrize("count", [1, 2, 3, 127, 128, 300])
def test_flips_are_counted_exactly_after_rows_are_replaced_and_moved(count):
    is_positive, query = normal(200, 300) > 0, normal(300, seed=2)
    is_positive[70] = query <= 0
    signs, order = Signs(300, 200), np.random.default_rng(0).permutation(200)
    signs.put(np.arange(200), ~is_positive)
    signs.put(order, is_positive[order])
    coordinates = np.random.default_rng(1).permutation(300)[:count]
    flips = signs.take(np.arange(3, 200), 256).count_flips(query, coordinates, slice(64, 197))
    np.testing.assert_array_equal(flips, (is_positive != (query > 0))[67:, coordinates].sum(axis=1))


@pytest.mark.parametrize(("bits", "quantize_prod"), [(1, False), (1, True), (3, True), (8, False)])
def test_rows_find_themselves_whichever_mean_they_name(bits, quantize_prod):
    vectors = normal(5000, 200) + 5
    chosen = np.array([0, 1, 2, 5, 11, 20, 40, 100, 200, 300, 600, 1022, 1023, 4999])
    found, cosines = nearest(*indexed(vectors, bits, quantize_prod), None, vectors[chosen], 1, "cosine")
    np.testing.assert_array_equal(found[:, 0], chosen)
    np.testing.assert_allclose(cosines, 1, atol=0.01 if quantize_prod else 1e-4)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("dim", [1, 2, 3, 65, 600])
def test_similarities_are_close_to_exact_and_best_first(dim, metric):
    vectors, queries = normal(50, dim) + 0.5, normal(3, dim, seed=2)
    found, similarities = nearest(*indexed(vectors, 8), None, queries, 99, metric)
    assert (found.dtype, similarities.dtype, found.shape) == (np.int64, np.float32, (3, 50))
    exact = np.take_along_axis(exact_similarities(queries, vectors, metric), found, axis=1)
    np.testing.assert_allclose(similarities, exact, atol=0.01 * np.abs(exact).max())
    assert (np.diff(similarities) <= 0).all()


@pytest.fixture(scope="module")
def repeats():
    """Seven codes, a thousand times over."""
    codec, codes, sketch = indexed(normal(7, 130))
    return codec, np.tile(codes, (1000, 1)), sketch.take(np.arange(7000) % 7, 7000)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("segment_rows", [64, 5120, 1 << 18])
@pytest.mark.parametrize("share", [None, 1])
def test_ties_go_to_the_lowest_allowed_positions(repeats, metric, segment_rows, share, monkeypatch):
    monkeypatch.setattr(scan, "_SEGMENT_ROWS", segment_rows)
    allowed = (np.arange(7000) % 3 > 0) & (np.arange(7000) >= 100)
    found, _ = nearest(*repeats, allowed, normal(7, 130), 20, metric, shortlist_share=share)
    for row, positions in enumerate(found):
        assert positions.tolist() == [p for p in range(row, 7000, 7) if allowed[p]][:20]


def test_many_queries_answer_as_single_ones_do_from_a_slice_of_larger_arrays():
    codec, codes, sketch = indexed(structured(4200, 160))
    queries = normal(70, 160)
    together, _ = nearest(codec, codes[:4000], sketch, None, queries, 5, "ip")
    copies = codes[:4000].copy(), sketch.take(np.arange(4000), 4000)
    np.testing.assert_array_equal(together, [nearest(codec, *copies, None, q, 5, "ip")[0][0] for q in queries])


def test_results_shrink_to_what_is_allowed():
    index, queries = indexed(normal(9, 8)), normal(2, 8)
    assert sorted(nearest(*index, np.arange(9) > 6, queries, 5, "l2")[0][0]) == [7, 8]
    assert nearest(*index, np.zeros(9, bool), queries, 5, "l2")[0].shape == (2, 0)
    assert nearest(*index, None, queries[:0], 5, "l2")[0].shape == (0, 5)
    assert nearest(*indexed(normal(0, 8)), None, queries, 5, "l2")[1].shape == (2, 0)


def test_a_zero_query_ties_with_everything_but_has_distances(repeats):
    found, cosines = nearest(*repeats, None, np.zeros(130), 3, "cosine")
    assert (found.tolist(), cosines.tolist()) == ([[0, 1, 2]], [[0, 0, 0]])
    shortest = np.linalg.norm(normal(7, 130), axis=1).min()
    assert nearest(*repeats, None, np.zeros(130), 1, "l2")[1] == pytest.approx(-shortest)


def test_extreme_norms_keep_their_direction_and_give_no_nan():
    vectors = normal(6, 32) * np.array([1e300, 1e-300, 1e37, 1e-42, 1, 1e-320])[:, None]
    index = indexed(vectors)
    assert nearest(*index, None, vectors, 1, "cosine")[0].ravel().tolist() == list(range(6))
    assert np.isfinite(index[0].decode(index[1])).all()
    for metric in METRICS:
        assert not np.isnan(nearest(*index, None, vectors, 6, metric)[1]).any()
        assert not np.isnan(exact_similarities(vectors, vectors, metric)).any()


@pytest.mark.parametrize("share", [None, 1])
def test_temporary_memory_grows_far_less_than_the_decoded_size(share):
    codec, codes, sketch = indexed(normal(1100, 384), 2)

    def peak(copies):
        many = np.tile(codes, (copies, 1)), sketch.take(np.tile(np.arange(1100), copies), 1100 * copies)
        tracemalloc.start()
        try:
            nearest(codec, *many, None, normal(12, 384), 10, "l2", shortlist_share=share)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    small = peak(30)
    assert peak(90) - small < 60 * 1100 * 384 * 4 / 5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"metric": "dot"}, "metric must be one of"),
        ({"k": -1}, "k must be"),
        ({"queries": [np.nan] * 8}, "queries must be finite"),
        ({"queries": np.ones(7)}, "queries must have shape"),
        ({"allowed": np.ones(9, int)}, "allowed must be bool"),
        ({"sketch": indexed(normal(8, 8))[2]}, "sketch must describe all 9 codes"),
        ({"shortlist_share": 0}, "shortlist_share must be"),
    ],
)
def test_bad_searches_are_refused_by_name(change, message):
    codec, codes, sketch = indexed(normal(9, 8))
    arguments = {"sketch": sketch, "allowed": None, "queries": np.ones(8), "k": 1, "metric": "ip"}
    with pytest.raises(InvalidInput, match=message):
        nearest(codec, codes, **(arguments | change))


@pytest.mark.parametrize("count", [1, 10, 500, 4000])
def test_ranking_agrees_with_a_stable_sort_even_when_its_sample_misleads(count):
    noise = normal(3100)
    for values in (noise, noise.round(), noise + 100 * (np.arange(3100) % 61 == 0)):
        np.testing.assert_array_equal(best_first(values, count), np.argsort(-values, kind="stable")[:count])


def test_exact_similarities_have_known_values():
    vectors = np.array([[3, 4], [-6, -8], [4, -3], [0, 0]])
    expected = {"cosine": [1, -1, 0, 0], "ip": [25, -50, 0, 0], "l2": [0, -15, -(50**0.5), -5]}
    for metric, values in expected.items():
        np.testing.assert_allclose(exact_similarities([[3, 4]], vectors, metric), [values], atol=1e-6)
    assert exact_similarities([[1e9, 1]], [[1e9, 1.5]], "l2") == -0.5
    assert exact_similarities([[3, 4]], vectors[:0], "l2").shape == (1, 0)


TWINS_AND_OTHERS = np.array([[1, 0], [5, 0], [0, 1], [-1, 0]])


@pytest.mark.parametrize(
    ("scores", "diversity", "picks"),
    [
        ([10, 9, 8, 0], 0, [0, 1, 2, 3]),
        ([10, 9, 8, 0], 0.05, [0, 1, 2, 3]),
        ([10, 9, 8, 0], 0.2, [0, 2, 1, 3]),
        ([10, 9, 8, 0], 1, [0, 3, 2, 1]),
        ([1, 2, 0, 0], 1, [1, 3, 2, 0]),
        ([1e308, 8e307, 6e307, -1e308], 0.2, [0, 2, 1, 3]),
        ([7, 7, 7, 7], 0, [0, 1, 2, 3]),
        ([7, 7, 7, 7], 0.1, [0, 3, 2, 1]),
        ([-np.inf, 1, 2, np.inf], 0, [3, 2, 1, 0]),
        ([np.inf, np.inf, -np.inf, -np.inf], 0.5, [0, 3, 1, 2]),
        ([np.nan, 1, np.nan, 2], 0.5, [3, 1]),
        ([np.nan] * 4, 0.5, []),
    ],
)
def test_diverse_top_k_follows_its_rule(scores, diversity, picks):
    assert diverse_top_k(scores, TWINS_AND_OTHERS, 9, diversity).tolist() == picks
    assert diverse_top_k(scores, TWINS_AND_OTHERS, 2, diversity).tolist() == picks[:2]


@pytest.mark.parametrize("diversity", [-0.1, 1.1, np.nan, "high"])
def test_diversity_outside_zero_to_one_is_refused(diversity):
    with pytest.raises(InvalidInput, match="diversity must be"):
        diverse_top_k([1, 2, 3, 4], TWINS_AND_OTHERS, 2, diversity)
