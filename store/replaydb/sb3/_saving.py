"""SavedBuffer: what a buffer's pickle holds, and where it writes once loaded. Loading deletes no transition."""

import abc
import itertools
import re
import warnings
from collections.abc import Iterable
from typing import Any

from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from replaydb._errors import InvalidInput
from replaydb._handles.batch import Batch
from replaydb._handles.episodes.episode_set import Episodes
from replaydb._handles.store import Store
from replaydb.sb3 import _snapshot
from replaydb.sb3._algorithm import calling_algorithm, warn_if_gamma_differs
from replaydb.sb3._copying import batches_of
from replaydb.sb3._stored import CONNECTION, StoredBuffer, shape_of

# What a loaded buffer takes from the model's own when it moves into that one's place.
_OF_THE_MODEL = (
    "_location", "_name", "_memory_limit", "_timeout", "_takes_snapshots", "_scale_actions", "_evict_others",
    "buffer_size", "n_envs", "n_steps", "gamma",
)  # fmt: skip


class SavedBuffer(StoredBuffer):
    """The part of `ReplayBuffer` behind `save_replay_buffer` and `load_replay_buffer`."""

    n_steps: int
    gamma: float
    _takes_snapshots = _scale_actions = _resumes = False
    _evict_others: bool | None = None

    @abc.abstractmethod
    def _copy_steps(self, batches: Iterable[Batch], in_env_units: bool) -> int: ...

    def __getstate__(self) -> dict[str, Any]:
        """It commits, and saves where the transitions are and, under `snapshot`, a copy of them."""
        state = self.__dict__ | dict.fromkeys(CONNECTION)
        state.pop("_action_range", None)  # a cache, of a private class
        if self._takes_snapshots:
            state["_saved_steps"] = _snapshot.take(self.episodes)
        elif self._episodes is not None:
            state["_saved_count"] = _ever_added(self._episodes)
        if self._store is not None:
            self._store.flush()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        snapshot, count = state.pop("_saved_steps", None), state.pop("_saved_count", None)
        self.__dict__.update(state)
        self._resumes, self._trained_steps = True, 0
        algorithm = calling_algorithm("load_replay_buffer")
        replaced = algorithm and algorithm.replay_buffer
        own = replaced if isinstance(replaced, SavedBuffer) else None
        if algorithm is not None:
            self._check_same_spaces(algorithm, "The model's")
        if own is not None and own._store is not None:
            own._store.flush()  # what follows goes by what its set holds
        if snapshot is not None:
            self._restore_snapshot(snapshot, own, algorithm)
        elif own is not None and own._place != self._place:
            self._branch_into(own, algorithm)
        elif algorithm is not None:
            self._carry_on(count, told_where=own is not None)
        if own is not None:
            own.close()
        if algorithm is not None:
            self.buffer_size = max(self.buffer_size * self.n_envs // algorithm.n_envs, 1)
            self.n_envs = algorithm.n_envs
            warn_if_gamma_differs(self.gamma, self.n_steps, algorithm)
            self._watch_for_replacement(algorithm)

    def _check_same_spaces(self, other: Any, whose: str) -> None:
        for name in ("observation_space", "action_space"):
            if (ours := shape_of(getattr(self, name))) != (theirs := shape_of(getattr(other, name))):
                raise InvalidInput(f"{whose} {name} has shape {theirs}, but that of {self._place} has {ours}.")

    def _carry_on(self, saved_count: int | None, told_where: bool) -> None:
        if not told_where:
            _warn(
                f"The model now writes to {self._place}, and evicts what is there as its buffer fills. To leave that "
                'as it is, build the model with replay_buffer_class=replaydb.sb3.ReplayBuffer and its own "path".'
            )
        if saved_count is not None and (since := _ever_added(self.episodes) - saved_count) > 0:
            _warn(
                f"The saved buffer only points to {self._place}, which has taken {since:,} steps since. For "
                'checkpoints that keep their own transitions, pass "snapshot": True in replay_buffer_kwargs.'
            )

    def _branch_into(self, own: "SavedBuffer", algorithm: OffPolicyAlgorithm | None) -> None:
        """The pickle points to another run's set, which is copied and left as it is."""
        source, opened = self.episodes, None if self.store is self._location else self.store
        try:
            self._forget_connection()
            self._move_in(batches_of(source), f"what {self._place} holds now", own, algorithm)
        finally:
            if opened is not None:
                opened.close()

    def _restore_snapshot(
        self, snapshot: _snapshot.Snapshot, own: "SavedBuffer | None", algorithm: OffPolicyAlgorithm | None
    ) -> None:
        self._was_used = False  # a snapshot needs no file
        if (own is not None and own._place != self._place) or not _snapshot.is_current(snapshot, self.episodes):
            self.close()
            self._move_in(_snapshot.batches_in(snapshot), "the snapshot", own, algorithm)

    def _move_in(
        self, batches: Iterable[Batch], origin: str, own: "SavedBuffer | None", algorithm: OffPolicyAlgorithm | None
    ) -> None:
        """Become the model's own buffer, on a set that holds these steps and no others."""
        in_env_units = self._scale_actions
        if own is not None:
            self.__dict__.update({name: getattr(own, name) for name in _OF_THE_MODEL})
            self._settings = self._settings | own._settings
        self._was_used, wanted = False, self._name
        self._name = _unused_name(self.store, wanted)
        copied = self._copy_steps(batches, in_env_units)
        self.close()
        if algorithm is not None and own is not None:  # so that model.save names the set that is written
            algorithm.replay_buffer_kwargs = algorithm.replay_buffer_kwargs | {"name": self._name}
        _warn(
            f"The buffer now writes to {self._place}, after a copy of {origin}: {copied:,} steps."
            + f" The set {wanted!r} was not empty, and is left as it was." * (self._name != wanted)
        )


def _ever_added(episodes: Episodes) -> int:
    stats = episodes.stats()
    return stats.rows + stats.evicted


def _unused_name(store: Store, name: str) -> str:
    """`name` if that set is empty or absent, and otherwise the first free one of `name_restored_1`..."""
    held = {stats.name: stats.rows for stats in store.stats()}
    if not held.get(name):
        return name
    stem = re.sub(r"_restored_\d+$", "", name)
    return next(free for number in itertools.count(1) if (free := f"{stem}_restored_{number}") not in held)


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)
