"""Record random play of Pong, then measure the file and compare every stored stack with the environment's own.

It needs the gym extra, ale-py and opencv-python-headless.
"""

import hashlib
from pathlib import Path

import ale_py
import gymnasium
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation

import replaydb
from benchmarks.timing import Scale
from replaydb.gym import RecordEpisodes

STACK = 4
MOST_BYTES_A_STEP = 700


def digest(obs, next_obs) -> bytes:
    return hashlib.sha256(obs.tobytes() + next_obs.tobytes()).digest()


def play(episodes: replaydb.Episodes, steps: int, seed: int) -> list[bytes]:
    """The digest of each step's two stacks, as the environment gave them."""
    gymnasium.register_envs(ale_py)
    env = FrameStackObservation(AtariPreprocessing(gymnasium.make("ALE/Pong-v5", frameskip=1)), STACK)
    env = RecordEpisodes(env, episodes)
    env.action_space.seed(seed)
    obs, _ = env.reset(seed=seed)
    digests = []
    for _ in range(steps):
        next_obs, _, terminated, truncated, _ = env.step(env.action_space.sample())
        digests.append(digest(obs, next_obs))
        obs = env.reset()[0] if terminated or truncated else next_obs
    env.close()
    return digests


def compare(episodes: replaydb.Episodes, digests: list[bytes], seed: int) -> tuple[int, int]:
    """How many transitions were compared, in one whole pass and in samples, and how many of them differ."""
    expected = dict(zip(episodes.ids().tolist(), digests, strict=True))
    compared = wrong = 0
    samples = (episodes.sample(256, rng=seed + number) for number in range(max(1, len(digests) // 2560)))
    for batches in (episodes.batches(256, seed), samples):
        for batch in batches:
            found = map(digest, batch["obs"], batch["next_obs"])
            wrong += sum(stacks != expected[step] for step, stacks in zip(batch.ids.tolist(), found, strict=True))
            compared += len(batch)
    return compared, wrong


def run(folder: Path, scale: Scale) -> None:
    path, steps = folder / "pong.duckdb", max(1100, scale(100_000))
    with replaydb.open(path) as db:
        digests = play(db.episodes("pong", frame_stack=STACK), steps, seed=0)
    on_disk = sum(file.stat().st_size for file in folder.iterdir()) / steps
    with replaydb.open(path, readonly=True) as db:
        stats = db["pong"].stats()
        compared, wrong = compare(db["pong"], digests, seed=0)

    print(f"{stats.rows:,} steps in {stats.episodes:,} episodes")
    print(f"{on_disk:.0f} bytes a step on disk, of a target of under {MOST_BYTES_A_STEP} at 100,000 steps")
    print(f"{stats.bytes / stats.rows:.0f} bytes a step against the budget")
    print(f"{wrong:,} of {compared:,} transitions read back differ from the environment's stacks")
    if wrong:
        raise SystemExit(1)
