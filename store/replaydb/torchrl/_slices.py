"""Drawing slices of trajectories: a draw picks a slice's last row, and its links lead to the others."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from replaydb._core import arguments
from replaydb._core.arrays import Array
from replaydb._core.sql_text import view_name
from replaydb._errors import Empty, InvalidInput
from replaydb._handles.batch import Batch
from replaydb._handles.buffer import Buffer
from replaydb._handles.store import Store
from replaydb.torchrl._links import OFFSET, RUN, STEP, id_before_stretch
from replaydb.torchrl._tensordicts import LINK

Draw = Callable[[int, str | None], Batch]  # of so many rows, under a SQL condition

# Rounds draw from all rows, then from those late enough in their run, then from those whose slice is known to be held.
_BLIND_ROUNDS = 4
_GUESSING_ROUNDS = 8
_ROUNDS = 14
_RUN, _STEP = f"{LINK}[{RUN + 1}]", f"{LINK}[{STEP + 1}]"  # in SQL


class Slicing:
    """How a batch is cut into slices, if it is. As in TorchRL's SliceSampler, a batch size counts steps."""

    def __init__(self, slice_len: int | None, num_slices: int | None) -> None:
        if slice_len is not None and num_slices is not None:
            raise InvalidInput("Give slice_len or num_slices, not both: the batch size sets the other.")
        self._slice_len = None if slice_len is None else arguments.whole("slice_len", slice_len, 1)
        self._num_slices = None if num_slices is None else arguments.whole("num_slices", num_slices, 1)

    def length(self, batch_size: int) -> int | None:
        """The length of each slice in a batch of that size, or None without slices."""
        if (given := self._slice_len or self._num_slices) is None:
            return None
        if arguments.whole("batch_size", batch_size, 1) % given:
            name = "slice_len" if self._slice_len else "num_slices"
            raise InvalidInput(f"The batch size counts steps, so {batch_size} must be a multiple of {name}={given}.")
        return self._slice_len or batch_size // given


def draw_slices(store: Store, rows: Buffer, draw: Draw, count: int, length: int) -> tuple[Batch, Array]:
    """The rows of `count` slices, one slice after another, and each slice's importance weight."""
    ids, weights = np.empty((0, length), np.int64), np.empty(0)
    for attempt in range(_ROUNDS):
        missing = count - len(ids)
        if attempt < _BLIND_ROUNDS:
            lasts = draw((missing + 2) * 2 ** (attempt + 1), None)
        elif attempt < _GUESSING_ROUNDS:
            lasts = _draw_among(rows, draw, missing, f"{_STEP} >= {length - 1}", length)
        else:
            ends = ", ".join(map(str, _last_ids(store, rows, length))) or "NULL"
            lasts = _draw_among(rows, draw, missing, f"_id IN ({ends})", length)
        if LINK not in lasts:
            break
        chosen = np.flatnonzero(lasts[LINK][:, STEP] >= length - 1)[:missing]
        ids = np.concatenate([ids, _walk_back(rows, lasts.ids[chosen], lasts[LINK][chosen], length)])
        weights = np.concatenate([weights, lasts.weights[chosen]])
        if len(ids) == count:
            batch = rows.get(ids[ids >= 0], skip_missing=True)
            if (whole := _are_whole(ids, batch)).all():
                return batch, weights
            ids, weights = ids[whole], weights[whole]
    raise _no_slice(rows, length)


def _are_whole(ids: Array, found: Batch) -> Array:
    """Which slices have all their rows, in order. Links mislead once rows have been copied and given new ids."""
    links = np.full((*ids.shape, 4), -1)
    links[np.isin(ids, found.ids)] = found[LINK]
    same_run = (links[..., RUN] == links[:, -1:, RUN]).all(axis=1)
    in_order = (np.diff(links[..., STEP]) == 1).all(axis=1)
    whole: Array = same_run & in_order & (links[..., STEP] >= 0).all(axis=1)
    return whole


def has_slice(store: Store, rows: Buffer, length: int) -> bool:
    return LINK in rows.fields and bool(_last_ids(store, rows, length, "LIMIT 1"))


def _draw_among(rows: Buffer, draw: Draw, count: int, where: str, length: int) -> Batch:
    try:
        return draw(count, where)
    except Empty:
        raise _no_slice(rows, length) from None


def _no_slice(rows: Buffer, length: int) -> Empty:
    return Empty(
        f"{rows.name!r} holds no {length} consecutive steps of one trajectory. Add more through this class, or ask "
        "for shorter slices."
    )


def _last_ids(store: Store, rows: Buffer, length: int, limit: str = "") -> list[int]:
    """The rows that end a slice which is held whole. It reads every row's link."""
    table = view_name(rows.sql_name)
    first_step = f"lag({_STEP}, {length - 1}) OVER (PARTITION BY {_RUN} ORDER BY {_STEP})"
    found = store.sql(f"SELECT _id FROM {table} QUALIFY {_STEP} - {first_step} = {length - 1} {limit}")
    return list(found["_id"].to_pylist())


def _walk_back(rows: Buffer, last_ids: Array, links: Array, length: int) -> Array:
    """The ids of the slices that end at these rows, with one request for each stretch. A lost part is -1."""
    ids = np.full((len(last_ids), length), -1)
    places = np.arange(length)
    slices, place = np.arange(len(last_ids)), np.full(len(last_ids), length - 1)  # where each of `last_ids` goes
    while len(slices):
        behind = place[:, None] - places
        in_stretch = (behind >= 0) & (behind <= links[:, OFFSET, None])
        ids[slices] = np.where(in_stretch, last_ids[:, None] - behind, ids[slices])
        place = place - links[:, OFFSET] - 1
        if not (more := place >= 0).any():
            break
        wanted = id_before_stretch(last_ids, links)[more].clip(0)
        found = rows.get(wanted, skip_missing=True)
        held = np.isin(wanted, found.ids) if len(found) < len(wanted) else slice(None)
        slices, place, last_ids, links = slices[more][held], place[more][held], found.ids, found[LINK]
    return ids


def boundary_flags(data: TensorDictBase, length: int) -> dict[Any, torch.Tensor]:
    """The entries by which TorchRL's value estimators and recurrent modules tell where each slice starts and ends."""
    stored = data.get(("next", "done"), None)
    done = torch.zeros((len(data), 1), dtype=torch.bool, device=data.device) if stored is None else stored.clone()
    truncated = torch.zeros_like(done)
    done[length - 1 :: length] = truncated[length - 1 :: length] = True
    flags: dict[Any, torch.Tensor] = {("next", "truncated"): truncated, ("next", "done"): done}
    if data.get(("next", "terminated"), None) is None:
        flags["next", "terminated"] = torch.zeros_like(done)
    if (is_init := data.get("is_init", None)) is not None:
        flags["is_init"] = is_init.clone()
        flags["is_init"][::length] = True
    return flags
