"""SavedBuffer: what a buffer's pickle holds, and how one is loaded.

A save copies the transitions, or is a checkpoint. Loading deletes only what the model itself added to its set since.
"""

import abc
import itertools
import logging
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from stable_baselines3.common import buffers
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from replaydb._client.batch import Batch
from replaydb._core.arrays import Array
from replaydb._core.errors import Error, FileMissing, InvalidInput
from replaydb._features.episodes.handle import Episodes
from replaydb._store import saves
from replaydb._store.handle import Store
from replaydb.sb3 import _older
from replaydb.sb3._algorithm import calling_algorithm
from replaydb.sb3._copying import batches_of, copy_steps, holds_just, packed, unpacked
from replaydb.sb3._limits import held_episodes
from replaydb.sb3._stored import CONNECTION, StoredBuffer, shape_of


class SavedBuffer(StoredBuffer):
    """The part of `ReplayBuffer` behind `save_replay_buffer` and `load_replay_buffer`.

    Unpickling touches no store. A snapshot stays in `_snapshot` until a model loads it or the buffer is used.
    """

    _timeout: float | None
    _most_steps: int  # buffer_size as the user gave it, over all environments
    _takes_snapshots = True
    _shrinks = False
    _serves = False  # whether it has met its algorithm
    _snapshot: dict[str, Any] | None = None
    _saves_kept: int | None = None
    _checkpoint: dict[str, Any] | None = None  # of a save that is one: its name, and what the set does not say
    _added_at_save: int | None = None  # of an earlier release's save that only points to its set

    @abc.abstractmethod
    def _serve(self, algorithm: OffPolicyAlgorithm) -> None: ...

    @abc.abstractmethod
    def _stored_actions(self, actions: Array) -> Array: ...

    @abc.abstractmethod
    def _copy_stock(self, stock: buffers.ReplayBuffer) -> int: ...

    def _resize(self, most_steps: int, n_envs: int) -> None:
        self._most_steps, self.n_envs, self.buffer_size = most_steps, n_envs, max(most_steps // n_envs, 1)

    @property
    def _reset_key(self) -> str:
        return f"replaydb.sb3/{self._name}/evicted_before_reset"

    def _ever_added(self) -> int:
        stats = self.episodes.stats()
        return stats.rows + stats.evicted

    # Saving

    def __getstate__(self) -> dict[str, Any]:
        """It commits, and saves where the transitions are, with a copy of them or a checkpoint."""
        saved: dict[str, Any] = {"_snapshot": self._snapshot, "_checkpoint": self._checkpoint, "_added_at_save": None}
        if not (self._snapshot or self._checkpoint or self._takes_snapshots):
            saved["_checkpoint"] = self._make_checkpoint()
        if not (self._snapshot or saved["_checkpoint"]):
            saved["_snapshot"] = self._take_snapshot(self.store, self._moment())
        if self._store is not None:
            self._store.flush()
        state = self.__dict__ | dict.fromkeys(CONNECTION) | saved
        state["_location"], state["_opening"] = self._plain_location()
        for name in ("_action_range", "_serves", "_shrinks", "_given", "_has_added", "_places", "_had_env_units"):
            state.pop(name, None)
        return state

    def _moment(self) -> dict[str, Any]:
        return {"pos": self.pos, "stacking": self._stacking(), "as_sampled": self._serves and not self._scales}

    def _make_checkpoint(self) -> dict[str, Any] | None:
        moment = self._moment() | {"skipped": self.store.state.get(self._reset_key, 0)}
        name = saves.mark(self.store, self._name, self._saves_kept)
        return None if name is None else moment | {"name": name}

    def _take_snapshot(self, store: Store, moment: dict[str, Any]) -> dict[str, Any]:
        parts, count, episodes = [], 0, store.episodes(self._name)
        for batch in batches_of(episodes):
            parts.append(packed(batch))
            count += len(batch)
        return moment | {"parts": parts, "count": count, "streams": _others_streams(store, episodes)}

    def _read_checkpoint(self) -> None:
        """Turn a save that is a checkpoint into one that holds its transitions."""
        if self._checkpoint is not None:
            with saves.branch(self.store, self._checkpoint["name"]) as store:
                self._snapshot, self._checkpoint = self._take_snapshot(store, self._checkpoint), None

    # What a buffer gives to one that copies it

    def _batches(self) -> Iterator[Batch]:
        self._read_checkpoint()
        return batches_of(self.episodes) if self._snapshot is None else map(unpacked, self._snapshot["parts"])

    def _count(self) -> int:
        self._read_checkpoint()
        if self._snapshot is None:
            return len(self.episodes)
        return self._snapshot["count"] or sum(map(len, self._batches()))

    def _others_streams(self) -> dict[int, str]:
        if self._snapshot is not None:
            return dict(self._snapshot["streams"])
        return _others_streams(self.store, self.episodes)

    def _stacking(self) -> dict[str, Any]:
        if self._snapshot is not None:
            return dict(self._snapshot["stacking"])
        stored = self.episodes._encoder.current().settings
        return {"frame_stack": stored.frame_stack, "stack_axis": stored.stack_axis}

    def _action_converter(self, other: "SavedBuffer") -> Any:
        as_sampled = other._snapshot is not None and other._snapshot["as_sampled"]
        return self._stored_actions if as_sampled else lambda actions: actions

    def _copy(self, other: buffers.ReplayBuffer) -> int:
        """Add every transition of another buffer, whatever the limits, and commit."""
        if isinstance(other, SavedBuffer):
            other._read_checkpoint()
            convert = self._action_converter(other)
            copied = copy_steps(other._batches(), other._others_streams(), self.episodes, convert, self._timeout)
        else:
            copied = self._copy_stock(other)
        self.store.flush()
        return copied

    def _check_same_spaces(self, other: Any, whose: str) -> None:
        for name in ("observation_space", "action_space"):
            if (ours := shape_of(getattr(self, name))) != (theirs := shape_of(getattr(other, name))):
                raise InvalidInput(f"{whose} {name} has shape {theirs}, but that of {self._place} has {ours}.")

    # Loading

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(_older.buffer_state(state), _resumes=True)
        self._forget_connection()
        self._location, self._opening = self._plain_location()
        if self._snapshot is not None:
            self._was_used = False  # a snapshot needs no file
            if isinstance(self._location, Path):
                self._look_in([self._location])
        algorithm = calling_algorithm("load_replay_buffer")
        if algorithm is not None and not isinstance(algorithm.replay_buffer, SavedBuffer):
            self._check_same_spaces(algorithm, "The model's")
            self._resize(self._most_steps, algorithm.n_envs)
            self._read_checkpoint()
            self._serve(algorithm)
            saved = self._set_aside()
            saved._warn_if_changed()
            self._move_in(saved)  # a model built with a stock buffer was never told to write to the saved set

    def _set_aside(self) -> "SavedBuffer":
        """A buffer that has what this one was unpickled with."""
        saved = object.__new__(type(self))
        saved.__dict__.update(self.__dict__)
        saved._forget_connection()
        self._snapshot = None
        return saved

    def _open(self) -> None:
        self._read_checkpoint()
        if self._snapshot is None:
            return super()._open()
        saved = self._set_aside()
        try:
            if not self._holds_just(saved):
                self._move_in(saved)
        except BaseException:
            self._snapshot, self._episodes = saved._snapshot, None
            raise

    def _load(self, saved: buffers.ReplayBuffer, algorithm: OffPolicyAlgorithm) -> None:
        """Hold what a stock buffer or one of these held when it was saved, and nothing else."""
        self._check_same_spaces(saved, "The saved buffer's")
        self._stop_writing()
        self._snapshot = self._checkpoint = None
        try:
            self.store  # noqa: B018
        except FileMissing:
            self._was_used = False  # the save is all that is needed
        if not (isinstance(saved, SavedBuffer) and (self._goes_back_to(saved) or self._holds_just(saved))):
            self._move_in(saved)
        self._resumes = True
        self._resize(max(self._most_steps, saved.buffer_size * saved.n_envs), self.n_envs)
        algorithm.buffer_size = self._most_steps
        if issubclass(algorithm.replay_buffer_class or object, SavedBuffer):
            algorithm.replay_buffer_kwargs = algorithm.replay_buffer_kwargs | {"name": self._name}

    def _goes_back_to(self, saved: "SavedBuffer") -> bool:
        """Rewind the set, if the save is a checkpoint of it and nobody else has steps there or is writing."""
        if (moment := saved._checkpoint) is None:
            return False
        store = self.store
        if saves.is_marked(store, moment["name"]):
            saved._location = store  # the file may have moved
            if saved._name == self._name and self._name in store and not self._has_other_writers():
                saves.go_back(store, self._name, moment["name"])
                if moment["skipped"] != store.state.get(self._reset_key, 0):
                    store.state[self._reset_key] = moment["skipped"]
                self._run = saved._run
                return True
        saved._read_checkpoint()
        return False

    def _has_other_writers(self) -> bool:
        writing = "FROM meta.episodes WHERE collection = ? AND status = 'open' LIMIT 1"
        return bool(self._others_streams() or self.store.sql(writing, [self._name]).num_rows)

    def _holds_just(self, saved: "SavedBuffer") -> bool:
        store = self.store  # first, since finding it may settle the name
        exists = self._name in store
        if saved._snapshot is not None:
            return exists and holds_just(self.episodes, saved._batches(), self._action_converter(saved))
        ours, theirs = self._plain_location()[0], saved._location
        moved = isinstance(ours, Path) and isinstance(theirs, Path) and ours.name == theirs.name and not theirs.exists()
        same = saved._place == self._place or (moved and saved._name == self._name)
        if same := same and exists and saved._is_its_run(store, self._name):
            saved._location = store
            if saved._had_env_units is not None:
                self._had_env_units = saved._had_env_units
        saved._scales = self._scales
        saved._warn_if_changed()
        return same

    def _warn_if_changed(self) -> None:
        if self._added_at_save is not None and self._ever_added() != self._added_at_save:
            changed = f"The saved buffer only points to {self._place}, which has changed since"
            warnings.warn(f"{changed}. An earlier release saved it, so you get what the set holds now.", stacklevel=2)

    def _move_in(self, saved: buffers.ReplayBuffer) -> None:
        """Copy it into this buffer's set if that is empty, and otherwise into a new one beside it."""
        store, before = self.store, (self._name, self._run, self._was_used)
        ours = saved if isinstance(saved, SavedBuffer) else None
        count = ours._count() if ours else saved.size() * saved.n_envs
        stacking = ours._stacking() if ours else {}
        if self._name in store:
            stacking, stats = self._stacking(), self.episodes.stats()
            if stats.rows or stats.budget is not None or (stats.capacity or count) < count:
                stem = re.sub(r"_restored_\d+$", "", self._name)
                self._name = next(n for i in itertools.count(1) if (n := f"{stem}_restored_{i}") not in store)
        self._settings, self._episodes, self._run = stacking | self._settings, None, None
        is_new = self._name not in store
        try:
            self._join_run()
            self._copy(saved)
        except BaseException:  # half a copy must not pass for the save
            with suppress(Error):
                store.drop(self._name) if is_new else store[self._name].clear()
            (self._name, self._run, self._was_used), self._episodes = before, None
            raise
        finally:
            if ours:
                ours.close()
        pos = saved.pos if ours is None else ours._snapshot["pos"] if ours._snapshot else 0
        if (skipped := self._ever_added() - pos * saved.n_envs) and count >= saved.buffer_size * saved.n_envs:
            store.state[self._reset_key] = skipped
        if self._name != before[0]:
            logging.getLogger("replaydb").warning(
                "The loaded buffer goes on in %s. The set %r stays as it was, until you drop it.",
                self._place,
                before[0],
            )


def _others_streams(store: Store, episodes: Episodes) -> dict[int, str]:
    if not len(episodes):
        return {}
    held = held_episodes(store, episodes)
    return dict(zip(*(held[name][~held["own"]].tolist() for name in ("episode", "stream")), strict=True))
