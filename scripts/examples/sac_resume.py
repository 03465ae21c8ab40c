"""Train SAC on Pendulum. Kill it at any moment, run it again, and it carries on with its replay buffer.

python scripts/examples/sac_resume.py --folder sac-run
"""

import argparse
import os
from pathlib import Path

import gymnasium
import torch
from stable_baselines3 import SAC
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from replaydb.sb3 import ReplayBuffer

RECENT_RETURN = """
    SELECT avg(return) AS mean FROM (
        SELECT return FROM meta.episodes WHERE status = 'truncated' ORDER BY ended DESC LIMIT 5
    )
"""


def load_or_create(folder: Path, seed: int) -> SAC:
    env, buffer = gymnasium.make("Pendulum-v1"), {"path": folder / "run.duckdb", "resume": True}
    if (folder / "model.zip").exists():
        model = SAC.load(folder / "model.zip", env)
        model.set_random_seed(seed + model.num_timesteps)  # or it would meet the same starting states again
        return model
    return SAC(
        "MlpPolicy", env, learning_rate=1e-3, policy_kwargs={"net_arch": [64, 64]}, seed=seed,
        replay_buffer_class=ReplayBuffer, replay_buffer_kwargs=buffer,
    )  # fmt: skip


def save(model: SAC, folder: Path) -> None:
    """The buffer saves itself. The weights go to a new file first, so that a kill cannot leave half of one."""
    model.save(folder / "model.new.zip")
    os.replace(folder / "model.new.zip", folder / "model.zip")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--folder", type=Path, default=Path("sac-run"), help="holds the store and the weights")
    parser.add_argument("--steps", type=int, default=12_000, help="in all, over every start")
    parser.add_argument("--save-every", type=int, default=1000, help="steps between saves of the weights")
    parser.add_argument("--test-episodes", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    torch.set_num_threads(1)
    options.folder.mkdir(parents=True, exist_ok=True)
    model = load_or_create(options.folder, options.seed)
    buffer = model.replay_buffer
    print(f"starting at step {model.num_timesteps} with {buffer.size()} transitions", flush=True)
    while (left := options.steps - model.num_timesteps) > 0:
        model.learn(min(left, options.save_every), reset_num_timesteps=False)
        save(model, options.folder)
        recent = buffer.store.sql(RECENT_RETURN)["mean"][0].as_py()
        print(f"step {model.num_timesteps}" + (f": recent return {recent:.0f}" if recent else ""), flush=True)
    buffer.close()

    env = Monitor(gymnasium.make("Pendulum-v1"))
    env.reset(seed=options.seed)
    mean, _ = evaluate_policy(model, env, options.test_episodes)
    print(f"mean return {mean:.1f} over {options.test_episodes} test episodes")


if __name__ == "__main__":
    main()
