"""Writes a Minari dataset, an episode at a time and without loss."""

import base64
import json
import logging
import secrets
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import minari
import numpy as np
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage
from minari.namespace import create_namespace, list_local_namespaces
from minari.serialization import deserialize_space

from replaydb._core import platform
from replaydb._core.arrays import Array
from replaydb._core.errors import Error, InvalidInput
from replaydb._core.rows import json_values
from replaydb._core.rows.fields import Spec, flatten, nest
from replaydb._core.state_codec import decode_value
from replaydb._files.chunk import Chunk, FieldPath, distinct
from replaydb._files.minari.about import REST, SEED, About
from replaydb._files.minari.places import new_place
from replaydb._files.minari.spaces import Space, check_space, in_form_of, widest_space
from replaydb._files.source import write_errors
from replaydb._files.steps.transitions import EPISODE, REWARD, STEP, TERMINATED, TRUNCATED

_NOT_INFOS = (EPISODE, STEP, REWARD, TERMINATED, TRUNCATED, SEED, REST)
SPECS = ("env_spec", "eval_env_spec")  # the metadata from which Minari makes environments
_EPISODES_A_CALL = 256

_log = logging.getLogger("replaydb")


class MinariWriter:
    """`fields` are an episode set's, with its frames stacked. A space that is None is as imported, or else widest."""

    def __init__(
        self, name: str, fields: Sequence[Spec], about: About, observation_space: Space | None,
        action_space: Space | None,
    ) -> None:  # fmt: skip
        self.dataset_id, self.folder = new_place(name)
        self._about = about
        self._observed, self._acted = ([f for f in fields if f.path[0] == root] for root in ("obs", "action"))
        self._observation_space = _space(
            "observation_space", observation_space, about.observation_space, self._observed
        )
        self._action_space = _space("action_space", action_space, about.action_space, self._acted)
        others = [f for f in fields if f.path[0] not in ("obs", "action") and f.path not in _NOT_INFOS]
        self._others = {field.path: field for field in others}
        self._infos = _info_keys(list(self._others))
        keys = [key for field in (*self._observed, *self._acted, *others) for key in field.path]
        self._format = "arrow" if any("/" in key or key == "." for key in keys) else "hdf5"  # to HDF5 these are paths
        self.metadata = about.metadata | {"dataset_id": self.dataset_id, "minari_version": minari.__version__}
        for key in self.metadata.keys() & {"author", "author_email"}:
            people = self.metadata[key]
            self.metadata[key] = {people} if isinstance(people, str) else set(people)
        for key in filter(self.metadata.get, SPECS):
            self.metadata[key] = _without_our_wrappers(key, self.metadata[key])

    def write(self, episodes: Iterable[Chunk]) -> int:
        """Returns the number of steps. The dataset appears only once it is complete.

        A chunk of T + 1 rows is one episode. Its first row has the first observation and the infos beside it.
        """
        with write_errors(self.folder), self._drafting() as draft:
            storage = MinariStorage.new(
                draft / "data", self._observation_space, self._action_space, data_format=self._format,
                jpeg_encoding=False,
            )  # fmt: skip
            storage.update_metadata(self.metadata)
            remaining = iter(episodes)
            while self._write_some(storage, islice(remaining, _EPISODES_A_CALL)):
                pass
            self._read_back(draft / "data")
            return int(storage.total_steps)

    def _read_back(self, folder: Path) -> None:
        """Minari writes some things that it cannot read."""
        try:
            dataset = minari.MinariDataset(folder)
            for number in range(len(dataset)):
                dataset[number]
        except Exception as error:
            raise InvalidInput(
                f"Minari could not read {self.dataset_id} back, so it is not kept: {error!r}. Check the metadata and "
                "the spaces, or export to Parquet."
            ) from error

    @contextmanager
    def _drafting(self) -> Iterator[Path]:
        namespace = self.dataset_id.rpartition("/")[0]
        if namespace and namespace not in list_local_namespaces():
            create_namespace(namespace)
        draft = self.folder.with_name(f".{self.folder.name[:40]}.{secrets.token_hex(4)}.partial")
        draft.mkdir()
        try:
            yield draft
            for file in (draft / "data").rglob("*"):
                platform.sync(file)
            draft.rename(self.folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def _write_some(self, storage: MinariStorage, episodes: Iterable[Chunk]) -> bool:
        first, metadata = storage.total_episodes, []

        def buffers() -> Iterator[EpisodeBuffer]:
            for chunk in episodes:
                buffer, more = self._buffer(chunk)
                metadata.append(more)
                yield buffer

        try:
            storage.update_episodes(buffers())
            if any(metadata):
                storage.update_episode_metadata(metadata, range(first, first + len(metadata)))
        except Error:
            raise
        except (
            TypeError,
            ValueError,
            AssertionError,
            NotImplementedError,
        ) as error:  # such as for text with a NUL in it
            raise InvalidInput(f"Minari could not write {self.dataset_id}: {error}. Export to Parquet.") from error
        return bool(metadata)

    def _buffer(self, chunk: Chunk) -> tuple[EpisodeBuffer, dict[str, Any]]:
        """The episode, and its metadata."""
        about, steps = self._about, chunk.take(slice(1, None))
        if lacking := [field.name for field in (*self._observed, *self._acted) if field.path in steps.present]:
            raise InvalidInput(
                f"Some steps lack {lacking[0]!r}, and Minari's spaces allow no gap. Leave them out with where=, or "
                "export to Parquet."
            )
        rest = decode_value(_of_first(steps, REST)) if _of_first(steps, REST) else {}
        terminated, truncated = steps.columns[TERMINATED], steps.columns[TRUNCATED].copy()
        if not terminated[-1] and not about.has_open_ends:
            truncated[-1] = True  # as Minari's own collector marks an episode that is left
        rewards = steps.columns[REWARD]
        with np.errstate(invalid="ignore"):
            as_imported = rewards.astype(about.reward_dtype or rewards.dtype)
        rewards = as_imported if np.array_equal(as_imported, rewards) else rewards
        infos = self._infos_of(chunk, steps) | {tuple(key): values for key, values in rest.get("infos", ())}
        if self._format == "arrow":  # which cannot read back an array of one dimension, but can a list
            infos = {key: list(values) if np.ndim(values) == 1 else values for key, values in infos.items()}
        observations = nest((field.path, chunk.columns[field.path]) for field in self._observed)["obs"]
        actions = nest((field.path, steps.columns[field.path]) for field in self._acted)["action"]
        columns: dict[str, Any] = {"rewards": rewards, "terminations": terminated, "truncations": truncated}
        buffer = EpisodeBuffer(
            seed=_of_first(steps, SEED),
            observations=in_form_of(self._observation_space, observations),
            actions=in_form_of(self._action_space, actions),
            infos=nest(infos.items()) if infos or about.has_infos else None,
            **columns,
        )
        statistics = minari.EpisodeMetadataCallback()(columns) if about.has_statistics else {}
        return buffer, statistics | _attributes(rest.get("metadata", {}))

    def _infos_of(self, chunk: Chunk, steps: Chunk) -> dict[FieldPath, Any]:
        """Those that the episode has at all. A gap is NaN in floats, and otherwise false in a mask, as in Gymnasium."""
        infos = {}
        for path, key in self._infos.items():
            if not steps.has(path).any():
                continue
            rows, field = steps if path in self._about.short_infos else chunk, self._others[path]
            values, present = rows.columns[path], rows.has(path)
            if field.holds_objects:
                texts = iter(_as_text(field, values[present]))
                values = [next(texts) if has else "" for has in present]  # type: ignore[assignment]
            elif not present.all():
                values = values.copy()
                values[~present] = np.nan if values.dtype.kind == "f" else 0
            infos[key] = values
            if not steps.has(path).all() and (field.holds_objects or np.dtype(field.dtype).kind != "f"):
                (mask,) = distinct([f"_{key[-1]}"], (other[-1] for other in self._infos.values()))
                infos[(*key[:-1], mask)] = present
        return infos


def _as_text(field: Spec, values: Array) -> list[str]:
    """Minari holds neither bytes, JSON nor arrays of varying length."""
    if field.dtype == "bytes":
        return [base64.b64encode(value).decode() for value in values]
    if field.dtype == "json":
        return list(json_values.texts(values))
    return [json.dumps(value.tolist()) for value in values] if field.numeric else list(values)


def is_our_wrapper(entry_point: str, options: Mapping[str, Any] | None) -> bool:
    """It names a store, to which whoever recovers the environment would write. So does a subclass, by its options."""
    stores = [value for value in (options or {}).values() if isinstance(value, dict) and "store" in value]
    return entry_point.startswith("replaydb.") or any(value.keys() <= {"store", "episodes"} for value in stores)


def _without_our_wrappers(key: str, spec: Any) -> Any:
    try:
        parsed = json.loads(spec)
        kept = [w for w in parsed.get("additional_wrappers", []) if not is_our_wrapper(w["entry_point"], w["kwargs"])]
    except (TypeError, ValueError, KeyError, AttributeError):
        raise InvalidInput(f"The metadata's {key!r} must be the text that env.spec.to_json() gives.") from None
    return spec if kept == parsed.get("additional_wrappers", []) else json.dumps(parsed | {"additional_wrappers": kept})


def _space(option: str, given: Space | None, imported: str | None, fields: Sequence[Spec]) -> Space:
    for field in fields:
        if field.holds_objects and field.dtype != "text":
            raise InvalidInput(f"Minari has no space for {field.name!r}, which is {field.describe()}.")
    if given is None and imported is None:
        _log.warning("The %s is not known, so the dataset gets the widest that its fields allow.", option)
        return widest_space(fields)
    space: Space = deserialize_space(imported or "") if given is None else given
    check_space(option, space, fields, shapes_too=given is not None)  # Minari never checked an imported one's
    return space


def _info_keys(paths: list[FieldPath]) -> dict[FieldPath, FieldPath]:
    """The fields under `infos` are the infos' own keys, and any other field is one more."""
    inner = {path: path[1:] for path in paths if path[0] == "infos" and path[1:]}
    roots = list(dict.fromkeys(path[0] for path in paths if path not in inner))
    names = dict(zip(roots, distinct(roots, (key[0] for key in inner.values())), strict=True))
    return inner | {path: (names[path[0]], *path[1:]) for path in paths if path not in inner}


def _of_first(steps: Chunk, path: FieldPath) -> Any:
    return steps.columns[path].item(0) if path in steps.columns and steps.has(path)[0] else None


def _attributes(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """As Minari keeps nested metadata, such as an episode's options, in HDF5, which has no None."""
    return {"/".join(path): value for path, value in flatten(metadata) if value is not None}
