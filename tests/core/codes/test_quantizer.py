"""Plain codes and buffer codes: their error, their bias and their format."""

import io

import numpy as np
import pytest

from replaydb._core.errors import InvalidInput
from replaydb._features.embeddings.codes.codebook import lloyd_max_codebook
from replaydb._features.embeddings.codes.codec import Codec
from replaydb._features.embeddings.quantizer import Quantizer
from vectors import documented_decoder

pytestmark = pytest.mark.filterwarnings("error")

PAPER_ERRORS = {1: 0.363, 2: 0.117, 3: 0.0345, 4: 0.0095}


def normal(*shape, seed=1):
    return np.random.default_rng(seed).standard_normal(shape)


def norms(rows):
    return np.linalg.norm(rows.astype(np.float64), axis=-1)


def unit_vectors(n, dim, seed=1):
    rows = normal(n, dim, seed=seed)
    return rows / norms(rows)[:, None]


def squared_error(coder, vectors):
    """The mean, relative to each vector's own norm."""
    return np.mean((norms(coder.decode(coder.encode(vectors)) - vectors) / norms(vectors)) ** 2)


def through_a_file(arrays):
    file = io.BytesIO()
    np.savez(file, **arrays)
    file.seek(0)
    return dict(np.load(file, allow_pickle=False))


@pytest.fixture(scope="module")
def documented_decode():
    return documented_decoder()


@pytest.mark.parametrize("bits", PAPER_ERRORS)
@pytest.mark.parametrize("dim", [384, 777])
def test_squared_error_matches_the_paper(dim, bits):
    error = squared_error(Quantizer(dim, bits, rng=0), unit_vectors(200, dim))
    assert error == pytest.approx(PAPER_ERRORS[bits], rel=0.05)


@pytest.mark.parametrize("dim", [384, 513, 1023, 8192, 32_768])
def test_spiky_and_flat_vectors_fare_like_random_ones(dim):
    quantizer = Quantizer(dim, 2, rng=0)
    for vectors in (np.eye(16, dim), np.eye(16, dim, dim - 16), 1 + np.eye(16, dim) * dim**0.5 / 4):
        assert squared_error(quantizer, vectors) == pytest.approx(PAPER_ERRORS[2], rel=0.15)
    assert sum(array.nbytes for array in quantizer.to_arrays().values()) < 1.2e6


@pytest.mark.parametrize("dim", [2, 3, 7, 65])
def test_each_further_bit_cuts_the_error(dim):
    vectors = unit_vectors(500, dim)
    errors = np.array([squared_error(Quantizer(dim, bits, rng=0), vectors) for bits in range(1, 9)])
    assert errors[0] < 0.37
    assert (errors[1:] < errors[:-1] / 2.8).all()


@pytest.mark.parametrize("bits", range(1, 9))
def test_codebook_is_even_in_three_dimensions_where_a_coordinate_is_uniform(bits):
    np.testing.assert_allclose(lloyd_max_codebook(3, bits), np.linspace(-1, 1, 2 ** (bits + 1) + 1)[1::2])


