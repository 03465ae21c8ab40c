"""Episode sets and arrays, compared to the bit."""

import numpy as np

from replaydb._core.rows.fields import flatten


def assert_same(left, right, where=""):
    """The same nesting, dtypes, shapes and values."""
    if isinstance(left, dict):
        assert isinstance(right, dict) and left.keys() == right.keys(), where
        for key in left:
            assert_same(left[key], right[key], f"{where}.{key}")
    elif isinstance(left, tuple):
        assert isinstance(right, tuple), where
        assert_same(dict(enumerate(left)), dict(enumerate(right)), where)
    else:
        assert type(left) is type(right), where
        np.testing.assert_array_equal(left, right, where, strict=True)


def steps_of(episodes, gappy=()):
    """Every step but for its episode's id, which an import gives anew."""
    batch = episodes.get(episodes.ids())
    return {name: batch.filled(name, -1) if name in gappy else batch[name] for name in batch if name != "episode"}


def ends_of(db, name):
    query = "SELECT length, status FROM meta.episodes WHERE collection = ? ORDER BY episode"
    return [tuple(row.values()) for row in db.sql(query, [name]).to_pylist()]


def stored_by_stream(db, name):
    """All that a set holds, by stream, with each episode numbered within its stream."""
    episodes = db[name]
    records = db.sql(
        "SELECT episode, stream, status, length, return FROM meta.episodes WHERE collection = ? ORDER BY 2, 1", [name]
    ).to_pylist()
    number = {record.pop("episode"): place for place, record in enumerate(records)}
    steps = [dict(flatten(step)) for step in episodes.get(episodes.ids()).rows()]
    for step in steps:
        step["episode",] = number[step["episode",]]
    steps.sort(key=lambda step: (step["episode",], step["step",]))
    stats = episodes.stats()
    return {"fields": episodes.fields, "records": records, "steps": steps, "totals": (stats.bytes, stats.evicted)}
