"""The structures behind sampling and lookup, each against the obvious slow way."""

import os

import numpy as np
import pytest

from frequencies import follows
from replaydb._core import score_keys
from replaydb._core.structures.digests import DigestMap
from replaydb._core.structures.idmap import IdMap
from replaydb._core.structures.live_order import LiveOrder
from replaydb._core.structures.sumtree import SumTree


def test_live_order_selects_the_kth_live_position():
    rng, order, alive = np.random.default_rng(0), LiveOrder(), np.ones(200_000, bool)
    for step, count in enumerate([3, 50, 40_000, *rng.choice([1, 2, 30, 900], 200)]):
        live = np.flatnonzero(alive)
        gone = rng.permutation(live[:count]) if step < 2 else rng.choice(live, count, replace=False)
        order.remove(gone)
        alive[gone] = False
        if step % 3:
            ranks = np.r_[0, rng.integers(alive.sum(), size=200), alive.sum() - 1]
            assert (order.select(ranks) == np.flatnonzero(alive)[ranks]).all()


def test_id_map_finds_live_ids_among_colliding_and_dead_ones():
    rng, found = np.random.default_rng(1), IdMap()
    ids = np.r_[np.arange(3000), np.arange(1, 3001) << 20, np.arange(100)]
    alive = np.r_[np.zeros(100, bool), rng.random(len(ids) - 100) < 0.8]
    for end in (0, 1, 50, 3000, 3001, len(ids)):
        expected = {row_id: at for at, row_id in enumerate(ids[:end].tolist()) if alive[at]}
        wanted = np.r_[ids, -1, 2**62, 5000]
        assert found.find(wanted, ids[:end], alive[:end]).tolist() == [expected.get(i, -1) for i in wanted.tolist()]


@pytest.mark.parametrize("size", [5, 3000, 150_000])
def test_the_sum_tree_draws_in_proportion_after_updates(size):
    rng = np.random.default_rng(size)
    weights = rng.random(size)
    tree = SumTree(weights, size + 100)
    for _ in range(60):
        positions = np.r_[rng.integers(size, size=3), np.where(weights > 0, weights, 9).argmin()]
        values = rng.choice([0, 1e-9, 0.5, 3], 4) * rng.random(4)
        weights[positions] = values
        tree.update(positions, values)
        assert tree.least() == weights[weights > 0].min(initial=np.inf)
    tree.update(np.array([size - 1]), np.array([size / 10]))
    weights[-1] = size / 10
    draws = tree.draw(200_000, rng)
    assert tree.total() == pytest.approx(weights.sum()) and weights[draws].all()
    for groups in (np.arange(size) % 37, np.arange(size) * 37 // size):
        assert follows(groups[draws], np.bincount(groups, weights))
        assert not follows(groups[draws], np.bincount(groups, weights**0.9))


def test_the_digest_map_keeps_the_latest_result_through_folds():
    digests = [os.urandom(15) + bytes([n % 2]) for n in range(140_000)]
    results = DigestMap(digests[0] * 2, np.array([-1.0, -2.0]), np.array([7, 8]))
    assert (len(results), results.get(digests[0])) == (1, (-1, 7))
    for number, digest in enumerate(digests):
        results.set(digest, number, number)
    results.set(digests[2], 0.5, 2)
    assert len(results) == len(digests) and results.get(digests[2]) == (0.5, 2)
    assert all(results.get(digests[n]) == (n, n) for n in range(0, len(digests), 997))
    assert results.get(bytes(16)) is results.get(b"\xff" * 16) is None


@pytest.mark.parametrize(
    "ascending",
    [
        np.array([-np.inf, -1e300, -1, -5e-324, 0, 5e-324, 2, np.inf]),
        np.array([-2, -0.5, 0.25], "float16"),
        np.array([-(2**62), -1, 0, 2**62]),
        np.array([1, 2**63, 2**63 + 2**20], "uint64"),
        np.array([False, True]),
    ],
)
@pytest.mark.parametrize("goal", ["min", "max"])
def test_merits_sort_best_first_and_turn_back_into_scores(ascending, goal):
    merits = score_keys.merits(ascending, np.zeros(len(ascending), bool), goal)
    best_first = merits if goal == "min" else merits[::-1]
    assert (best_first[:-1] < best_first[1:]).all() and (merits < score_keys.UNRANKED).all()
    assert (score_keys.scores_of(merits, goal, ascending.dtype.name) == ascending.astype(float)).all()


@pytest.mark.parametrize("goal", ["min", "max"])
@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_one_score_gets_the_merit_that_it_would_among_many(goal, dtype):
    scores = np.array([-np.inf, -2.5, -0.0, 0.0, 6e-8, 1, np.inf, np.nan, 3], dtype)
    absent = scores == 3
    alone = [score_keys.merits(scores[[n]], absent[[n]], goal).item() for n in range(len(scores))]
    assert alone == score_keys.merits(scores, absent, goal).tolist()
