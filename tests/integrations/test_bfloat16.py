"""bfloat16 fields, against torch's own rounding."""

import numpy as np
import pytest

import replaydb

torch = pytest.importorskip("torch")

EVERY = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.bfloat16)


def same(found, tensor):
    return np.array_equal(np.asarray(found, np.float32), tensor.float().numpy(), equal_nan=True)


def test_every_value_comes_back_from_a_batch_from_sql_and_from_a_file(path, tmp_path):
    table = EVERY.reshape(64, 32, 32)
    with replaydb.open(path, in_process=True) as db:
        rows = db.buffer("b")
        rows.extend({"x": table[:-1]})
        rows.add({"x": table[-1]})
        assert rows.stats().bytes == 2 * len(EVERY) + 64 * 32
    with replaydb.open(path, in_process=True) as db:
        assert same(db.sql("SELECT unnest(x) FROM b")[0], EVERY)
        for name in ("b.parquet", "b.npz"):
            db.export("b", tmp_path / name)
            db.import_file(tmp_path / name, name)
        for name in ("b", "b.parquet", "b.npz"):
            assert db[name].fields == {"x": replaydb.Field("bfloat16", (32, 32))}
            assert same(db[name].to_dict()["x"], table)
        assert db.check() == []


def test_declared_fields_round_as_torch_does(path):
    from replaydb.torch import ReplayDataset

    values = torch.cat([torch.randn(200, generator=torch.manual_seed(0)), 1 + torch.arange(56) / 256])
    fields = {"r": torch.bfloat16, "in": {"logps": ("bfloat16", (None,))}, "z": replaydb.Field("bfloat16", (2,), True)}
    with replaydb.open(path, in_process=True) as db:
        rows = db.buffer("b", fields=fields, score="r")
        ids = rows.add_group({"r": [-1.0, 0.1], "in": {"logps": [values.numpy(), None]}, "z": np.full((2, 2), 0.1)})
        batch, tenth = rows.get(ids), torch.tensor(0.1).bfloat16()
        assert same(batch.padded(("in", "logps"))[0][0], values.bfloat16()) and same(batch["z"][1, 1], tenth)
        assert same(rows.top_k(1, where="r > 0")["r"][0], tenth)
        assert same(batch.to_arrow()["in"][0]["logps"].as_py(), values.bfloat16())
        item = next(iter(ReplayDataset(rows, 2, where="r < 0")))
        assert torch.equal(item["in"]["logps"][0], values.bfloat16()) and item["r"].dtype == torch.bfloat16
        for value in (257, 3.4e38):
            with pytest.raises(replaydb.InvalidInput, match="'r' is bfloat16"):
                rows.add({"r": value})
        rows.take(require=["r", "z"]).done(into=db.buffer("a"))
        assert db["a"].fields == rows.fields and db.check() == []


def test_every_kind_of_collection_takes_it(path):
    ml_dtypes = pytest.importorskip("ml_dtypes")
    values = np.arange(1, 25).reshape(3, 8).astype(ml_dtypes.bfloat16)
    with replaydb.open(path, in_process=True) as db:
        db.episodes("e").add_episode(obs=values, actions=values[:2], rewards=values[:2, 0])
        step = db["e"].sample(1, where="step = 1")
        assert (step["next_obs"][0, 0], step["action"][0, 0], step["reward"][0]) == (17, 9, 9)
        db.search("s").record("a", 1.0, {"v": values[0]})
        assert (
            db["s"].top_k(1)["v"][0, 7] == 8 and db["s"].fields["v"].dtype == db["e"].fields["obs"].dtype == "bfloat16"
        )
        ids = db.buffer("b", embedding="v").extend({"v": values})
        assert db["b"].nearest(torch.arange(1, 9).bfloat16(), 1).ids == ids[0] and db.check() == []
