"""StoredBuffer: the episode set that a buffer stands for, found and opened at first use."""

import os
import secrets
from pathlib import Path
from typing import Any

from gymnasium import spaces
from stable_baselines3.common import buffers

from replaydb._client.state import State
from replaydb._core.errors import FileMissing, InvalidInput
from replaydb._features.episodes.handle import Episodes
from replaydb._store import opening
from replaydb._store.handle import Store
from replaydb._transport import process_hooks
from replaydb._transport.address import memory_bytes, resolved
from replaydb._transport.in_process import InProcessAddress
from replaydb._transport.local.launch import LocalAddress
from replaydb.sb3 import _older
from replaydb.sb3._actions import ActionRange
from replaydb.sb3._algorithm import Loading
from replaydb.sb3._limits import Room
from replaydb.sb3._streams import Streams

# What belongs to one process, and is left out of a pickle.
CONNECTION = ("_store", "_episodes", "_streams", "_room")
_RUNS = "sb3-run"  # of the state: for each set, the random name of the run that began it


class StoredBuffer(buffers.ReplayBuffer):
    """The part of `ReplayBuffer` that holds the handles."""

    _location: Path | Store
    _opening: dict[str, Any]  # the arguments with which a path is opened
    _name: str
    _settings: dict[str, Any]
    _was_used = False  # so its set must exist
    _places: tuple[Path, ...] = ()  # where a loaded model's file may be, likeliest first
    _run: str | None = None  # it tells this buffer's set from one of the same name
    _restored_name: str | None = None  # of the set that a loaded model had moved to, if the file has it
    _resumes = False  # whether what the set holds is known to be meant for it
    _scales: bool | None = False  # whether its caller has actions in [-1, 1]. With None, the set will tell
    _had_env_units: bool | None = None  # for the save of an earlier release: whether it was told to store them so

    def _forget_connection(self) -> None:
        self._store: Store | None = None
        self._episodes: Episodes | None = None
        self._streams: Streams | None = None
        self._room: Room | None = None

    @property
    def _place(self) -> str:
        location = self._location
        return f"{self._name!r} in {location._connection.address.location if isinstance(location, Store) else location}"

    # Saved models

    def _plain_location(self) -> tuple[Path | Store, dict[str, Any]]:
        """For a save. A store on this host is a path with its arguments, so that it can be looked for elsewhere."""
        address = self._location._connection.address if isinstance(self._location, Store) else None
        if not isinstance(address, LocalAddress | InProcessAddress):
            return self._location, self._opening
        how = {"readonly": address.readonly, "memory_limit": address.memory_limit, "in_process": address.exclusive}
        return address.path, how

    def _bookmark(self, folder: Path | None) -> dict[str, Any]:
        """What a model that is being saved in `folder` needs to find the set again. The set is committed."""
        if self._store is not None:
            self._store.flush()
        path, how = self._plain_location()
        paths = [] if isinstance(path, Store) else [os.path.relpath(path, folder)] * bool(folder) + [str(path)]
        identity = {"name": self._name, "run": self._run, "used": self._was_used, "resumes": self._resumes}
        return identity | {"paths": paths, "opening": how}

    def _follow_bookmark(self, loading: Loading, path: str | os.PathLike[str] | Store, trained: bool) -> None:
        """The file beside the model comes first, so that a copy of a run's folder never writes to the original."""
        told_where, bookmark = "replay_buffer_kwargs" in loading.overridden, loading.bookmark
        if bookmark:
            self._run = bookmark["run"]
            if told_where:
                if bookmark["name"].startswith(f"{self._name}_restored_"):
                    self._restored_name = bookmark["name"]
                return
            self._name, self._opening = bookmark["name"], bookmark["opening"]
            self._was_used, self._resumes = bookmark["used"], self._resumes or bookmark["resumes"]
            places = [(loading.folder or Path.cwd()) / place for place in bookmark["paths"]]
            places += [] if isinstance(path, Store) else [Path(path)]
        elif trained and loading.had_our_buffer:
            self._resumes = True
            if told_where:
                return
            self._had_env_units = bool(self._had_env_units)
            self._was_used, (location, self._opening) = True, self._plain_location()
            given = location if isinstance(path, Store) else path
            places = [] if isinstance(given, Store) else _older.places_of(given, loading.folder)
        else:
            return
        if places:
            self._look_in(places)

    def _look_in(self, places: list[Path]) -> None:
        self._places = tuple(dict.fromkeys(map(resolved, places)))
        possible = [place for place in self._places if place.is_file()]
        possible += [place for place in self._places if place.parent.is_dir()]
        self._location = possible[0] if possible else resolved(places[0].name)

    # Opening

    @property
    def store(self) -> Store:
        """The open store, for `sql` and `state`."""
        if self._store is None:
            self._store = self._find() if self._was_used else self._connect(self._location)
            if (name := self._restored_name) and name in self._store and self._is_its_run(self._store, name):
                self._name = name
            self._restored_name = None
        return self._store

    def _connect(self, path: Path | Store) -> Store:
        if isinstance(path, Store):
            return path
        if not self._opening.get("in_process") or not path.exists():
            return opening.open(path, **self._opening)
        address = InProcessAddress(self._opening["readonly"], path, memory_bytes(self._opening["memory_limit"]))
        return Store(process_hooks.connection_for(address))  # this process may hold the file already

    def _let_go(self, store: Store) -> None:
        store.flush() if store is self._location or self._opening.get("in_process") else store.close()

    def _find(self) -> Store:
        for place in self._places or (self._location,):
            if isinstance(place, Path) and not place.is_file():
                continue
            store = self._connect(place)
            if self._name in store and self._is_its_run(store, self._name):
                self._location, self._places = place, ()
                return store
            self._let_go(store)
        raise FileMissing(
            f"This buffer's transitions were in {self._place}, which is gone or is now another run's. A saved model "
            'only points to its file: put the file back, or pass replay_buffer_kwargs={"path": ...} to load, with '
            "the file's new path or with another to start empty."
        )

    def _is_its_run(self, store: Store, name: str) -> bool:
        """A set that was merged or restored into another file has lost its run's name."""
        return self._run is None or State(store._connection, _RUNS).get(name, self._run) == self._run

    @property
    def episodes(self) -> Episodes:
        """The episode set that holds the transitions."""
        if self._episodes is None:
            self._open()
        assert self._episodes is not None
        return self._episodes

    def _open(self) -> None:
        """Without limits, which evict: loading a model to look at it loses nothing."""
        store, meaning = self.store, {key: value for key, value in self._settings.items() if key != "budget"}
        episodes = store.episodes(self._name, **meaning)
        if "obs" in (fields := episodes.fields):
            self._check_spaces(episodes, fields)
        if self._scales is not False and (bounds := ActionRange.of(self.action_space)):
            had_scaled = _older.convert_actions(store, episodes, bounds, self._had_env_units)
            self._scales = self._scales or had_scaled
        self._episodes, self._was_used = episodes, True

    def _check_spaces(self, episodes: Episodes, fields: dict[str, Any]) -> None:
        held = episodes.get([])
        for name, space in (("obs", self.observation_space), ("action", self.action_space)):
            if name in fields and (found := each(held[name], lambda column: column.shape[1:])) != shape_of(space):
                raise InvalidInput(
                    f"{episodes!r} holds {name} of shape {found}, but this environment's is {shape_of(space)}. "
                    'Give another "path" or "name" in replay_buffer_kwargs.'
                )

    def _check_resuming(self) -> None:
        held = len(self.episodes)
        if held and not self._resumes and not (self._run and self._is_its_run(self.store, self._name)):
            raise InvalidInput(
                f"{self._place} already holds {held:,} steps, which a new model would train on. In "
                'replay_buffer_kwargs, pass "resume": True if that is meant, or another "path" or "name".'
            )
        self._resumes = True

    def _join_run(self) -> None:
        """Take the name of the set's run, or begin one. Only a buffer that writes does."""
        runs, is_empty = State(self.store._connection, _RUNS), not len(self.episodes)
        if (run := runs.get(self._name)) is None or (is_empty and run != self._run):
            runs[self._name] = run = secrets.token_hex(8)
        self._run = run

    def _stop_writing(self) -> None:
        if self._streams is not None:
            self._streams.interrupt()
        self._streams = self._room = None

    def close(self) -> None:
        """Commit, mark the open episodes as interrupted, and let go of the file. Any later use opens it again."""
        self._stop_writing()
        if self._store is not None:
            self._let_go(self._store)
        self._forget_connection()


def each(values: Any, change: Any) -> Any:
    return {key: change(part) for key, part in values.items()} if isinstance(values, dict) else change(values)


def shape_of(space: spaces.Space[Any]) -> Any:
    return {key: part.shape for key, part in space.items()} if isinstance(space, spaces.Dict) else space.shape
