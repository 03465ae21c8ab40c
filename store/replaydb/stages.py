"""A staged memory for differential policy optimisation, and the collector that labels states for it."""

from collections.abc import Callable, Iterable, Sized
from types import EllipsisType as Omitted
from typing import Any, cast

import numpy as np

from replaydb._client.batch import Batch
from replaydb._core import arguments
from replaydb._core.arguments import Rng
from replaydb._core.arrays import Array
from replaydb._core.errors import InvalidInput, InvalidType
from replaydb._core.rows import cells
from replaydb._store.handle import Store

__all__ = ["Collector", "StagedMemory"]

_CAPACITY = 500_000
_SMALLEST_STEP = 1000  # times the values' precision; a smaller step leaves a difference under three digits

Labeller = Callable[[Array], Any]


class StagedMemory:
    """Pairs of `state` and `label` that are staged first and published together, in a FIFO buffer.

    >>> memory = replaydb.stages.StagedMemory(db)
    >>> ids = memory.stage(np.zeros((3, 2)), np.ones(3))
    >>> len(memory), memory.refresh(), len(memory.sample(32))
    (0, 3, 3)

    Args:
        db, name: The store, and the name of the buffer. The attribute `buffer` is that buffer.
        capacity: Its limit in rows, which is 500,000 at first.
        settings: Others of `Store.buffer`, such as `budget`, `pool_capacity` and `shrink`.
    """

    def __init__(self, db: Store, name: str = "memory", capacity: int | Omitted | None = ..., **settings: Any) -> None:
        own_embeddings = None, "state", "label", settings.get("embedding")
        if name not in db:  # an existing one keeps its stored settings
            capacity, settings = _CAPACITY if capacity is ... else capacity, {"evict": "fifo"} | settings
        elif (embedding := db[name]._encoder.current().settings.embedding) not in own_embeddings:
            # A MemoryBounded environment has the same name by default, and clears its buffer at each reset.
            raise InvalidInput(f"{name!r} is in use for rows with the embedding {embedding!r}. Give another name=.")
        self.buffer = db.buffer(name, capacity=capacity, **settings)

    def stage(self, states: Any, labels: Any, pool: str = "new") -> Array:
        """Put `states` with their `labels` in a `pool`, unseen until `refresh`, and return their ids."""
        return self.buffer.stage({"state": states, "label": labels}, pool)

    def refresh(self) -> int:
        """Publish every staged row in one transaction, "reinforce" before "new". Returns how many."""
        return self.buffer.refresh()

    def sample(self, n: int = 32, rng: Rng = None) -> Batch:
        """Draw `n` distinct published rows, or all of them if there are fewer. `rng` is a seed or a Generator."""
        return self.buffer.sample(n, rng, replace=False)

    def __len__(self) -> int:
        return len(self.buffer)

    def __repr__(self) -> str:
        return f"<StagedMemory of {self.buffer!r}>"


