"""Reads a Minari dataset as transitions, an episode at a time."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from minari import EpisodeMetadataCallback, MinariDataset
from minari.dataset.minari_storage import MinariStorage
from minari.serialization import serialize_space

from replaydb._core.arrays import Array, objects
from replaydb._core.errors import InvalidInput
from replaydb._core.rows.fields import NUMERIC, Spec
from replaydb._core.state_codec import encode_value
from replaydb._files.chunk import Chunk, FieldPath, blank, joined, least_bytes, listed
from replaydb._files.limits import CHUNK_BYTES
from replaydb._files.minari.about import REST, SEED, About
from replaydb._files.source import Source
from replaydb._files.steps.transitions import EARLIER, EPISODE, REWARD, TERMINATED, TRUNCATED

_EPISODES_A_CHUNK = 256
# Metadata that describes the files, and so is made anew by an export.
OF_THE_FILES = {
    *("dataset_id", "dataset_size", "total_episodes", "total_steps", "data_format", "jpeg_encoding"),
    *("minari_version", "observation_space", "action_space"),
}


@dataclass
class _Episode:
    number: int
    steps: int
    parts: dict[FieldPath, Array]  # obs, action, reward and the flags
    infos: dict[FieldPath, Array]
    metadata: dict[str, Any]  # but for the seed and what follows from the steps
    seed: int | None


class MinariSource(Source):
    format = "minari"
    holds_episodes = True
    _damage = (AssertionError, LookupError, NotImplementedError, OSError, RuntimeError, TypeError, ValueError)

    def __init__(self, dataset: Path | MinariDataset) -> None:
        """A path is that of the folder with metadata.json."""
        self._dataset: Any = dataset
        self._about = About()
        self._infos: dict[FieldPath, Spec] = {}
        super().__init__(dataset if isinstance(dataset, Path) else dataset.storage.data_path)

    @property
    def label(self) -> str:
        return (self.path.absolute().parent if self.path.name == "data" else self.path).name

    def _open(self) -> None:
        metadata = MinariStorage.read_raw_metadata(self.path)
        if isinstance(self._dataset, Path):
            if not {"observation_space", "action_space"} <= metadata.keys():
                raise InvalidInput(
                    "it states no spaces, so Minari would run the code that its env_spec names; if you trust it, "
                    "pass minari.load_dataset(...) to replaydb.minari.import_dataset"
                )
            self._dataset = MinariDataset(self.path)
        self._about.metadata = {key: value for key, value in metadata.items() if key not in OF_THE_FILES}
        self._about.observation_space = str(serialize_space(self._dataset.observation_space))
        self._about.action_space = str(serialize_space(self._dataset.action_space))

    def _survey(self) -> None:
        self._open()
        about, parts, firsts = self._about, dict[FieldPath, Spec](), dict[FieldPath, Spec]()
        odd: dict[FieldPath, None] = {}
        episodes = early_ends = 0
        for episode in self._episodes():
            episodes += 1
            self.rows += episode.steps
            for path, values in episode.parts.items():
                if not _widen(parts, path, values):
                    raise InvalidInput(f"{'.'.join(path)!r} has another type or shape in episode {episode.number}")
            for path, values in episode.infos.items():
                if path not in self._infos and values.shape[:1] == (episode.steps,) and _spec(path, values):
                    about.short_infos.add(path)
                if not (self._has_right_length(path, values, episode) and _widen(self._infos, path, values)):
                    odd[path] = None
            if episode.seed is not None:
                firsts[SEED] = Spec(SEED, "uint64")
            if episode.metadata or odd:
                firsts[REST] = Spec(REST, "bytes")
            ends = np.logical_or(episode.parts[TERMINATED], episode.parts[TRUNCATED])
            early_ends += int(ends[:-1].sum())
            about.has_open_ends |= not ends[-1]
        if not episodes:
            raise InvalidInput("the dataset has no steps")
        about.reward_dtype, about.has_infos = parts[REWARD].dtype, about.has_infos or bool(self._infos)
        self.about, self._parts, self._firsts = msgspec.json.encode(about), parts, firsts
        self.columns = [Spec(EPISODE, "int64"), *parts.values(), *self._infos.values(), *firsts.values()]
        self.columns += [_moved(spec, ("next_obs", *path[1:])) for path, spec in parts.items() if path[0] == "obs"]
        self.columns += [_moved(spec, (EARLIER, *path)) for path, spec in self._infos.items()]
        if empty := len(self._dataset) - episodes:
            self.notes.append(f"left out {empty:,} of the episodes, which have no steps")
        if early_ends:
            self.notes.append(f"{early_ends:,} steps have a flag in mid-episode; a new episode begins after each")
        if odd:
            names = listed((".".join(path) for path in odd), 5)
            self.notes.append(f"where {names} lacks one like value a step, it is kept only for an export to Minari")

    def _has_right_length(self, path: FieldPath, values: Array, episode: _Episode) -> bool:
        return values.shape[:1] == (episode.steps + (path not in self._about.short_infos),)

    def _episodes(self) -> Iterator[_Episode]:
        """Each is asked for by itself, since Minari's Arrow formats read ahead without limit."""
        storage = self._dataset.storage
        for number in self._dataset.episode_indices.tolist():
            (metadata,) = storage.get_episode_metadata([number])
            if metadata.get("total_steps") != 0:
                (data,) = storage.get_episodes([number])
                yield self._episode(number, data, metadata)

    def _episode(self, number: int, data: dict[str, Any], metadata: dict[str, Any]) -> _Episode:
        steps = metadata.pop("total_steps", len(data["rewards"]))
        parts = dict(_leaves(data["observations"], ("obs",))) | dict(_leaves(data["actions"], ("action",)))
        for column, key in (REWARD, "rewards"), (TERMINATED, "terminations"), (TRUNCATED, "truncations"):
            parts[column] = np.asarray(data[key]).reshape(-1)
        for path, values in parts.items():
            if len(values) != steps + (path[0] == "obs"):
                raise InvalidInput(
                    f"episode {number} has {steps:,} steps, but Minari gives {len(values):,} of {'.'.join(path)!r}; "
                    "it needs one of everything a step, and one more observation"
                )
        metadata.pop("id", None)
        seed = metadata.pop("seed") if type(metadata.get("seed")) is int and 0 <= metadata["seed"] < 2**64 else None
        statistics = EpisodeMetadataCallback()(data) if "rewards_sum" in metadata else {}
        if statistics and all(np.array_equal(metadata.get(key, ()), value) for key, value in statistics.items()):
            self._about.has_statistics = True
            metadata = {key: value for key, value in metadata.items() if key not in statistics}
        self._about.has_infos = data["infos"] is not None
        return _Episode(number, int(steps), parts, dict(_leaves(data["infos"] or {}, ("infos",))), metadata, seed)

    def _read(self) -> Iterator[Chunk]:
        held: list[Chunk] = []
        most_rows = CHUNK_BYTES // 4 // least_bytes(self.columns)
        for episode in self._episodes():
            if held and (len(held) == _EPISODES_A_CHUNK or sum(map(len, held)) + episode.steps > most_rows):
                yield joined(held)
                held = []
            held.append(self._chunk(episode))
        yield joined(held)

    def _chunk(self, episode: _Episode) -> Chunk:
        steps, nowhere = episode.steps, np.zeros(episode.steps, bool)
        chunk = Chunk({EPISODE: np.full(steps, episode.number)})
        for path, spec in self._parts.items():
            values = _typed(spec, episode.parts[path])
            chunk.put(path, values[:steps])
            if path[0] == "obs":
                chunk.put(("next_obs", *path[1:]), values[1:])
        odd = dict(episode.infos)
        for path, spec in self._infos.items():
            chunk.put(path, blanks := _blanks(spec, steps), nowhere)
            chunk.put((EARLIER, *path), blanks, nowhere)
            if path in odd and self._has_right_length(path, odd[path], episode) and _is_like(spec, odd[path]):
                values = _typed(spec, odd.pop(path))
                chunk.columns[path] = values[-steps:]
                del chunk.present[path]
                if len(values) > steps:
                    chunk.columns[EARLIER, *path] = values[:steps]
                    del chunk.present[EARLIER, *path]
        odd_infos = [[path[1:], v.tolist() if v.dtype == object else v[()]] for path, v in odd.items()]
        rest = encode_value({"metadata": episode.metadata, "infos": odd_infos}) if episode.metadata or odd else None
        for path, spec in self._firsts.items():
            value = episode.seed if path == SEED else rest
            chunk.put(path, _blanks(spec, steps).copy(), (np.arange(steps) == 0) & (value is not None))
            if value is not None:
                chunk.columns[path][0] = value
        return chunk

    @cached_property
    def fingerprint(self) -> str:
        """Of all its files, and of which episodes were chosen."""
        digest = hashlib.sha256(np.asarray(self._dataset.episode_indices, np.int64).tobytes())
        with self._reading():
            for path in sorted(filter(Path.is_file, self.path.rglob("*"))):
                with path.open("rb") as file:
                    digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()

    def _current_version(self) -> tuple[int, int]:
        status = (self.path / "metadata.json").stat()  # Minari rewrites it with every change
        return status.st_size, status.st_mtime_ns


