"""Handles and values as the earlier releases pickled them, which a saved model may hold among its attributes.

Each of releases 0.1 and 0.2 wrote its pickles_VERSION.txt by running this script. They are never written again.
"""

import pickle
import tempfile
from pathlib import Path

import replaydb

FOLDER = "/FOLDER"  # stands for the one that the handles point to


def fill(db):
    db.state["step"] = 3
    db.buffer("rows").extend({"x": [1.0, 2.0]})
    db.search("tuning").record("a", 0.5)
    db.episodes("walks")


def load(version, folder):
    text = Path(__file__).with_name(f"pickles_{version}.txt").read_bytes()
    return pickle.loads(text.replace(FOLDER.encode(), bytes(folder)))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, replaydb.open(Path(folder) / "run.duckdb") as db:
        fill(db)
        saved = {name: db[name] for name in db} | {
            "store": db,
            "state": db.state,
            "writer": db["walks"].writer(),
            "field": replaydb.Field("float32", (2,)),
            "result": db["tuning"].lookup("a"),
            "stats": db["rows"].stats(),
            "batch": db["rows"].sample(3, 0),
        }
        if hasattr(replaydb, "Hindsight"):
            saved["hindsight"] = replaydb.Hindsight(max)
            saved["storage"] = replaydb.optuna.Storage(db)
        text = pickle.dumps(saved, 0)  # this protocol's texts can change their length
        text = text.replace(folder.encode(), FOLDER.encode()).replace(Path(folder).name.encode(), FOLDER.encode())
        Path(__file__).with_name(f"pickles_{replaydb.__version__}.txt").write_bytes(text)
