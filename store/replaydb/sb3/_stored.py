"""StoredBuffer: the episode set that a buffer stands for, opened at first use."""

import warnings
from pathlib import Path
from typing import Any

from gymnasium import spaces
from stable_baselines3.common import buffers
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from replaydb._core.sizes import Size
from replaydb._errors import FileMissing, InvalidInput
from replaydb._handles import opening
from replaydb._handles.episodes.episode_set import Episodes
from replaydb._handles.store import Store
from replaydb.sb3._ahead import DrawnAhead
from replaydb.sb3._algorithm import warn_when_replaced
from replaydb.sb3._streams import Streams

# What belongs to one process, and is left out of a pickle.
CONNECTION = ("_store", "_episodes", "_streams", "_ahead")


class StoredBuffer(buffers.ReplayBuffer):
    """The part of `ReplayBuffer` that holds the handles. Attributes with a default may be absent from old pickles."""

    _location: Path | Store
    _name: str
    _settings: dict[str, Any]
    _memory_limit: Size
    _was_used: bool
    _trained_steps = 0  # of the model that made this buffer, which are above 0 if it was loaded

    def _forget_connection(self) -> None:
        self._store: Store | None = None
        self._episodes: Episodes | None = None
        self._streams: Streams | None = None
        self._ahead: DrawnAhead | None = None

    @property
    def _place(self) -> str:
        location = self._location
        return f"{self._name!r} in {location._connection.address.location if isinstance(location, Store) else location}"

    def _watch_for_replacement(self, algorithm: OffPolicyAlgorithm) -> None:
        warn_when_replaced(self, StoredBuffer, self._place, algorithm)

    @property
    def store(self) -> Store:
        """The open store, for `sql` and `state`."""
        if self._store is None:
            if isinstance(self._location, Store):
                self._store = self._location
            elif self._was_used and not self._location.exists():
                raise FileMissing(
                    f"This buffer's transitions are in {self._location}, which is gone. A saved buffer only "
                    "points to its file: put the file back, or make a new buffer with the file's new path."
                )
            else:
                self._store = opening.open(self._location, memory_limit=self._memory_limit)
        return self._store

    @property
    def episodes(self) -> Episodes:
        """The episode set that holds the transitions."""
        if self._episodes is None:
            self._episodes = self._open()
        return self._episodes

    def _open(self) -> Episodes:
        """Without limits, which evict: loading a model to look at it loses nothing."""
        if self._trained_steps and not self._was_used and self._name not in self.store:
            warnings.warn(
                f"The model has trained for {self._trained_steps:,} steps, but there is no {self._place}, so its "
                "buffer starts empty. If its transitions are in another file or folder, give that path to "
                'load(..., replay_buffer_kwargs={"path": ...}).',
                stacklevel=3,
            )
        meaning = {key: value for key, value in self._settings.items() if key != "budget"}
        episodes = self.store.episodes(self._name, **meaning)
        if "obs" in (fields := episodes.fields):
            self._check_spaces(episodes, fields)
        self._was_used = True
        return episodes

    def _check_spaces(self, episodes: Episodes, fields: dict[str, Any]) -> None:
        held = episodes.get([])
        for name, space in (("obs", self.observation_space), ("action", self.action_space)):
            if name in fields and (found := each(held[name], lambda column: column.shape[1:])) != shape_of(space):
                raise InvalidInput(
                    f"{episodes!r} holds {name} of shape {found}, but this environment's is {shape_of(space)}. "
                    'Give another "path" or "name" in replay_buffer_kwargs.'
                )

    def close(self) -> None:
        """Commit, mark the open episodes as interrupted, and let go of the file. Any later use opens it again."""
        if self._streams is not None:
            self._streams.interrupt()
        if self._store is not None:
            self._store.flush() if self._store is self._location else self._store.close()
        self._forget_connection()


def each(values: Any, change: Any) -> Any:
    return {key: change(part) for key, part in values.items()} if isinstance(values, dict) else change(values)


def shape_of(space: spaces.Space[Any]) -> Any:
    return {key: part.shape for key, part in space.items()} if isinstance(space, spaces.Dict) else space.shape
