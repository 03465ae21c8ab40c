"""All that is known of what releases 0.1 and 0.2 stored: their saved models, saved buffers and episode sets."""

import hashlib
import os
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc

from replaydb._client.state import State
from replaydb._core.arrays import Array
from replaydb._core.errors import AccessDenied
from replaydb._core.sql_text import view_name
from replaydb._features.episodes.handle import Episodes
from replaydb._store.handle import Store
from replaydb.sb3._actions import ActionRange
from replaydb.sb3._algorithm import Loading
from replaydb.sb3._streams import CAPACITIES

_CONVERSIONS = "sb3-converted"  # of the state: when the judged episodes began, and the scaled ones' prints
_ROUNDING = 1e-4  # by which an action may lie outside its bounds
_STEPS_AN_UPDATE = 2**14

# Saved models


def drop_options(options: dict[str, Any]) -> bool | None:
    """Remove a saved model's options that no longer exist. Returns whether they said the set has the env's units."""
    return options.pop("scale_actions", None)  # type: ignore[no-any-return]


def update_model(algorithm: Any, loading: Loading, options: dict[str, Any]) -> None:
    """Its buffer had only the `n_steps` of its own `options`, and the model goes on as it was trained."""
    drop_options(options)
    if loading.bookmark is None and loading.had_our_buffer and "n_steps" not in loading.overridden:
        algorithm.n_steps = 1


def places_of(path: str | os.PathLike[str], folder: Path | None) -> list[Path]:
    """Where the file of a model saved in `folder` may be. Its `path` starts from wherever the run was started."""
    given, here = Path(path).expanduser(), Path.cwd()
    if folder is None:
        return [here / given]
    if given.is_absolute():
        return [given, folder / given.name]
    starts = [folder, *folder.parents]
    return [start / given for start in ([here, *starts] if here in starts else [*starts, here])]


# Saved buffers


def buffer_state(state: dict[str, Any]) -> dict[str, Any]:
    """A buffer's pickled attributes, as this release has them."""
    if "_opening" in state:
        return state
    in_env_units, parts = state.pop("_scale_actions", None), state.pop("_saved_steps", None)
    served = state.pop("_checks_actions", None) is not None
    saved: dict[str, Any] = {
        "parts": parts,
        "streams": {},
        "stacking": {},
        "as_sampled": not in_env_units,
        "pos": 0,
        "count": None,
    }
    for gone in ("_trained_steps", "_resumes", "_takes_snapshots"):
        state.pop(gone, None)
    return state | {
        "_opening": {"memory_limit": state.pop("_memory_limit")},
        "_most_steps": state["buffer_size"] * state["n_envs"],
        "_evicts_others": bool(state.pop("_evict_others", False)),
        "_scales": None if in_env_units is None else in_env_units or served,  # 0.1 did not say who sampled
        "_had_env_units": in_env_units if in_env_units or served else None,
        "_snapshot": None if parts is None else saved,
        "_added_at_save": state.pop("_saved_count", None),
    }


# Episode sets. Their buffers' streams had the names that RecordVectorEpisodes also gives, and their actions were as
# the caller gave them, so in [-1, 1] under an algorithm.


_BUFFERS_STREAM = "regexp_full_match(e.stream, 'env-[0-9]+|copied')"
_NARROW = "s.reward = s.reward::FLOAT"  # a buffer's rewards are float32, and a vector environment's float64
_TELLING = "s.reward * 256 != round(s.reward * 256)"  # a round number is the same in both


def _may_be_a_buffers(store: Store) -> str:
    """A condition on a row `e` of meta.episodes."""
    return f"(epoch_us(e.started) < {int(State(store._connection, 'format').get('0003', 0))} AND {_BUFFERS_STREAM})"


def was_a_buffers(store: Store, episodes: Episodes) -> str:
    """A condition on an episode: its row `e` of meta.episodes, and the group of its steps `s`."""
    likely = f"({_has_a_buffer(store, episodes)} OR bool_or({_TELLING}))"
    return f"(bool_and({_may_be_a_buffers(store)} AND {_NARROW}) AND {likely})"


def _has_a_buffer(store: Store, episodes: Episodes) -> bool:
    """Whether a buffer began the set, or limited one that a vector environment's recorder did not begin."""
    if episodes.fields["reward"].dtype == "float32":
        return True
    if episodes.stats().capacity is None and episodes.name not in State(store._connection, CAPACITIES):
        return False
    query = f"SELECT NOT arg_min({_BUFFERS_STREAM}, started) FROM meta.episodes e WHERE collection = ?"
    return bool(store.sql(query, [episodes.name], timeout=None)[0][0].as_py())


