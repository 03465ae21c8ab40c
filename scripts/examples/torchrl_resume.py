"""Train DQN on CartPole with TorchRL. Kill it at any moment, run it again, and it carries on with its replay buffer.

python scripts/examples/torchrl_resume.py --path cartpole.duckdb
"""

import argparse
import io
from pathlib import Path

import torch
from tensordict.nn import TensorDictSequential
from torchrl.collectors import Collector
from torchrl.envs import GymEnv
from torchrl.modules import MLP, EGreedyModule, QValueActor
from torchrl.objectives import DQNLoss, SoftUpdate

from replaydb.torchrl import ReplayBuffer

STEPS_PER_ROUND = 100
UPDATES_PER_ROUND = 30
EXPLORING_STEPS = 8000


def save(buffer: ReplayBuffer, parts: dict) -> None:
    """The weights go in the store too. Assigning to its state commits them, with every row written before."""
    torch.save({name: part.state_dict() for name, part in parts.items()}, data := io.BytesIO())
    buffer.store.state["checkpoint"] = data.getvalue()


def restore(buffer: ReplayBuffer, parts: dict) -> None:
    if data := buffer.store.state.get("checkpoint"):
        for name, state in torch.load(io.BytesIO(data)).items():
            parts[name].load_state_dict(state)


def mean_return(actor: QValueActor, episodes: int) -> float:
    env = GymEnv("CartPole-v1")
    env.set_seed(0)
    with torch.no_grad():
        return sum(env.rollout(500, actor)["next", "reward"].sum().item() for _ in range(episodes)) / episodes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--path", type=Path, default=Path("cartpole.duckdb"), help="holds the steps and the weights")
    parser.add_argument("--steps", type=int, default=15_000, help="in all, over every start")
    parser.add_argument("--save-every", type=int, default=10, help=f"rounds of {STEPS_PER_ROUND} steps between saves")
    parser.add_argument("--test-episodes", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    buffer = ReplayBuffer(options.path, capacity=50_000, batch_size=128, prioritized=True, alpha=0.6)
    torch.set_num_threads(1)
    torch.manual_seed(options.seed + buffer.write_count)
    env = GymEnv("CartPole-v1")
    env.set_seed(options.seed + buffer.write_count)  # or it would meet the same starting states again

    actor = QValueActor(MLP(4, 2, num_cells=[64, 64], activation_class=torch.nn.ReLU), spec=env.action_spec)
    explorer = EGreedyModule(env.action_spec, eps_end=0.05, annealing_num_steps=EXPLORING_STEPS)
    loss = DQNLoss(actor, action_space=env.action_spec, double_dqn=True)
    target = SoftUpdate(loss, tau=0.02)
    optimizer = torch.optim.Adam(loss.parameters(), 1e-3)
    parts = {"loss": loss, "optimizer": optimizer, "explorer": explorer}
    restore(buffer, parts)
    before = mean_return(actor, options.test_episodes)
    print(f"starting with {len(buffer)} transitions and a mean return of {before:.1f}", flush=True)

    policy = TensorDictSequential(actor, explorer)
    collector = Collector(env, policy, frames_per_batch=STEPS_PER_ROUND, auto_register_policy_transforms=False)
    for number, data in enumerate(collector, 1):
        if buffer.write_count >= options.steps:
            break
        buffer.extend(data)
        explorer.step(len(data))
        for _ in range(UPDATES_PER_ROUND):
            batch = buffer.sample()
            optimizer.zero_grad()
            loss(batch)["loss"].backward()
            optimizer.step()
            target.step()
            buffer.update_tensordict_priority(batch)
        if number % options.save_every == 0:
            save(buffer, parts)
            print(f"saved at step {buffer.write_count}", flush=True)
    save(buffer, parts)
    buffer.close()
    print(f"mean return {mean_return(actor, options.test_episodes):.1f} over {options.test_episodes} test episodes")


if __name__ == "__main__":
    main()
