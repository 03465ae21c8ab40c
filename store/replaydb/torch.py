"""A PyTorch dataset over a buffer, a search or an episode set."""

import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping
from functools import partial, reduce
from operator import getitem
from typing import Any

import numpy as np

from replaydb._client.batch import Batch
from replaydb._core import arguments
from replaydb._core.arguments import Rng
from replaydb._core.errors import InvalidInput, InvalidType
from replaydb._core.extras import needs_extra
from replaydb._core.rows.fields import flatten, nest
from replaydb._features.buffers.handle import Buffer
from replaydb._features.episodes.handle import Episodes
from replaydb._features.searches.handle import Search
from replaydb._store.mixture import Mixture

with needs_extra("torch", "torch"):
    import torch
    from torch.utils.data import IterableDataset, get_worker_info
    from torch.utils.data._utils.collate import collate, default_collate_fn_map

__all__ = ["ReplayDataset"]

_MOST_WORKERS = 1024
_ROWS_AT_ONCE = 256


class ReplayDataset(IterableDataset[dict[str, Any]]):
    """A PyTorch dataset of samples from a collection, as dicts of tensors with `_id` and `_weight` added.

    >>> steps = db.buffer("steps")
    >>> ids = steps.extend({"obs": np.zeros((100, 4), "float32")})
    >>> [item["obs"].shape for item in replaydb.torch.ReplayDataset(steps, 32, limit=2)]
    [torch.Size([32, 4]), torch.Size([32, 4])]

    Args:
        source: A buffer, a search, an episode set, or a Mixture, whose items also have `_source`.
        n: The rows in each item, for `DataLoader(dataset, batch_size=None)`. Without it, each item is one row.
        rng: A seed or a Generator. Every worker and epoch draws differently, and this makes all of them repeat.
        one_pass: Whether an epoch gives each row once. Otherwise it draws without end, or up to `limit`.
        limit: The number of items in an epoch of draws, over all workers.
        length: For an episode set, the steps in each sequence. Without it, transitions are drawn.
        filled: By field, the value to put in its gaps, as `Batch.filled` does. Integers and bools with gaps need one.
        options: Others of the source's `sample`, `sequences` or `batches`.
    """

    def __init__(
        self, source: Buffer | Search | Episodes | Mixture, n: int | None = None, rng: Rng = None, *,
        one_pass: bool = False, limit: int | None = None, length: int | None = None,
        filled: Mapping[Any, Any] | None = None, **options: Any,
    ) -> None:  # fmt: skip
        if not isinstance(source, Buffer | Search | Episodes | Mixture):
            raise InvalidType(f"source must be a Buffer, Search, Episodes or Mixture; got {arguments.brief(source)}.")
        if one_pass and (limit is not None or length is not None):
            raise InvalidInput("one_pass gives each row once, so it takes no limit or length.")
        if isinstance(source, Mixture) and (one_pass or n is None):
            raise InvalidInput("A mixture's shares are those of a batch that it draws. Give n, and no one_pass.")
        if length is not None:
            if not isinstance(source, Episodes | Mixture):
                raise InvalidInput("length draws sequences, which only an episode set has.")
            options["length"] = arguments.whole("length", length, 1)
        if filled is not None and not isinstance(filled, Mapping):
            raise InvalidType(f"filled must be a dict from fields to values; got {arguments.brief(filled)}.")
        self.source, self._filled = source, dict(filled or {})
        self._n = None if n is None else arguments.whole("n", n, 1)
        self._limit = None if limit is None else arguments.whole("limit", limit)
        self._method = "batches" if one_pass else "sample" if length is None else "sequences"
        self._options, self._seed = options, arguments.seed_from(rng)
        try:
            inspect.signature(getattr(source, self._method)).bind(1, rng=None, **options)
        except TypeError as error:
            raise InvalidType(f"{type(source).__name__}.{self._method} {error}.") from None
        # Workers get a new copy of the dataset each epoch, so they count epochs in memory that all copies share.
        self._epochs = torch.zeros(_MOST_WORKERS, dtype=torch.int64)
        self._share_epochs()

    def _share_epochs(self) -> None:
        self._epochs.share_memory_()  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._share_epochs()

    def set_epoch(self, epoch: int) -> None:
        """Give the next epoch the number `epoch`, as when resuming. Otherwise they count from 0 by themselves."""
        self._epochs.fill_(arguments.whole("epoch", epoch))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        info = get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        arguments.whole("num_workers", workers, most=_MOST_WORKERS)
        epoch = int(self._epochs[worker])
        self._epochs[worker] = epoch + 1
        rng = None if self._seed is None else np.random.default_rng([self._seed, epoch, worker])
        read = partial(getattr(self.source, self._method), self._n or _ROWS_AT_ONCE, rng=rng, **self._options)
        items = self._items(self._share(read, worker, workers) if self._method == "batches" else self._draws(read))
        return itertools.islice(items, None if self._limit is None else len(range(worker, self._limit, workers)))

    def _share(self, batches: Callable[..., Iterator[Batch]], worker: int, workers: int) -> Iterator[Batch]:
        """A row's worker follows from its id alone, so rows that arrive while workers start are never doubled."""
        if workers == 1:
            yield from batches()
        else:
            chosen = self._options.get("where") or "true"
            yield from batches(where=f"hash(_id) % {workers} = {worker} AND ({chosen}\n)")

    def _draws(self, sample: Callable[[], Batch]) -> Iterator[Batch]:
        while len(batch := sample()):  # only a draw without replacement can be empty
            yield batch

    def _items(self, batches: Iterator[Batch]) -> Iterator[dict[str, Any]]:
        for batch in batches:
            added = {"_id": batch.ids, "_weight": batch.weights.astype(np.float32)}
            if batch.sources is not None:
                added["_source"] = batch.sources
            if taken := added.keys() & batch.keys():
                raise InvalidInput(f"{self.source!r} has a field {min(taken)!r}, a name that the data set needs.")
            columns = self._columns(batch) | added
            narrow = nest((path, True) for path, spec in batch._specs().items() if spec.dtype == "bfloat16")
            for rows in range(len(batch)) if self._n is None else [slice(None)]:
                yield _in_bfloat16(_tensors(columns, rows), narrow)

    def _columns(self, batch: Batch) -> dict[str, Any]:
        columns = batch._as_dict()
        for name, value in self._filled.items():
            *outer, last = name if isinstance(name, tuple) else (name,)
            filled = batch.filled(name, value)
            reduce(getitem, outer, columns)[last] = filled
        try:
            return nest(flatten(columns))
        except InvalidInput as error:
            raise InvalidInput(f"{error} A ReplayDataset takes those values as filled={{name: value}}.") from None


