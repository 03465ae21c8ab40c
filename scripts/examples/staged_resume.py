"""Train in stages, and resume from the last checkpoint after any kill, as if nothing had happened.

    python scripts/examples/staged_resume.py [run.duckdb]

Each stage labels some new points, stages them, publishes them, and trains on prioritized draws from the buffer.
"""

import hashlib
import sys

import numpy as np
import torch

import replaydb

STAGES = 44


def train(path: str) -> str:
    """Returns a digest of the final weights."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    with replaydb.open(path) as db:
        if checkpoints := db.checkpoints():
            db.rewind(checkpoints[-1].name)  # rows, priorities and db.state go back together
            model.load_state_dict(db.state["model"])
            optimizer.load_state_dict(db.state["optimizer"])
        else:
            db.state.update(stage=0, rng=np.random.default_rng(0))
            db.state.update(model=model.state_dict(), optimizer=optimizer.state_dict())
            db.checkpoint("stage-0")
        points, rng = db.buffer("points", capacity=200), db.state["rng"]
        for stage in range(db.state["stage"] + 1, STAGES + 1):
            x = rng.standard_normal((48, 4), np.float32)
            points.stage({"x": x, "y": np.sin(x).sum(axis=1, keepdims=True)})
            points.refresh(state={"stage": stage})
            for _ in range(10):
                batch = points.sample(32, rng, prioritized=True)
                errors = model(torch.tensor(batch["x"])) - torch.tensor(batch["y"])
                optimizer.zero_grad()
                (loss := errors.square().mean()).backward()
                optimizer.step()
                points.set_priorities(batch.ids, errors.detach().abs().numpy()[:, 0] + 0.01)
            if stage % 2 == 0:
                db.state.update(model=model.state_dict(), optimizer=optimizer.state_dict(), rng=rng)
                db.checkpoint(f"stage-{stage}", keep=2)
            print(f"stage {stage}: loss {loss.item():.3f}", flush=True)
    return hashlib.sha256(b"".join(weights.numpy().tobytes() for weights in model.state_dict().values())).hexdigest()


if __name__ == "__main__":
    print("weights", train(sys.argv[1] if len(sys.argv) > 1 else "run.duckdb"))
