"""The RL work: 165-byte transitions, and our side of each race."""

import numpy as np

import replaydb

BATCH = 256
RNG = np.random.default_rng(0)
PRIORITIES = RNG.random((64, BATCH)) + 0.01


def transitions(count: int) -> dict[str, np.ndarray]:
    return {
        "obs": RNG.random((count, 17), "float32"),
        "action": RNG.random((count, 6), "float32"),
        "reward": RNG.random(count, "float32"),
        "next_obs": RNG.random((count, 17), "float32"),
        "done": RNG.random(count) < 0.01,
    }


ROW = {name: column[0] for name, column in transitions(1).items()} | {"reward": 0.5, "done": False}


def priorities() -> np.ndarray:
    """A different set for most calls, at next to no cost."""
    priorities.calls = getattr(priorities, "calls", 0) + 1
    return PRIORITIES[priorities.calls % len(PRIORITIES)]


def filled(db: replaydb.Store, name: str, rows: int, **settings: object) -> replaydb.Buffer:
    buf, chunk = db.buffer(name, **settings), transitions(min(rows, 50_000))
    for _ in range(rows // len(chunk["done"])):
        buf.extend(chunk)
    buf.flush()
    return buf


def full_cpprb(kind: type, data: dict[str, np.ndarray]) -> object:
    columns = {name: {"shape": column.shape[1:] or 1, "dtype": column.dtype} for name, column in data.items()}
    buffer = kind(len(data["done"]), columns)
    buffer.add(**data)
    return buffer


def prioritized_step(buf: replaydb.Buffer) -> None:
    batch = buf.sample(BATCH, prioritized=True)
    batch.weights  # noqa: B018  (a learner reads them)
    buf.set_priorities(batch.ids, priorities())


def add_then_sample(buf: replaydb.Buffer) -> None:
    buf.add(ROW)
    buf.sample(BATCH)