def _leaves(value: Any, path: FieldPath) -> Iterator[tuple[FieldPath, Array]]:
    """Each array of a nest of dicts and tuples. A tuple's keys are "0", "1" and so on, and text is objects."""
    if isinstance(value, Mapping | tuple):
        for key, member in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(member, (*path, str(key)))
        return
    array = objects(value) if isinstance(value, list) else np.asarray(value)
    if array.ndim != 1 or array.dtype.kind not in "OU" or not len(array):
        yield path, array
    elif isinstance(array[0], Mapping):  # which is how the Arrow formats give nested infos
        for key in array[0]:
            yield from _leaves(np.array([entry[key] for entry in array]), (*path, key))
    else:
        yield path, objects([v.decode(errors="backslashreplace") if type(v) is bytes else v for v in array.tolist()])


def _spec(path: FieldPath, values: Array) -> Spec | None:
    if values.dtype.name in NUMERIC and values.ndim and values.size:
        return Spec(path, values.dtype.name, values.shape[1:])
    return Spec(path, "text") if values.ndim == 1 and all(isinstance(v, str) for v in values) else None


def _is_like(spec: Spec, values: Array) -> bool:
    found = _spec(spec.path, values)
    return found is not None and (found.numeric, found.shape) == (spec.numeric, spec.shape)


def _widen(specs: dict[FieldPath, Spec], path: FieldPath, values: Array) -> bool:
    """Make the path's column able to hold the values, if it can be."""
    if not (spec := specs.get(path) or _spec(path, values)) or not _is_like(spec, values):
        return False
    specs[path] = Spec(path, np.result_type(spec.dtype, values).name, spec.shape) if spec.numeric else spec
    return True


def _moved(spec: Spec, path: FieldPath) -> Spec:
    return Spec(path, spec.dtype, spec.shape)


def _typed(spec: Spec, values: Array) -> Array:
    return values.astype(spec.dtype, copy=False) if spec.numeric else values


def _blanks(spec: Spec, count: int) -> Array:
    return np.broadcast_to(np.array(blank(spec), spec.dtype if spec.numeric else object), (count, *spec.fixed_shape))