class _Row(dict[str, Any]):
    """One row, which tells DataLoader's collation the fields to gather in lists and not to stack."""

    listed: frozenset[str] = frozenset()


def _collate_rows(rows: list[_Row], *, collate_fn_map: Any = None) -> dict[str, Any]:
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    return {
        name: values if name in rows[0].listed else collate(values, collate_fn_map=collate_fn_map)
        for name, values in columns.items()
    }


default_collate_fn_map[_Row] = _collate_rows


def _tensors(column: Any, rows: int | slice) -> Any:
    if isinstance(column, Mapping):
        values = {name: _tensors(inner, rows) for name, inner in column.items()}
        if isinstance(rows, slice):
            return values
        row = _Row(values)
        row.listed = frozenset(name for name, inner in column.items() if getattr(inner, "dtype", None) == "O")
        return row
    if column.dtype != object:
        return torch.from_numpy(column[rows, ...].copy() if isinstance(rows, int) else column)
    return _plain(column[rows])


def _in_bfloat16(value: Any, fields: Any) -> Any:
    """A batch has these fields as float32, for want of the type in numpy."""
    if isinstance(fields, dict):
        value.update({name: _in_bfloat16(value[name], inner) for name, inner in fields.items() if name in value})
        return value
    if isinstance(value, list):
        return [_in_bfloat16(inner, fields) for inner in value]
    return value.bfloat16() if isinstance(value, torch.Tensor) else value


def _plain(value: Any) -> Any:
    """Text, bytes, actions and arrays of varying length come as lists."""
    if not isinstance(value, np.ndarray):
        return value
    return [_plain(inner) for inner in value] if value.dtype == object else torch.from_numpy(value)
