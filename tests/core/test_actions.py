"""Action strings are part of the format, so their exact text is pinned."""

import hashlib
import json

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import replaydb
from replaydb._core.actions import canonical, digest, without_floats
from replaydb._core.sizes import format_size, parse_size

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=8,
)


@pytest.mark.parametrize(
    ("action", "text"),
    [
        ([1, 11], "[1,11]"),
        ([True, 1], "[true,1]"),
        ([2**70], "[1180591620717411303424]"),
        (np.array([[1.0, -0.0], [0.5, 1e-7]]), "[[1.0,0.0],[0.5,1e-07]]"),
        ({"b": np.float32(0.5), "a": (np.int8(1), np.True_, None)}, '{"a":[1,true,null],"b":0.5}'),
        ("é\n", '"é\\n"'),
        ([], "[]"),
    ],
)
def test_the_canonical_text(action, text):
    assert canonical(action) == text.encode()


def test_the_digest_is_blake2b_128():
    assert digest(b"[1,2]").hex() == "44f8075de475106aaf7822e598a3d25b"


@settings(derandomize=True, database=None, deadline=None)
@given(JSON)
def test_the_text_decodes_to_an_equal_action_with_the_same_text(action):
    decoded = json.loads(canonical(action))
    assert decoded == action and canonical(decoded) == canonical(action)


def with_integers(value):
    if isinstance(value, dict):
        return {key: with_integers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [with_integers(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


@settings(derandomize=True, database=None, deadline=None)
@given(JSON)
@example(['1.0 "e+5" \\', 10.0, -1.25e22, 1.01, 1e-7, {"2.0": 1e300}])
def test_whole_floats_change_the_digest_but_not_the_shard_that_earlier_releases_chose(action):
    text, old_text = canonical(action), canonical(with_integers(action))
    assert without_floats(text) == old_text and (digest(text) == digest(old_text)) == (text == old_text)
    assert digest(text)[:8] == hashlib.blake2b(old_text, digest_size=16).digest()[:8]


@pytest.mark.slow
def test_huge_or_endless_actions_are_refused():
    loop, wide = [], [None] * 2**21
    loop.append(loop)
    for _ in range(8):
        wide = [wide] * 1000
    for action in (loop, wide, "x" * 2**25, 10**5000, [10**5000], np.zeros(2**25)):
        with pytest.raises(replaydb.InvalidInput):
            canonical(action)


@pytest.mark.parametrize(
    ("size", "count"), [("500MB", 5 * 10**8), ("2GiB", 2**31), (" 1.5 kb", 1500), ("1_000", 1000), (1e6, 10**6), (7, 7)]
)
def test_sizes(size, count):
    assert parse_size("budget", size) == count


def test_sizes_print_with_three_digits():
    assert [format_size(n) for n in (40, 999_600, 2**31)] == ["40 B", "1 MB", "2.15 GB"]


def test_the_quick_encoding_of_flat_actions_is_the_canonical_one():
    rng = np.random.default_rng(0)
    floats = [*(rng.normal(size=3000) * 10.0 ** rng.integers(-8, 24, 3000)).tolist(), 0.0, 1e-4, 1e15, 1e16, 5e-324]
    texts = ["".join(map(chr, range(130))), "é\u2028\U0001f600", ""]
    for value in [*floats, *texts, 2**70, True, None]:
        for action in ([value, 1], {"é": value, "\U0001f600": 1, "\uffff": 2, "Z": 0.5}):
            assert (
                canonical(action)
                == json.dumps(action, separators=(",", ":"), sort_keys=True, ensure_ascii=False).encode()
            )
    assert canonical([-0.0]) == b"[0.0]" and canonical({"a": -0.0}) == b'{"a":0.0}'
