"""Minari's datasets as episode sets, and episode sets as Minari's datasets. It needs the extra `minari`."""

import dataclasses
import json
import logging
import os
from collections.abc import Mapping
from types import EllipsisType as Omitted
from typing import Any

from replaydb._client.params import Params
from replaydb._core import arguments, settings
from replaydb._core.errors import InvalidInput, InvalidType, NotFound
from replaydb._core.extras import needs_extra
from replaydb._core.sizes import Size
from replaydb._store.handle import Store
from replaydb._store.transfer.imported import Imported, Progress

with needs_extra("minari", "minari", "gymnasium"):
    from gymnasium import Env, Space
    from minari import MinariDataset
    from minari.serialization import deserialize_space

from replaydb._files.minari.about import About
from replaydb._files.minari.reader import OF_THE_FILES, MinariSource
from replaydb._files.minari.writer import is_our_wrapper
from replaydb._store.transfer import provenance
from replaydb._store.transfer.export_minari import MinariExport
from replaydb._store.transfer.import_episodes import EpisodeImport
from replaydb._store.transfer.importing import Options
from replaydb._store.transfer.routes import dataset_name

__all__ = ["export_dataset", "import_dataset", "spaces"]

_TEXTS = ("algorithm_name", "code_permalink", "description")


def import_dataset(
    db: Store, dataset: str | os.PathLike[str] | MinariDataset, into: str, *, budget: Size | Omitted | None = ...,
    capacity: int | Omitted | None = ..., shrink: bool = False, again: bool = False,
    progress: Progress | None = None,
) -> Imported:  # fmt: skip
    """Load a local dataset into the episode set `into` of the store `db`, all of it or nothing.

    Its infos become fields under `infos`.

    >>> done = replaydb.minari.import_dataset(db, "D4RL/door/human-v2", "door")  # doctest: +SKIP

    Args:
        dataset: An id, a folder, or a MinariDataset, which may be filtered.
        budget, capacity, shrink, again, progress: As in `Store.import_file`.

    Raises:
        FileMissing: If there is no such dataset on this machine.
        InvalidInput: If it cannot be read, or does not fit the set.
    """
    if not isinstance(dataset, MinariDataset):
        return db.import_file(
            dataset, into, format="minari", budget=budget, capacity=capacity, shrink=shrink, again=again,
            progress=progress,
        )  # fmt: skip
    name = arguments.label("A collection's name", into)
    changes = settings.checked({"budget": budget, "capacity": capacity})
    with MinariSource(dataset) as source:
        options = Options(shrink=arguments.flag("shrink", shrink))
        return EpisodeImport(db._connection, source, name, None, None, changes, options).run(bool(again), progress)


def export_dataset(
    db: Store, name: str, dataset: str | os.PathLike[str], *, env: Env[Any, Any] | None = None,
    observation_space: Space[Any] | None = None, action_space: Space[Any] | None = None,
    metadata: Mapping[str, Any] | None = None, where: str | None = None, params: Params = None,
    progress: Progress | None = None,
) -> MinariDataset:  # fmt: skip
    """Write the episode set `name` of the store `db` as a new dataset, without loss, and return that.

    What is not given is as in the dataset that the set was imported from.

    >>> episode = db.episodes("walks").add_episode(np.zeros((3, 4)), [0, 1], [0.0, 1.0])
    >>> replaydb.minari.export_dataset(db, "walks", "./walks-v0", metadata={"author": "me"}).total_steps
    2

    Args:
        dataset: An id, or a folder whose name is one.
        env: The environment, for its spaces and for the spec from which Minari makes it again.
        observation_space, action_space: Gymnasium's spaces, in place of those of `env`.
        metadata: A dict with entries such as "author" and "description".
        where, params, progress: As in `Store.export`.

    Raises:
        InvalidInput: If the dataset exists, or a space does not fit.
    """
    entries = _checked(metadata or {})
    if env is not None:
        if not isinstance(env, Env):
            raise InvalidType(f"env must be one Gymnasium environment; got {arguments.brief(env)}.")
        observation_space = env.observation_space if observation_space is None else observation_space
        action_space = env.action_space if action_space is None else action_space
        entries = _spec_of(env) | entries
    export = MinariExport(db[name], dataset_name(dataset), observation_space, action_space, entries)
    export.run(where, params, progress)
    return MinariDataset(export.writer.folder / "data")


def spaces(db: Store, name: str) -> tuple[Space[Any], Space[Any]]:
    """The observation space and the action space of the dataset last imported into the episode set `name` of `db`.

    >>> observation_space, action_space = replaydb.minari.spaces(db, "door")  # doctest: +SKIP

    Raises:
        NotFound: If none was imported.
    """
    about = About.decode(provenance.saved(db._connection, db[name].name))
    if not about.observation_space or not about.action_space:
        raise NotFound(f"No Minari dataset was imported into {name!r}, so its spaces are not known.")
    return deserialize_space(about.observation_space), deserialize_space(about.action_space)


def _checked(metadata: Mapping[str, Any]) -> dict[str, Any]:
    try:
        listed = {key: sorted(value) if isinstance(value, set) else value for key, value in metadata.items()}
        entries: dict[str, Any] = json.loads(json.dumps(listed))
    except (AttributeError, TypeError, ValueError) as error:
        raise InvalidType(f"metadata must be a dict of JSON values: {error}.") from None
    if own := entries.keys() & OF_THE_FILES:
        raise InvalidInput(f"The export sets {min(own)!r} itself. Leave it out of metadata.")
    for key in entries.keys() & _TEXTS:
        arguments.text(key, entries[key])
    for key in entries.keys() & {"author", "author_email"}:
        for person in entries[key] if isinstance(entries[key], list) else [entries[key]]:
            arguments.text(key, person)
    return entries


def _spec_of(env: Env[Any, Any]) -> dict[str, str]:
    """Without replaydb's wrappers, whose functions have no JSON."""
    if (spec := env.spec) is None:
        return {}
    wrappers = tuple(w for w in spec.additional_wrappers if not is_our_wrapper(w.entry_point, w.kwargs))
    try:
        return {"env_spec": dataclasses.replace(spec, additional_wrappers=wrappers).to_json()}
    except (TypeError, ValueError) as error:
        logging.getLogger("replaydb").warning("Minari will not be able to make the environment again: %s", error)
        return {}
