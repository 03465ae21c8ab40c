"""Updates and deletions where the cache, the index and the file are under strain."""

import numpy as np
import pytest

import replaydb
from replaydb._kernel.rows.cache import CacheFiles


@pytest.mark.slow
@pytest.mark.parametrize("disk_has_room", [True, False], ids=["mapped", "fetched"])
def test_updates_beyond_the_memory_limit_are_never_stale(path, monkeypatch, disk_has_room):
    monkeypatch.setattr(CacheFiles, "has_room", lambda files, nbytes: disk_has_room)
    rng, count = np.random.default_rng(0), 3000
    model = {"a": np.zeros(count), "v": np.zeros((count, 2000), "float32"), "t": np.full(count, "", object)}
    with replaydb.open(path, in_process=True, memory_limit="16MiB") as db:
        buf = db.buffer("b", evict="fifo", score="a")
        ids = buf.extend(model | {"n": np.arange(count)})
        alive = np.ones(count, bool)
        for turn in range(1, 13):
            some = rng.choice(np.flatnonzero(alive), 300, replace=False)
            names = rng.permutation(list(model))[: rng.integers(1, 4)].tolist()
            for name in names:
                model[name][some] = "x" * turn if name == "t" else turn
            buf.update(ids[some], {name: model[name][some] for name in names})
            if turn % 6 == 0:
                buf.delete(ids[some[:100]])
                alive[some[:100]] = False
            for batch in (buf.sample(64), buf.sample(64, rng)):
                assert alive[batch["n"]].all()
                assert all((batch[name] == values[batch["n"]]).all() for name, values in model.items())
        assert buf.top_k(50)["a"].tolist() == sorted(model["a"][alive], reverse=True)[:50]
        assert db.check() == []
        stored = db.sql("SELECT a, v[2000] AS v, t FROM b ORDER BY _seq").to_pydict()
    assert stored == {"a": list(model["a"][alive]), "v": list(model["v"][alive, 0]), "t": list(model["t"][alive])}


@pytest.mark.parametrize("depth", [1, 3])
def test_interleaved_episodes_stay_linked_around_deleted_ones(path, depth):
    rng = np.random.default_rng(depth)
    next_action = [10**6 * stream for stream in range(3)]
    deleted = set()

    def frames(action):
        return np.arange(action - depth + 1, action + 1)

    with replaydb.open(path, in_process=True) as db:
        eps = db.episodes("e", capacity=900, frame_stack=depth)
        writers = [eps.writer(f"env-{stream}") for stream in range(3)]
        for turn in range(5000):
            writer, action = writers[turn % 3], next_action[turn % 3]
            next_action[turn % 3] += 1
            if writer.episode is None:
                writer.reset(frames(action))
            writer.step(action, 0.0, frames(action + 1), terminated=bool(rng.random() < 0.02))
            if turn % 250 == 249:
                victim = eps.sample(1, rng=rng)
                assert eps.delete(victim.ids) > 0
                deleted.add(victim["episode"][0])
            if turn % 50 == 49 and len(eps):
                held = eps.get(eps.ids())
                assert (held["obs"][:, -1] == held["action"]).all() and (held["next_obs"] == held["obs"] + 1).all()
                assert not deleted.intersection(held["episode"])
                runs = eps.sequences(50, 5, pad=True, across=True)
                assert not deleted.intersection(runs["episode"].ravel())
                real = runs.step_ids >= 0
                assert (runs["obs"][..., -1] == runs["action"])[real].all()
                assert (runs["action"] // 10**6 == runs["action"][:, :1] // 10**6)[real].all()
        assert db.check() == []
