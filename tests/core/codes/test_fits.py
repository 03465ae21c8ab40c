"""The fits that a codec learns from its own rows."""

import numpy as np
import pytest

from replaydb._core.errors import InvalidInput
from replaydb._features.embeddings.codes.codec import Codec
from replaydb._features.embeddings.codes.fits import learner
from replaydb._features.embeddings.codes.fits.fit import allocate
from replaydb._features.embeddings.codes.scan import METRICS, nearest
from vectors import documented_decoder, isotropic, sketch_of, steep

pytestmark = pytest.mark.filterwarnings("error")


def arrays_of(codec):
    return codec.fixed_arrays() | codec.changing_arrays()


def squared_errors(codec, codes, vectors):
    return np.sum((codec.decode(codes) - vectors) ** 2, axis=1) / np.sum(vectors**2, axis=1)


@pytest.fixture(scope="module")
def fitted():
    codec, vectors = Codec(48, 3, False, 0), steep(1500, 48)
    return codec, codec.encode(vectors), vectors


def test_the_first_rows_are_coded_as_without_fits_and_the_later_ones_closer(fitted, monkeypatch):
    codec, codes, vectors = fitted
    monkeypatch.setattr(learner, "MAX_FITS", 0)
    even = Codec(48, 3, False, 0)
    even_codes = even.encode(vectors)
    np.testing.assert_array_equal(codes[:1024], even_codes[:1024])
    errors, even_errors = squared_errors(codec, codes, vectors), squared_errors(even, even_codes, vectors)
    assert errors[1024:].mean() < 0.75 * even_errors[1024:].mean()


@pytest.mark.parametrize(("dim", "bits"), [(16, 2), (33, 3), (50, 5), pytest.param(530, 2, marks=pytest.mark.slow)])
def test_fitted_codes_follow_the_documented_decoder_and_find_themselves(dim, bits):
    codec, vectors = Codec(dim, bits, False, 0), steep(1060, dim) + 0.01
    codes = codec.encode(vectors)
    assert (codes[1024:, -2] % 16 == 11).mean() > 0.3
    decoded, decode, arrays = codec.decode(codes[1020:]), documented_decoder(), arrays_of(codec)
    np.testing.assert_allclose([decode(code, arrays) for code in codes[1020:]], decoded, atol=1e-5)
    np.testing.assert_allclose(np.linalg.norm(decoded, axis=1), np.linalg.norm(vectors[1020:], axis=1), rtol=1e-5)
    np.testing.assert_allclose([codec.decode(code)[0] for code in codes[1020:]], decoded, atol=1e-6)
    found, cosines = nearest(codec, codes, sketch_of(codec, codes), None, vectors[1020:], 1, "cosine")
    assert (found[:, 0] == np.arange(1020, 1060)).mean() > 0.9
    np.testing.assert_allclose(cosines, 1, atol=0.001)


def test_codes_do_not_depend_on_batching_or_restarts_across_two_fits():
    vectors = np.vstack([steep(1200, 24), steep(3000, 24, seed=1)])
    whole = Codec(24, 4, False, 0)
    expected = whole.encode(vectors)
    assert len(whole.fits) == 2
    codec, codes = Codec(24, 4, False, 0), []
    for batch in np.split(vectors, [3, 700, 1023, 1024, 1025, 1026, 1500, 1503, 3000]):
        codec = Codec.from_arrays(arrays_of(codec))
        codes.append(codec.encode(batch))
    np.testing.assert_array_equal(np.vstack(codes), expected)


@pytest.mark.parametrize("metric", METRICS)
def test_equal_fitted_codes_tie(fitted, metric):
    codec, codes, vectors = fitted
    repeats = np.tile(codes[-7:], (1000, 1))
    found, _ = nearest(codec, repeats, sketch_of(codec, repeats), None, vectors[-7:], 20, metric)
    np.testing.assert_array_equal(found, found[:, :1] + 7 * np.arange(20))
    assert found[:, 0].max() < 7


