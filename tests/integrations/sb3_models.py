"""Small Stable-Baselines3 models that only collect, so that tests of their buffers are quick."""

import numpy as np
from stable_baselines3 import DQN

from replaydb.sb3 import ReplayBuffer


def stock_collector(env="CartPole-v1", policy="MlpPolicy", algorithm=DQN, **options):
    defaults = {"learning_starts": 10**6, "train_freq": 1, "buffer_size": 300, "seed": 0}
    return algorithm(policy, env, policy_kwargs={"net_arch": [2]}, **defaults | options)


def collector(path, buffer=None, *arguments, **options):
    kwargs = {"path": path, **(buffer or {})}
    return stock_collector(*arguments, replay_buffer_class=ReplayBuffer, replay_buffer_kwargs=kwargs, **options)


def rows_of(buffer):
    """The transitions of a one-environment buffer, stock or not, in an order that does not depend on its ring."""
    tensors = []
    for part in buffer._get_samples(np.arange(buffer.size()))[:5]:
        tensors += part.values() if isinstance(part, dict) else [part]
    return sorted(tuple(tensor[row].numpy().tobytes() for tensor in tensors) for row in range(buffer.size()))
