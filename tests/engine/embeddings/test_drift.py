"""A fit never hurts: recall through a store, beside that of the same store with learning turned off."""

import re
from pydoc_data.topics import topics

import numpy as np
import pytest

import replaydb
from replaydb._features.embeddings.codes.fits import learner
from support import shared_data
from vectors import isotropic, recall_at_10, steep

pytestmark = pytest.mark.slow

DIM = 96
HALF = 3000
QUERIES = 300


@pytest.fixture(scope="module")
def db(tmp_path_factory):
    with replaydb.open(tmp_path_factory.mktemp("drift") / "run.duckdb", in_process=True) as store:
        yield store


@pytest.fixture
def gains(db, monkeypatch):
    """What fits add to recall among these phases' rows, for the queries held back from the end of each phase."""

    def recalls(phases, bits):
        vectors = np.vstack([phase[:-QUERIES] for phase in phases])
        buffer = db.buffer("b", embedding="e", bits=bits, keep_exact=False)
        ids = buffer.extend({"e": vectors})
        found = np.array([recall_at_10(buffer, ids, vectors, phase[-QUERIES:]) for phase in phases])
        assert db.check() == []
        db.drop("b")
        return found

    def measure(phases, bits):
        with_fits = recalls(phases, bits)
        monkeypatch.setattr(learner, "MAX_FITS", 0)
        without = recalls(phases, bits)
        print(f"recall@10 by phase: {with_fits.round(3)} with fits, {without.round(3)} without")
        return with_fits - without

    return measure


def around(centres, count, spread):
    noise = isotropic(count, centres.shape[1], seed=5) / np.sqrt(centres.shape[1])
    centres = centres / np.linalg.norm(centres, axis=1, keepdims=True)
    return centres[np.random.default_rng(6).integers(len(centres), size=count)] + spread * noise


FIRST = steep(HALF, DIM)
LATER = {
    "other axes": steep(HALF, DIM, seed=1),
    "isotropic": isotropic(HALF, DIM),
    "shifted": steep(2 * HALF, DIM)[HALF:] + 0.2,
    "mutations of a few": around(FIRST[:30], HALF, 0.3),
}


@pytest.mark.parametrize("bits", [2, 4])
@pytest.mark.parametrize("later", LATER)
def test_a_stream_that_moves_halfway_loses_nothing_in_either_half(gains, later, bits):
    before, after = gains([FIRST, LATER[later]], bits)
    assert before > 0
    assert after >= -0.01


def test_isotropic_vectors_lose_nothing(gains):
    assert gains([isotropic(2 * HALF, DIM)], 4) >= -0.01


def test_a_stream_that_never_stops_turning_loses_nothing(gains):
    angles = np.linspace(0, np.pi, HALF)[:, None]
    turning = np.cos(angles) * FIRST + np.sin(angles) * FIRST[:, ::-1]
    assert gains([turning], 3) >= -0.01


def test_tight_clusters_get_no_fit_that_would_only_tell_the_clusters_apart(gains):
    assert gains([around(isotropic(100, 384), 4000, 0.7)], 2) >= -0.01


def test_real_embeddings_that_move_to_other_axes_gain_in_both_halves(gains):
    rows = np.load(shared_data("embeddings/minilm_docstrings.npy")).astype(np.float32)
    assert (gains([rows[:HALF], rows[HALF:, ::-1]], 2) > 0.01).all()


def test_another_model_on_other_text_gains_too(gains, request):
    """It downloads the model, and embeds the sentences of the Python language reference."""
    transformers, torch = pytest.importorskip("transformers"), pytest.importorskip("torch")
    name, text = "intfloat/e5-small-v2", " ".join(" ".join(topics.values()).split())
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(name), transformers.AutoModel.from_pretrained(name)
    sentences = sorted({part for part in re.split(r"[.,:;] ", text) if 20 < len(part) < 50}, key=lambda s: (len(s), s))
    means, threads = [], torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(threads))
    torch.set_num_threads(1)  # more would only wait for one another on busy cores
    for start in range(0, len(sentences), 64):
        batch = tokenizer([f"query: {s}" for s in sentences[start : start + 64]], padding=True, return_tensors="pt")
        with torch.no_grad():
            means.append((model(**batch).last_hidden_state * batch["attention_mask"][..., None]).sum(1).numpy())
    assert gains([np.random.default_rng(0).permutation(np.vstack(means))], 2) > 0
