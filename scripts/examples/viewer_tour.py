"""Make a store with something for each page of the viewer, and then look at it.

    python scripts/examples/viewer_tour.py && replaydb ui tour.duckdb

It evolves a small program, learns to catch a ball while it records the screen, archives the graded answers of a
scripted stand-in for a language model and, if Optuna is installed, runs a study.
"""

import argparse
import importlib.util
from contextlib import suppress
from pathlib import Path

import numpy as np

import replaydb

INPUTS = np.arange(-4, 5)
OPERATIONS = {"+=": int.__add__, "-=": int.__sub__, "*=": int.__mul__, "//=": int.__floordiv__}
SIDE, PIXELS = 7, 8  # of the ball's field in cells, and of a cell


def error_of(program: str) -> replaydb.Result:
    """How far a program, whose lines are like `y += 3`, is from 3x² + 2x + 7."""
    outputs = []
    for x in INPUTS.tolist():
        y = 0
        for _, operation, operand in map(str.split, program.splitlines()):
            y = OPERATIONS[operation](y, x if operand == "x" else int(operand))
        outputs.append(float(y))
    return replaydb.Result(np.abs(outputs - (3 * INPUTS**2 + 2 * INPUTS + 7)).mean(), {"outputs": outputs})


def evolve(db: replaydb.Store, rng: np.random.Generator, tries: int) -> None:
    search = db.search("programs", goal="min", capacity=60)
    search.evaluate("\n".join(["y += 1"] * 10), error_of)
    for _ in range(tries):
        lines = (parent := rng.choice(search.top_k(5)["action"])).splitlines()
        lines[rng.integers(len(lines))] = f"y {rng.choice(list(OPERATIONS))} {rng.choice([*'xx123'])}"
        with suppress(ZeroDivisionError):
            search.evaluate("\n".join(lines), error_of, parents=[parent])


def screen(row: int, ball: int, paddle: int) -> np.ndarray:
    cells = np.full((SIDE + 1, SIDE, 3), (22, 30, 48), np.uint8)
    cells[-1, paddle], cells[row, ball] = (98, 160, 240), (255, 149, 82)
    return cells.repeat(PIXELS, 0).repeat(PIXELS, 1)


def catch(db: replaydb.Store, rng: np.random.Generator, episodes: int) -> None:
    values = np.zeros((2 * SIDE, 3))  # of moving left, staying and moving right, by the ball's offset from the paddle
    with db.episodes("catch", budget="20MB").writer() as writer:
        for episode in range(episodes):
            ball, paddle = rng.integers(SIDE), SIDE // 2
            writer.reset(screen(0, ball, paddle))
            for row in range(1, SIDE + 1):
                offset = ball - paddle
                action = rng.integers(3) if rng.random() > 1.3 * episode / episodes else values[offset].argmax()
                paddle = np.clip(paddle + action - 1, 0, SIDE - 1)
                reward = float(row == SIDE and ball == paddle) - 0.05 * abs(ball - paddle)
                values[offset, action] += 0.3 * (reward + 0.5 * values[ball - paddle].max() - values[offset, action])
                writer.step(action, reward, screen(row, ball, paddle), terminated=row == SIDE)


def answer(rng: np.random.Generator, crates: int, each: int, sold: int, skill: float) -> tuple[str, float]:
    total = crates * each + (0 if rng.random() < skill else rng.choice([-10, -each, each, 10]))
    left = total - sold if rng.random() < 0.5 + skill else total + sold
    working = f"The crates hold {crates} * {each} = {total} apples.\n"
    working += f"After the sale there are {total} {'-' if left < total else '+'} {sold} = {left}.\n\n"
    shows_working = rng.random() < 0.3 + skill
    return working * shows_working + f"Answer: {left}", 0.8 * (left == crates * each - sold) + 0.2 * shows_working


def grade(db: replaydb.Store, rng: np.random.Generator, steps: int) -> None:
    queue = db.buffer("rollouts", evict="none")
    archive = db.buffer("archive", budget="50MB", evict="fifo")
    for step in range(steps + 1):
        for crates, each, sold in rng.integers(11, 30, (6, 3)).tolist():
            question = f"A stall has {crates} crates of {each} apples, and sells {sold} apples. How many are left?"
            prompt = [{"role": "system", "content": "Show your working."}, {"role": "user", "content": question}]
            texts, rewards = zip(
                *(answer(rng, crates, each, sold, 0.1 + 0.8 * step / steps) for _ in range(4)), strict=True
            )
            completions = [[{"role": "assistant", "content": text}] for text in texts]
            queue.add_group({"prompt": [prompt] * 4, "completion": completions, "reward": rewards})
        if step < steps:
            with queue.take(6) as lease:
                lease.done(into=archive, fields={"step": step})


def tune(db: replaydb.Store, seed: int, trials: int) -> None:
    import optuna

    from replaydb.optuna import Storage

    def loss(trial: optuna.Trial) -> float:
        rate, momentum = trial.suggest_float("rate", 1e-3, 0.3, log=True), trial.suggest_float("momentum", 0, 0.99)
        x, speed = 3.0, 0.0
        for step in range(20):
            speed = momentum * speed - rate * 2 * x
            x += speed
            trial.report(x * x, step)
        return x * x

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    sampler = optuna.samplers.TPESampler(seed=seed)
    study = optuna.create_study(storage=Storage(db), study_name="descent", sampler=sampler, load_if_exists=True)
    study.optimize(loss, trials)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--path", type=Path, default=Path("tour.duckdb"))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--size", type=int, default=30, help="steps of training; the other parts grow with it")
    options = parser.parse_args()
    rng = np.random.default_rng(options.seed)
    with replaydb.open(options.path) as db:
        evolve(db, rng, 10 * options.size)
        catch(db, rng, 5 * options.size)
        grade(db, rng, options.size)
        if importlib.util.find_spec("optuna"):
            tune(db, options.seed, options.size)
        db.state["steps trained"] = options.size
        db.checkpoint(f"run-{len(db.checkpoints()) + 1}")
    print(f"Now run: replaydb ui {options.path}")


if __name__ == "__main__":
    main()