@pytest.mark.parametrize("dim", [2, 5, 24])
def test_each_centroid_is_the_mean_of_the_coordinates_nearest_to_it(dim):
    coordinates = unit_vectors(400_000 // dim, dim).ravel()
    codebook = lloyd_max_codebook(dim, 3)
    cells = np.abs(coordinates[:, None] - codebook).argmin(axis=1)
    np.testing.assert_allclose(np.bincount(cells, coordinates) / np.bincount(cells), codebook, atol=2e-3)


@pytest.mark.parametrize("quantize_prod", [False, True])
@pytest.mark.parametrize("bits", [1, 3, 8])
def test_one_dimension_is_exact(bits, quantize_prod):
    vectors = np.array([[2.5], [-7.0], [-1e-9], [3.0]])
    for coder in (Quantizer(1, bits, quantize_prod=quantize_prod, rng=0), Codec(1, bits, quantize_prod, 0)):
        np.testing.assert_allclose(coder.decode(coder.encode(vectors)), vectors, rtol=1e-6)


def deviations_from(truth, estimates):
    return abs(np.mean(estimates) - truth) / (np.std(estimates) / len(estimates) ** 0.5)


@pytest.mark.parametrize("quantize_prod", [False, True])
@pytest.mark.parametrize(("dim", "bits"), [(3, 1), (16, 2)])
def test_inner_products_are_unbiased_over_rotations(dim, bits, quantize_prod):
    vector = 3 * np.eye(dim)[0]
    query = vector + unit_vectors(1, dim)[0]
    estimates, from_decoded = [], []
    for seed in range(150):
        quantizer = Quantizer(dim, bits, quantize_prod=quantize_prod, rng=seed)
        code = quantizer.encode(vector)
        estimates.append(quantizer.inner_products(query, code))
        from_decoded.append(quantizer.decode(code) @ query)
    assert deviations_from(query @ vector, estimates) < 3.5
    assert deviations_from(query @ vector, from_decoded) > 7  # the check can see a bias


@pytest.mark.parametrize("quantize_prod", [False, True])
@pytest.mark.parametrize("bits", [1, 2, 4])
@pytest.mark.parametrize("dim", [128, 600])
def test_inner_products_are_unbiased_over_vectors(dim, bits, quantize_prod):
    vectors = unit_vectors(400, dim)
    queries = vectors + unit_vectors(400, dim, seed=2)
    quantizer = Quantizer(dim, bits, quantize_prod=quantize_prod, rng=0)
    estimates = quantizer.inner_products(queries, quantizer.encode(vectors)).diagonal()
    assert deviations_from(0, estimates - np.vecdot(queries, vectors)) < 3.5


def test_one_vector_and_no_vectors_keep_their_shapes():
    quantizer = Quantizer(5, 3, rng=0)
    vectors = normal(4, 5)
    codes = quantizer.encode(vectors)
    assert (codes.dtype, codes.shape) == (np.uint8, (4, 10))
    np.testing.assert_array_equal(quantizer.encode(vectors[2].tolist()), codes[2])
    np.testing.assert_allclose(quantizer.decode(codes[2]), quantizer.decode(codes)[2], rtol=1e-6)
    assert quantizer.inner_products(vectors[0], codes).shape == (4,)
    assert quantizer.inner_products(vectors[:3], codes[0]).shape == (3,)
    assert quantizer.inner_products(vectors[:0], codes).shape == (0, 4)
    assert quantizer.decode(quantizer.encode(vectors[:0])).shape == (0, 5)


def test_a_zero_vector_stays_zero():
    quantizer = Quantizer(9, 2, rng=0)
    code = quantizer.encode(np.zeros(9))
    assert not quantizer.decode(code).any()
    assert quantizer.inner_products(np.ones(9), code) == 0


@pytest.mark.parametrize("size", [1e-40, 1e-25, 1e25, 3e38])
def test_any_size_in_float32_is_coded_as_well(size):
    vectors = (np.sign(normal(50, 64)) * size).astype(np.float32)
    assert squared_error(Quantizer(64, 4, rng=0), vectors) < 0.011
    assert squared_error(Codec(64, 4, False, 0), vectors) < 0.011


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda q: Quantizer(0), "dim must be from 1 to 32768, got 0"),
        (lambda q: Quantizer(32_769), "dim must be from 1"),
        (lambda q: Quantizer(4, 9), "bits must be from 1 to 8, got 9"),
        (lambda q: Quantizer(4, 2.5), "bits must be an integer"),
        (lambda q: Quantizer(4, quantize_prod="no"), "quantize_prod must be True or False"),
        (lambda q: Quantizer(4, rng=-1), "rng must be"),
        (lambda q: q.encode([[1, 2, 3], [1, np.nan, 3]]), "finite.*row 1"),
        (lambda q: q.encode([1, np.inf, 3]), "finite"),
        (lambda q: q.encode([1, 1e39, 3]), "range of float32"),
        (lambda q: q.encode(np.ones((2, 4))), r"\(n, 3\), got \(2, 4\)"),
        (lambda q: q.encode([[1, 2, 3], [1]]), "rectangular"),
        (lambda q: q.encode([1j, 2, 3]), "real numbers"),
        (lambda q: q.decode(np.zeros(9, np.uint8)), r"\(n, 10\), got \(9,\)"),
        (lambda q: q.decode(np.zeros(10)), "uint8"),
        (lambda q: q.inner_products([np.nan] * 3, q.encode([1, 2, 3])), "queries must be finite"),
        (lambda q: Quantizer.from_arrays({}), "lack 'version'"),
        (lambda q: Quantizer.from_arrays(q.to_arrays() | {"version": np.array(2)}), "upgrade replaydb"),
        (lambda q: Quantizer.from_arrays(q.to_arrays() | {"codebook": np.ones(3)}), "'codebook' must have"),
        (lambda q: Quantizer.from_arrays(q.to_arrays() | {"rotation": np.eye(3)}), "square matrices"),
        (
            lambda q: Quantizer.from_arrays(q.to_arrays() | {"rotation_order": np.ones((1, 3))}),
            "permutations",
        ),
    ],
)
def test_bad_input_is_refused_by_name(call, message):
    with pytest.raises(InvalidInput, match=message):
        call(Quantizer(3, rng=0))