@pytest.mark.parametrize(
    ("vectors", "bits", "quantize_prod"),
    [
        pytest.param(isotropic(1100, 32), 4, False, id="isotropic"),
        pytest.param(np.ones((1100, 32)), 4, False, id="all the same"),
        pytest.param(steep(1100, 15), 4, False, id="short"),
        pytest.param(steep(1100, 32), 1, False, id="1 bit"),
        pytest.param(steep(1100, 32), 8, False, id="8 bits"),
        pytest.param(steep(1100, 32), 4, True, id="quantize_prod"),
    ],
)
def test_no_fit_is_made_where_none_would_help(vectors, bits, quantize_prod):
    codec = Codec(vectors.shape[1], bits, quantize_prod, 0)
    codec.encode(vectors)
    assert codec.fits == []


ODD_STREAMS = {
    "three vectors": np.tile(isotropic(3, 32), (500, 1)),
    "a plane": isotropic(1500, 2) @ isotropic(2, 32),
    "one-hot": np.eye(32)[np.random.default_rng(0).zipf(1.5, 1500) % 32],
    "dead coordinates that wake": steep(1500, 32) * ((np.arange(32) < 8) | (np.arange(1500) > 1300)[:, None]),
    "wild norms": steep(1500, 32) * np.logspace(-30, 30, 1500)[:, None],
}


@pytest.mark.parametrize("stream", ODD_STREAMS)
def test_odd_streams_decode_at_least_as_well_as_without_fits(stream, monkeypatch):
    vectors, codec = ODD_STREAMS[stream].astype(np.float64), Codec(32, 3, False, 0)
    codes = codec.encode(vectors)
    _, cosines = nearest(codec, codes, sketch_of(codec, codes), None, vectors[-20:], 1, "cosine")
    np.testing.assert_allclose(cosines, 1, atol=0.001)
    monkeypatch.setattr(learner, "MAX_FITS", 0)
    even = Codec(32, 3, False, 0)
    assert squared_errors(codec, codes, vectors).mean() <= squared_errors(even, even.encode(vectors), vectors).mean()


def test_a_steady_stream_keeps_its_one_fit():
    codec = Codec(32, 4, False, 0)
    codec.encode(steep(25_000, 32))
    assert (len(codec.fits), codec.changing_arrays()["fit_round"] > 1) == (1, True)


@pytest.mark.slow
def test_learning_ends_with_the_fifth_fit():
    codec = Codec(24, 4, False, 0)
    for seed in range(7):
        vectors = steep(2500 << min(seed, 5), 24, seed)
        codes = codec.encode(vectors)
        assert squared_errors(codec, codes[-500:], vectors[-500:]).mean() < 0.011
    assert len(codec.fits) == 5
    assert not any(name.startswith("fit_sample") for name in codec.changing_arrays())


@pytest.mark.parametrize("code_bytes", [1, 7, 30, 52])
def test_bits_fill_each_byte_once_and_favour_the_widest_axes(code_bytes):
    bits, offsets = allocate(1 / np.arange(1, 61) ** 1.5, code_bytes)
    taken = np.concatenate([offset + np.arange(width) for width, offset in zip(bits, offsets, strict=True)])
    assert sorted(taken) == list(range(8 * code_bytes))
    assert (offsets % 8 + bits <= 8).all()
    assert bits[:10].sum() > bits[-10:].sum()


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("fit_0_bits", lambda bits: bits + 1, "bits that fill 18 bytes"),
        ("fit_0_deviations", lambda deviations: 0 * deviations, "positive deviations"),
        ("fit_0_axes", lambda axes: axes[1:], "must have shape"),
        ("fit_sample_0", lambda rows: rows[:, 1:], "rows of 48 numbers"),
    ],
)
def test_damaged_arrays_are_refused(fitted, name, damage, message):
    arrays = arrays_of(fitted[0])
    with pytest.raises(InvalidInput, match=message):
        Codec.from_arrays(arrays | {name: damage(arrays[name])})


def test_many_queries_get_the_similarities_that_single_ones_do(fitted):
    codec, codes, vectors = fitted
    index, queries = (codec, codes, sketch_of(codec, codes), None), vectors[:9] + vectors[-9:]
    singly = [nearest(*index, query, 30, "ip")[1][0] for query in queries]
    np.testing.assert_allclose(nearest(*index, queries, 30, "ip")[1], singly, rtol=1e-5)
