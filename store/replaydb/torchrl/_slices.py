"""Drawing slices of trajectories: a draw picks a slice's last row, and its links lead to the others."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from replaydb._client.batch import Batch
from replaydb._core import arguments
from replaydb._core.arrays import Array
from replaydb._core.errors import Empty, InvalidInput
from replaydb._core.sql_text import view_name
from replaydb._features.buffers.handle import Buffer
from replaydb._store.handle import Store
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

    strict = True  # whether a trajectory that is shorter than a slice is left out

    def __init__(self, slice_len: int | None, num_slices: int | None, strict: bool) -> None:
        self.strict = arguments.flag("strict_length", strict)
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


def draw_slices(
    store: Store, rows: Buffer, draw: Draw, count: int, length: int, strict: bool
) -> tuple[Batch, Array, Array]:
    """The rows of `count` slices, one slice after another, and each slice's length and importance weight."""
    short = {} if strict else _short_runs(store, rows, length)
    ids, lengths, weights = np.empty((0, length), np.int64), np.empty(0, np.int64), np.empty(0)
    for attempt in range(_ROUNDS):
        missing = count - len(ids)
        if attempt < _BLIND_ROUNDS:
            lasts = draw((missing + 2) * 2 ** (attempt + 1), None)
        elif attempt < _GUESSING_ROUNDS:
            lasts = _draw_among(rows, draw, missing, f"{_STEP} >= {length - 1} OR {_one_of(short)}", length)
        else:
            lasts = _draw_among(rows, draw, missing, _one_of([*_last_ids(store, rows, length), *short]), length)
        if LINK not in lasts:
            break
        links, sizes = _links(lasts), np.array([short.get(last, length) for last in lasts.ids.tolist()])
        chosen = np.flatnonzero(links[:, STEP] >= sizes - 1)[:missing]
        ids = np.concatenate([ids, _walk_back(rows, lasts.ids[chosen], links[chosen], sizes[chosen], length)])
        lengths, weights = np.concatenate([lengths, sizes[chosen]]), np.concatenate([weights, lasts.weights[chosen]])
        if len(ids) == count:
            batch = rows.get(ids[ids >= 0], skip_missing=True)
            if (whole := _are_whole(ids, lengths, batch)).all():
                return batch, lengths, weights
            ids, lengths, weights = ids[whole], lengths[whole], weights[whole]
    raise _no_slice(rows, length)


def _links(batch: Batch) -> Array:
    """A row that was not added through TorchRL has none, and is in no slice."""
    links: Array = batch.filled(LINK, -1)
    return links


def _one_of(ids: Iterable[int]) -> str:
    return f"_id IN ({', '.join(map(str, ids)) or 'NULL'})"


def _are_whole(ids: Array, lengths: Array, found: Batch) -> Array:
    """Which slices have all their rows, in order. Links mislead once rows have been copied and given new ids."""
    links = np.full((*ids.shape, 4), -1)
    links[np.isin(ids, found.ids)] = _links(found)
    behind = np.arange(ids.shape[1])[::-1]
    in_place = (links[..., RUN] == links[:, -1:, RUN]) & (links[..., STEP] == links[:, -1:, STEP] - behind)
    whole: Array = ((in_place & (links[..., STEP] >= 0)) | (behind >= lengths[:, None])).all(axis=1)
    return whole


def has_slice(store: Store, rows: Buffer, length: int) -> bool:
    return LINK in rows.fields and bool(_last_ids(store, rows, length, "LIMIT 1"))


def _short_runs(store: Store, rows: Buffer, length: int) -> dict[int, int]:
    """The length of each run that has fewer rows held than a slice, by its last row. It reads every row's link."""
    if LINK not in rows.fields:
        return {}
    found = store.sql(
        f"SELECT arg_max(_id, {_STEP}), count(*) FROM {view_name(rows.sql_name)} WHERE {LINK} IS NOT NULL "
        f"GROUP BY {_RUN} HAVING count(*) < {length}"
    )
    return dict(zip(found[0].to_pylist(), found[1].to_pylist(), strict=True))


def _draw_among(rows: Buffer, draw: Draw, count: int, where: str, length: int) -> Batch:
    try:
        return draw(count, where)
    except Empty:
        raise _no_slice(rows, length) from None


def _no_slice(rows: Buffer, length: int) -> Empty:
    return Empty(
        f"{rows.name!r} holds no {length} consecutive steps of one trajectory. Add more through this class, or ask "
        "for shorter slices, or pass strict_length=False."
    )


def _last_ids(store: Store, rows: Buffer, length: int, limit: str = "") -> list[int]:
    """The rows that end a slice which is held whole. It reads every row's link."""
    table = view_name(rows.sql_name)
    first_step = f"lag({_STEP}, {length - 1}) OVER (PARTITION BY {_RUN} ORDER BY {_STEP})"
    found = store.sql(f"SELECT _id FROM {table} QUALIFY {_STEP} - {first_step} = {length - 1} {limit}")
    return list(found["_id"].to_pylist())


def _walk_back(rows: Buffer, last_ids: Array, links: Array, sizes: Array, length: int) -> Array:
    """The ids of the slices that end at these rows, with one request for each stretch. What one lacks is -1."""
    ids = np.full((len(last_ids), length), -1)
    places, first = np.arange(length), length - sizes
    slices, place = np.arange(len(last_ids)), np.full(len(last_ids), length - 1)  # where each of `last_ids` goes
    while len(slices):
        behind = place[:, None] - places
        in_stretch = (behind >= 0) & (behind <= links[:, OFFSET, None]) & (places >= first[slices, None])
        ids[slices] = np.where(in_stretch, last_ids[:, None] - behind, ids[slices])
        place = place - links[:, OFFSET] - 1
        if not (more := place >= first[slices]).any():
            break
        wanted = id_before_stretch(last_ids, links)[more].clip(0)
        found = rows.get(wanted, skip_missing=True)
        held = np.isin(wanted, found.ids) if len(found) < len(wanted) else slice(None)
        slices, place, last_ids, links = slices[more][held], place[more][held], found.ids, _links(found)
    return ids


def boundary_flags(data: TensorDictBase, lengths: Array) -> dict[Any, torch.Tensor]:
    """The entries by which TorchRL's value estimators and recurrent modules tell where each slice starts and ends."""
    stored = data.get(("next", "done"), None)
    done = torch.zeros((len(data), 1), dtype=torch.bool, device=data.device) if stored is None else stored.clone()
    truncated = torch.zeros_like(done)
    stops = lengths.cumsum()
    done[stops - 1] = truncated[stops - 1] = True
    flags: dict[Any, torch.Tensor] = {("next", "truncated"): truncated, ("next", "done"): done}
    if data.get(("next", "terminated"), None) is None:
        flags["next", "terminated"] = torch.zeros_like(done)
    if (is_init := data.get("is_init", None)) is not None:
        flags["is_init"] = is_init.clone()
        flags["is_init"][stops - lengths] = True
    return flags
