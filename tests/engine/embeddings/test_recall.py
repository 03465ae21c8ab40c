"""Recall and code size on real embeddings, through a store that keeps nothing but the codes."""

import numpy as np
import pytest

import replaydb
from support import shared_data
from vectors import recall_at_10


@pytest.fixture(scope="module")
def db(tmp_path_factory):
    with replaydb.open(tmp_path_factory.mktemp("recall") / "run.duckdb", in_process=True) as store:
        yield store
        assert store.check() == []


@pytest.fixture(scope="module")
def embeddings():
    rows = np.load(shared_data("embeddings/minilm_docstrings.npy")).astype(np.float32)
    return rows[:11_000], rows[11_000:]


def recall_of(buffer, vectors, queries):
    return recall_at_10(buffer, buffer.extend({"e": vectors}), vectors, queries)


@pytest.mark.parametrize(("bits", "least", "most_bytes"), [(2, 0.905, 104), (3, 0.95, 152), (4, 0.97, 200)])
def test_codes_alone_reach_their_recall_within_their_size(db, embeddings, bits, least, most_bytes):
    buffer = db.buffer(f"bits{bits}", embedding="e", bits=bits, keep_exact=False)
    recall = recall_of(buffer, *embeddings)
    print(f"{bits} bits: recall@10 {recall:.3f}")
    assert recall >= least
    assert db.sql(f"SELECT max(octet_length(_code)) AS n FROM bits{bits}")["n"][0].as_py() <= most_bytes
    assert buffer.stats().bytes <= 11_000 * (most_bytes + 32)


@pytest.mark.parametrize("bits", [1, 2, 4])
def test_exact_vectors_lift_recall_even_from_coarse_codes(db, embeddings, bits):
    vectors, queries = embeddings
    recall = recall_of(db.buffer(f"exact{bits}", embedding="e", bits=bits), vectors, queries[:200])
    print(f"{bits} bits, re-ranked: recall@10 {recall:.3f}")
    assert recall >= 0.99


def test_recall_survives_a_large_shared_mean(db, embeddings):
    offset = np.random.default_rng(1).normal(size=384).astype(np.float32)  # about 20 times their length
    vectors, queries = embeddings
    buffer = db.buffer("offset", embedding="e", keep_exact=False)
    assert recall_of(buffer, vectors + offset, queries[:200] + offset) >= 0.95