def convert_actions(store: Store, episodes: Episodes, bounds: ActionRange, had_env_units: bool | None) -> bool:
    """Rewrite a set's scaled actions in the environment's units. Returns whether it has ever had any.

    `had_env_units` is what a saved model or buffer says of its own steps.

    The print of each scaled episode is stored first, and an episode is converted only while it still has that print.
    So a kill, a second process or a restored backup never leaves one converted twice, or not at all.
    """
    if not len(episodes):
        return False
    steps = store.sql(
        f"SELECT s._id, s.episode, s.action, {_NARROW} AS narrow, {_TELLING} AS telling, e.worker, "
        f"epoch_us(e.started) AS started FROM {view_name(episodes.sql_name)} s JOIN meta.episodes e USING (episode) "
        f"WHERE {_may_be_a_buffers(store)} ORDER BY s.episode, s.step",
        timeout=None,
    )
    conversions = State(store._connection, _CONVERSIONS)  # read after the steps, which are changed after it
    records = dict(conversions)  # they name no id, so they hold for whichever set their episodes are merged into
    judged, scaled = ({n for record in records.values() for n in record[part].tolist()} for part in (0, 1))
    had_scaled = any(len(record[1]) for key, record in records.items() if key.rpartition(":")[0] == episodes.name)
    if not len(steps):
        return had_scaled
    ids, episode_of, narrow, started = (steps[name].to_numpy() for name in ("_id", "episode", "narrow", "started"))
    actions = pc.list_flatten(steps["action"], recursive=True) if bounds.middle.ndim else steps["action"]
    actions = actions.to_numpy().reshape(len(ids), *bounds.middle.shape)
    starts = [0, *(np.flatnonzero(np.diff(episode_of)) + 1).tolist()]
    spans = [slice(*ends) for ends in zip(starts, [*starts[1:], len(ids)], strict=True)]
    prints = [_print_of(started[span.start], actions[span], bounds) for span in spans]

    if new := [number for number, span in enumerate(spans) if started[span.start] not in judged]:
        by_worker, found = defaultdict(list), []
        for number in new:
            if not had_env_units and narrow[spans[number]].all():
                by_worker[steps["worker"][spans[number].start].as_py()].append(number)
        has_a_buffer, telling = had_env_units is False or _has_a_buffer(store, episodes), steps["telling"].to_numpy()
        for numbers in by_worker.values():
            likely = has_a_buffer or any(telling[spans[number]].any() for number in numbers)
            verdicts = _are_scaled([actions[spans[number]] for number in numbers], bounds, likely)
            found += [prints[number] for number, verdict in zip(numbers, verdicts, strict=True) if verdict]
        scaled.update(found)
        had_scaled, begun = had_scaled or bool(found), started[starts][new]
        if not store._connection.address.readonly:
            conversions[f"{episodes.name}:{begun.min()}"] = [begun, np.array(found, np.int64)]

    due = [span for span, own in zip(spans, prints, strict=True) if own in scaled and own]
    if due and store._connection.address.readonly:
        raise AccessDenied(
            f"{episodes!r} holds actions that an earlier release scaled to [-1, 1]. Sample it once from a store that "
            "is not read-only, which converts them to the environment's units."
        )
    while due:  # whole episodes at a time, since an update is all or nothing
        count = 1 + np.cumsum([span.stop - span.start for span in due[:_STEPS_AN_UPDATE]]).searchsorted(
            _STEPS_AN_UPDATE
        )
        rows, due = np.r_[tuple(due[:count])], due[count:]
        episodes.update(ids[rows], {"action": bounds.unscaled(actions[rows])})
    store.flush()
    return had_scaled


def _print_of(started: int, actions: Array, bounds: ActionRange) -> int:
    """Of an episode's last action that converting changes, which eviction leaves longest. 0 if it has none."""
    changing = np.flatnonzero((bounds.unscaled(actions) != actions).reshape(len(actions), -1).any(axis=1))
    if not len(changing):
        return 0
    digest = hashlib.sha256(np.int64(started).tobytes() + actions[changing[-1]].astype(np.float64).tobytes())
    return int.from_bytes(digest.digest()[:7])


def _are_scaled(episodes: list[Array], bounds: ActionRange, likely: bool) -> list[bool]:
    """For one process's episodes. Those whose actions would fit either unit go with the others."""
    verdicts = []
    for actions in episodes:
        beyond_one = (np.abs(actions) > 1 + _ROUNDING).any()
        beyond_bounds = (np.abs(actions - bounds.middle) > bounds.half_width + _ROUNDING).any()
        verdicts.append(False if beyond_one else True if beyond_bounds else None)
    sure = set(verdicts) - {None}
    usual = bool(sure.pop()) if len(sure) == 1 else likely
    return [usual if verdict is None else verdict for verdict in verdicts]
