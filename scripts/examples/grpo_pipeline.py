"""A GRPO-style pipeline on the CPU: two generators, a scorer and two trainers, which are killed at random.

python scripts/examples/grpo_pipeline.py --path grpo.duckdb --groups 300 --kill-every 0.5

The policy is a table that learns to answer each digit of a prompt with the next digit. Run it again to resume.
"""

import argparse
import multiprocessing
import random
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np

import replaydb

DIGITS, LENGTH, GROUP_SIZE = 10, 4, 8
GENERATORS, TRAINERS = 2, 2
LEARNING_RATE, CLIP = 2.0, 0.2
MOST_LAG = 30  # a group is trained on only if the policy has had at most this many updates since it was generated

FIELDS = {
    "ticket": "int64",  # numbers the group
    "prompt": ("int8", (LENGTH,)),
    "answer": ("int8", (LENGTH,)),
    "chances": ("float64", (LENGTH,)),  # of each of the answer's digits, under the policy that wrote it
    "version": "int64",
    "reward": "float64",
}


def records(db: replaydb.Store) -> list[dict]:
    """Each trainer's share of the weights, and the groups that it has finished."""
    blank = {"weights": np.zeros((DIGITS, DIGITS)), "trained": [], "rewards": [], "stale": []}
    return [db.state.get(f"trainer {number}", blank) for number in range(TRAINERS)]


def finished(saved: list[dict]) -> list[int]:
    return [ticket for record in saved for ticket in record["trained"] + record["stale"]]


def policy(saved: list[dict]) -> tuple[np.ndarray, int]:
    """The chance of each answer to each digit, and how many updates that reflects."""
    odds = np.exp(sum(record["weights"] for record in saved))
    return odds / odds.sum(axis=1, keepdims=True), sum(len(record["trained"]) for record in saved)


def generate(db: replaydb.Store, me: int, groups: int) -> None:
    queue = db["rollouts"]
    # The queue is read first, so a group that is finished in between is seen twice and not missed.
    made = {*queue.to_dict()["ticket"].tolist(), *finished(records(db))}
    for ticket in sorted(set(range(me, groups, GENERATORS)) - made):
        rng = np.random.default_rng(ticket)
        chances, version = policy(records(db))
        prompt = rng.integers(DIGITS, size=LENGTH)
        answers = np.stack([rng.choice(DIGITS, GROUP_SIZE, p=chances[digit]) for digit in prompt], axis=1)
        shared = {"ticket": ticket, "prompt": prompt, "version": version}
        columns = {name: [value] * GROUP_SIZE for name, value in shared.items()}
        queue.extend(columns | {"answer": answers, "chances": chances[prompt, answers]})  # waits while it is full


def score(db: replaydb.Store, me: int, groups: int) -> None:
    queue = db["rollouts"]
    while multiprocessing.parent_process().is_alive():
        batch = queue.get(queue.ids(where="reward IS NULL"), skip_missing=True)
        queue.update(batch.ids, {"reward": (batch["answer"] == (batch["prompt"] + 1) % DIGITS).mean(axis=1)})
        time.sleep(0.02)


def gradient(chances: np.ndarray, batch: replaydb.Batch) -> np.ndarray:
    """Of the clipped objective, in which each answer's advantage is relative to its own group."""
    prompt, answer, rewards = batch["prompt"], batch["answer"], batch["reward"]
    advantages = ((rewards - rewards.mean()) / (rewards.std() + 1e-6))[:, None]
    ratios = chances[prompt, answer] / batch["chances"]
    unclipped = np.where(advantages > 0, ratios < 1 + CLIP, ratios > 1 - CLIP)
    pushes = (advantages * ratios * unclipped)[..., None] * (np.eye(DIGITS)[answer] - chances[prompt])
    total = np.zeros((DIGITS, DIGITS))
    np.add.at(total, prompt, pushes)
    return total / GROUP_SIZE


def train(db: replaydb.Store, me: int, groups: int) -> None:
    queue = db["rollouts"]
    while multiprocessing.parent_process().is_alive():
        saved = records(db)
        (chances, version), mine = policy(saved), dict(saved[me])
        oldest = [version - MOST_LAG]
        with suppress(replaydb.Timeout), queue.take(1, where="version < ?", params=oldest, timeout=0) as lease:
            mine["stale"] = [*mine["stale"], int(lease.batch["ticket"][0])]
            lease.done(state={f"trainer {me}": mine})
        with (
            suppress(replaydb.Timeout),
            queue.take(1, require=["reward"], where="version >= ?", params=oldest, timeout=0.2) as lease,
        ):
            mine["weights"] = mine["weights"] + LEARNING_RATE * gradient(chances, lease.batch)
            mine["trained"] = [*mine["trained"], int(lease.batch["ticket"][0])]
            mine["rewards"] = [*mine["rewards"], float(lease.batch["reward"].mean())]
            lease.done(state={f"trainer {me}": mine})  # the group goes and the weights change, or neither


def work(role: Callable[[replaydb.Store, int, int], None], path: Path, me: int, groups: int) -> None:
    with replaydb.open(path) as db:
        role(db, me, groups)


def supervise(db: replaydb.Store, path: Path, groups: int, kill_every: float) -> int:
    """Run the workers until every group is finished. Returns how many were killed."""
    roles = [*((generate, n) for n in range(GENERATORS)), (score, 0), *((train, n) for n in range(TRAINERS))]

    def start(slot: int) -> multiprocessing.Process:
        role, me = roles[slot]
        worker = multiprocessing.Process(target=work, args=(role, path, me, groups), daemon=True)
        worker.start()
        return worker

    workers, kills = [start(slot) for slot in range(len(roles))], 0
    try:
        while len(finished(records(db))) < groups:
            time.sleep(random.uniform(0, 2 * kill_every) or 0.1)
            if any(worker.exitcode for worker in workers):
                raise SystemExit("A worker failed.")
            if kill_every:
                slot = random.randrange(len(workers))
                workers[slot].kill()
                workers[slot].join()
                workers[slot], kills = start(slot), kills + 1
    finally:
        for worker in workers:
            worker.kill()
            worker.join()
    return kills


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--path", type=Path, default=Path("grpo.duckdb"))
    parser.add_argument("--groups", type=int, default=300)
    parser.add_argument("--kill-every", type=float, default=0.5, help="mean seconds between kills; 0 for none")
    options = parser.parse_args()

    with replaydb.open(options.path) as db:
        queue = db.buffer(
            "rollouts", fields=FIELDS, group_by="ticket", group_size=GROUP_SIZE, capacity=12 * GROUP_SIZE, evict="none"
        )
        kills = supervise(db, options.path, options.groups, options.kill_every)
        saved, left = records(db), len(queue)
    rewards = sorted(pair for record in saved for pair in zip(record["trained"], record["rewards"], strict=True))
    for part in np.array_split(rewards, min(5, len(rewards))):
        print(f"groups {part[0, 0]:.0f} to {part[-1, 0]:.0f}: mean reward {part[:, 1].mean():.2f}")
    print(f"{kills} kills; {len(rewards)} groups trained on, {len(finished(saved)) - len(rewards)} too stale")
    if sorted(finished(saved)) != list(range(options.groups)) or left:
        raise SystemExit("A group was lost or finished twice.")
    print(f"each of the {options.groups} groups was finished exactly once")


if __name__ == "__main__":
    main()
