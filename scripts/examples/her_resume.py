"""Solve bit flipping with DQN and hindsight replay. Kill it at any moment, run it again, and it carries on.

python scripts/examples/her_resume.py --folder her-run
"""

import argparse
import os
from pathlib import Path

import torch
from stable_baselines3 import DQN
from stable_baselines3.common.envs import BitFlippingEnv

from replaydb.sb3 import HerReplayBuffer


def load_or_create(folder: Path, bits: int, seed: int) -> DQN:
    env, buffer = BitFlippingEnv(bits), {"path": folder / "run.duckdb", "resume": True}
    if (folder / "model.zip").exists():
        model = DQN.load(folder / "model.zip", env)
        model.set_random_seed(seed + model.num_timesteps)  # or it would meet the same starting states again
        return model
    return DQN(
        "MultiInputPolicy", env, learning_rate=1e-3, batch_size=128, gamma=0.9, target_update_interval=100,
        exploration_initial_eps=0.2, exploration_final_eps=0.2, policy_kwargs={"net_arch": [256]}, seed=seed,
        replay_buffer_class=HerReplayBuffer, replay_buffer_kwargs=buffer,
    )  # fmt: skip


def save(model: DQN, folder: Path) -> None:
    """The buffer saves itself. The weights go to a new file first, so that a kill cannot leave half of one."""
    model.save(folder / "model.new.zip")
    os.replace(folder / "model.new.zip", folder / "model.zip")


def solved(model: DQN, bits: int, episodes: int) -> int:
    """How many test episodes reach the goal, with one flip allowed for each bit."""
    env, successes = BitFlippingEnv(bits), 0
    for seed in range(episodes):
        (obs, info), ended = env.reset(seed=seed), False
        while not ended:
            obs, _, terminated, truncated, info = env.step(model.predict(obs, deterministic=True)[0])
            ended = terminated or truncated
        successes += bool(info["is_success"])
    return successes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--folder", type=Path, default=Path("her-run"), help="holds the store and the weights")
    parser.add_argument("--bits", type=int, default=15)
    parser.add_argument("--steps", type=int, default=10_000, help="in all, over every start")
    parser.add_argument("--save-every", type=int, default=2000, help="steps between saves of the weights")
    parser.add_argument("--test-episodes", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    torch.set_num_threads(1)
    options.folder.mkdir(parents=True, exist_ok=True)
    model = load_or_create(options.folder, options.bits, options.seed)
    print(f"starting at step {model.num_timesteps} with {model.replay_buffer.size()} transitions", flush=True)
    while (left := options.steps - model.num_timesteps) > 0:
        model.learn(min(left, options.save_every), reset_num_timesteps=False)
        save(model, options.folder)
        successes = solved(model, options.bits, options.test_episodes)
        print(f"step {model.num_timesteps}: solves {successes} of {options.test_episodes}", flush=True)
    model.replay_buffer.close()


if __name__ == "__main__":
    main()