class Collector:
    """Rolls out trajectories, labels every state but the last of each, and stages them in `memory`.

    >>> memory = replaydb.stages.StagedMemory(db)
    >>> collector = replaydb.stages.Collector(memory, lambda n, policy: np.ones((n, 5, 2)), lambda x: x.sum(axis=1))
    >>> collector.collect(3)
    {'reinforce': 0, 'new': 12}

    Args:
        rollout: `rollout(n, policy)` returns `n` trajectories, each an array of states, and they may differ in length.
            It may return the tuple (trajectories, values) or (trajectories, values, actions). A trajectory's values
            are one for each step, which labels the state that the step leaves, or one for each state.
        value: `value(states)` returns one number for each state. If `rollout` returns actions, it is
            `value(first_states, actions)`, which plays them again and returns values as `rollout` does.
        order: With 0 a label is a value. With 1 it is the value's central difference along each dimension of the
            state or, with actions, of the trajectory's first state.
        noise: The step of that difference.
    """

    def __init__(
        self, memory: StagedMemory, rollout: Callable[[int, Any], Any], value: Callable[..., Any] | None = None,
        order: int = 0, noise: float = 1e-6,
    ) -> None:  # fmt: skip
        if not isinstance(memory, StagedMemory):
            raise InvalidType(f"memory must be a StagedMemory; got {arguments.brief(memory)}.")
        self.memory, self._rollout, self._value = memory, rollout, value
        self._order, self._noise = arguments.whole("order", order, 0, 1), arguments.positive("noise", noise)

    def collect(self, n: int, policy: Labeller | None = None, k: int = 0) -> dict[str, int]:
        """Stage `n` trajectories under the previous `policy`, and return how many rows went to each pool.

        The first `k` steps of each go to "reinforce", labelled `policy(states)`. The others go to "new".

        Raises:
            InvalidInput: If a function returns the wrong shape, or `k` is given without a policy. Nothing is staged.
        """
        n, k = arguments.whole("n", n), arguments.whole("k", k)
        if k and policy is None:
            raise InvalidInput(f"The first k={k} steps are labelled by the previous policy. Pass it, or k=0.")
        rolled = self._rollout(n, policy)
        paths, known, actions = (
            (*rolled, None)[:3] if isinstance(rolled, tuple) and len(rolled) in (2, 3) else (rolled, None, None)
        )
        trajectories = [cells.as_numbers("state", path) for path in cast(Iterable[Any], paths)]
        if len({path.shape[1:] for path in trajectories}) > 1 or any(path.ndim < 2 for path in trajectories):
            raise InvalidInput(
                "rollout must return trajectories shaped (steps, ...) with states of one shape; got shapes "
                f"{arguments.brief([path.shape for path in trajectories])}."
            )
        if not trajectories:
            return {"reinforce": 0, "new": 0}
        early = np.concatenate([path[:-1][:k] for path in trajectories])
        late = np.concatenate([path[:-1][k:] for path in trajectories])
        pools: dict[str, tuple[Array, Array]] = {}
        if policy is not None and len(early):
            shape = early.shape if self._order else (len(early),)
            pools["reinforce"] = early, _numbers("policy", policy(early.copy()), shape)
        if len(late):
            pools["new"] = late, self._labels(late, trajectories, known, actions, k)
        for pool, (states, labels) in pools.items():  # last, so that a failed query stages nothing
            self.memory.stage(states, labels.astype(np.float64), pool)
        self.memory.buffer.flush()
        return {"reinforce": len(early), "new": len(late)}

    def _labels(self, states: Array, trajectories: list[Array], known: Any, actions: Any, k: int) -> Array:
        if not self._order and known is not None:
            return _late_values("rollout", known, trajectories, k)
        if (value := self._value) is None:
            raise InvalidInput("These labels need the function `value`. Pass it to the Collector.")
        if actions is not None:
            if not all(map(len, trajectories)):
                raise InvalidInput("rollout returned a trajectory with no first state to play its actions from.")
            firsts, counts = np.stack([path[0] for path in trajectories]), [len(path[:-1][k:]) for path in trajectories]
            return self._query(firsts, lambda at: _late_values("value", value(at, actions), trajectories, k), counts)
        if known is not None and any(
            len(values) < len(path) for values, path in zip(known, trajectories, strict=False)
        ):
            raise InvalidInput(
                "A step's value is differenced by playing the actions again. Have rollout return (trajectories, "
                "values, actions), and value take (first_states, actions)."
            )
        return self._query(states, lambda at: _numbers("value", value(at), (len(at),)), [1] * len(states))

    def _query(self, states: Array, values_at: Callable[[Array], Array], counts: list[int]) -> Array:
        """`counts` says how many of the values come from each state."""
        if not self._order:
            return values_at(states.copy())
        slopes = np.empty((sum(counts), *states.shape[1:]))
        for dimension in np.ndindex(states.shape[1:]):
            along: tuple[Any, ...] = (slice(None), *dimension)
            above, below = states.astype(np.float64), states.astype(np.float64)
            above[along] += self._noise
            below[along] -= self._noise
            span = above[along] - below[along]  # not quite 2 * noise, after rounding
            if not span.all():
                raise InvalidInput(f"noise={self._noise:g} is too small to change these states. Raise it.")
            slopes[along] = (self._precise(values_at(above)) - self._precise(values_at(below))) / span.repeat(counts)
        return slopes

    def _precise(self, values: Array) -> Array:
        wide, dtype = values.astype(np.float64), values.dtype
        # Numbers that need most of float32's bits and no more were computed in it, as those from a tensor's item().
        bits = int(np.bitwise_or.reduce(wide[np.isfinite(wide) & (wide != wide.round())].view(np.uint64)))
        if dtype == np.float64 and bits % 2**36 and not bits % 2**29:
            dtype = np.dtype(np.float32)
        if dtype.kind == "f" and dtype != np.float64 and self._noise < _SMALLEST_STEP * np.finfo(dtype).eps:
            raise InvalidInput(
                f"value's numbers are those of {dtype}, in which differences over noise={self._noise:g} are lost to "
                "rounding. Compute them in float64, or raise noise."
            )
        return wide


def _late_values(source: str, given: Any, trajectories: list[Array], k: int) -> Array:
    """The value of every step after the first `k` of its trajectory."""
    if not isinstance(given, Sized) or len(given) != len(trajectories):
        raise InvalidInput(
            f"{source} must return values for {len(trajectories)} trajectories; got {arguments.brief(given)}."
        )
    found = [cells.as_numbers("label", values) for values in cast(Iterable[Any], given)]
    of_states = all(values.size == len(path) for values, path in zip(found, trajectories, strict=True))
    late = []
    for values, path in zip(found, trajectories, strict=True):
        steps = len(path[:-1])
        late.append(_numbers(source, values, (len(path) if of_states else steps,))[k:steps])
    return np.concatenate([values for values in late if len(values)])


def _numbers(source: str, values: Any, shape: tuple[int, ...]) -> Array:
    array = cells.as_numbers("label", values)
    if array.squeeze().shape != tuple(size for size in shape if size != 1):
        raise InvalidInput(f"{source} must return labels of shape {shape}; got {array.shape}.")
    return array.reshape(shape)