@pytest.mark.parametrize("quantize_prod", [False, True])
@pytest.mark.parametrize(("dim", "bits"), [*((13, bits) for bits in range(1, 9)), (32, 4), (32, 8), (600, 3)])
def test_stored_arrays_decode_here_and_as_documented(dim, bits, quantize_prod, documented_decode):
    vectors = normal(9, dim) + 1
    quantizer = Quantizer(dim, bits, quantize_prod=quantize_prod, rng=0)
    codec = Codec(dim, bits, quantize_prod, 0)
    plain_codes, buffer_codes = quantizer.encode(vectors), codec.encode(vectors)
    for coder, codes, arrays in [
        (quantizer, plain_codes, through_a_file(quantizer.to_arrays())),
        (codec, buffer_codes, through_a_file(codec.fixed_arrays() | codec.changing_arrays())),
    ]:
        decoded = coder.decode(codes)
        np.testing.assert_array_equal(type(coder).from_arrays(arrays).decode(codes), decoded)
        np.testing.assert_allclose([documented_decode(code, arrays) for code in codes], decoded, atol=1e-5)


@pytest.mark.parametrize("quantize_prod", [False, True])
def test_buffer_codes_take_eight_bytes_beyond_their_bits(quantize_prod):
    widths = [Codec(384, bits, quantize_prod, 0).encode(np.ones((1, 384))).shape[1] for bits in (2, 3, 4)]
    assert widths == [104, 152, 200]


def test_codes_do_not_depend_on_batching_or_restarts():
    vectors = normal(1100, 24) + 2
    expected = Codec(24, 4, False, 0).encode(vectors)

    singly = Codec(24, 4, False, 0)
    np.testing.assert_array_equal(np.vstack([singly.encode(row[None]) for row in vectors]), expected)

    codec, codes = Codec(24, 4, False, 0), []
    for batch in np.split(vectors, [0, 3, 4, 700, 1024]):
        codec = Codec.from_arrays(through_a_file(codec.fixed_arrays() | codec.changing_arrays()))
        codes.append(codec.encode(batch))
    np.testing.assert_array_equal(np.vstack(codes), expected)


def test_revision_follows_the_running_state_until_it_settles():
    codec = Codec(8, 2, False, 0)
    first_codes = codec.encode(normal(5, 8))
    first_decoded = codec.decode(first_codes)
    for rows, changes in [(0, False), (1, True), (1017, True), (1, True), (1, False), (2000, False)]:
        revision, before = codec.revision, codec.changing_arrays()
        codec.encode(normal(rows, 8))
        assert (codec.revision > revision) == changes
        assert any(not np.array_equal(before[k], v) for k, v in codec.changing_arrays().items()) == changes
    np.testing.assert_array_equal(codec.decode(first_codes), first_decoded)


def test_a_refused_batch_leaves_the_means_alone():
    codec = Codec(2, 2, False, 0)
    with pytest.raises(InvalidInput):
        codec.encode([[1, 2], [np.nan, 1]])
    assert codec.revision == 0


def test_a_code_whose_mean_was_not_stored_is_refused():
    codec = Codec(4, 2, False, 0)
    codec.encode(normal(1, 4))
    stale = Codec.from_arrays(codec.fixed_arrays() | codec.changing_arrays())
    with pytest.raises(InvalidInput, match="names mean number 1"):
        stale.decode(codec.encode(normal(1, 4)))


@pytest.mark.parametrize("quantize_prod", [False, True])
def test_repeats_of_one_vector_decode_exactly(quantize_prod):
    vectors = np.tile(normal(33), (40, 1))
    codec = Codec(33, 1, quantize_prod, 0)
    np.testing.assert_allclose(codec.decode(codec.encode(vectors)), vectors, rtol=1e-6)


def test_vectors_that_cancel_are_coded_without_a_mean():
    vector = normal(128)
    assert squared_error(Codec(128, 4, False, 0), np.array([vector, -vector, normal(128, seed=2)])) < 0.012


def test_mixed_norms_are_kept_and_do_not_spoil_each_other():
    alike, sizes = normal(200, 64) + 1, np.logspace(30, -30, 200)[:, None]
    vectors = alike * sizes
    codec, codec_of_alike = Codec(64, 4, False, 0), Codec(64, 4, False, 0)
    decoded = codec.decode(codec.encode(vectors))
    np.testing.assert_allclose(norms(decoded), norms(vectors), rtol=1e-6)
    np.testing.assert_allclose(decoded / sizes, codec_of_alike.decode(codec_of_alike.encode(alike)), atol=1e-5)


@pytest.mark.parametrize("offset", [10, 10_000])
def test_a_shared_mean_adds_no_error(offset):
    vectors = normal(300, 64) + offset
    codec = Codec(64, 4, False, 0)
    assert np.mean((codec.decode(codec.encode(vectors)) - vectors) ** 2) < 0.0105
