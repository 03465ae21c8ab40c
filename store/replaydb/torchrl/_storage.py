"""The storage and the writer that TorchRL's base class calls. They hold no rows, and give indices that name a row."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from tensordict.utils import NestedKey
from torchrl.data import Storage, Writer

from replaydb._client.state import State
from replaydb._core import arguments
from replaydb._core.arrays import Array
from replaydb._core.errors import InvalidInput, InvalidType, NotFound
from replaydb._features.buffers.handle import Buffer
from replaydb.torchrl import _saves
from replaydb.torchrl._links import Linker
from replaydb.torchrl._tensordicts import LINK, columns_of, tensordict_of

_ROWS_PER_READ = 256
_FIRST_INDEX = 10**18  # a row's "index" is its id plus this, so that it is never taken for a place
_SCOPE = "torchrl-uncounted"  # of the state: by how much `empty` has put each write count below rows plus evictions


def refuse_change(*_arguments: Any, **_options: Any) -> Any:
    raise InvalidInput(
        "This buffer's rows are not slots to assign to, and its storage, writer and sampler are fixed. Add rows with "
        "extend, and choose how to sample in the constructor."
    )


def index_of(ids: Array) -> torch.Tensor:
    return torch.from_numpy(ids + _FIRST_INDEX)


def ids_at(rows: Buffer, index: Any) -> Array:
    """The ids of the rows that have these indices, or that are at these places in order of arrival."""
    if isinstance(index, slice) or index is ...:
        return rows.ids()[index]
    given = np.asarray(index.numpy(force=True) if isinstance(index, torch.Tensor) else index)
    if not given.size and given.dtype != bool:
        return given.astype(np.int64)
    if given.dtype.kind not in "biu":
        raise InvalidType(f"Rows are chosen by integers, a mask or a slice; got {arguments.brief(index)}.")
    if given.size and given.min().item() >= _FIRST_INDEX:
        return np.asarray(given.astype(np.int64) - _FIRST_INDEX)
    ids = rows.ids()
    try:
        return np.asarray(ids[given])
    except IndexError:
        raise _NoPlace(f"The buffer has {len(ids):,} rows, so none is at {arguments.brief(index)}.") from None


class _NoPlace(NotFound, IndexError):
    """It is an IndexError too, as the stock buffer's is."""


class RowStorage(Storage):  # type: ignore[misc]
    takes_snapshots = True
    saves_kept: int | None = None

    def __init__(self, rows: Buffer, device: torch.device) -> None:
        super().__init__(rows.stats().capacity or 2**62)
        self._rows, self._device = rows, device

    def __len__(self) -> int:
        return len(self._rows)

    def get(self, index: Any) -> TensorDictBase:
        ids = ids_at(self._rows, index)
        data = tensordict_of(self._rows.get(ids.reshape(-1)), self._device)
        if ids.ndim > 1:
            data = data.unflatten(0, ids.shape)  # type: ignore[no-untyped-call]
        return data if ids.ndim else data[0]

    def __iter__(self) -> Iterator[TensorDictBase]:
        for batch in self._rows._in_batches(self._rows.ids(), _ROWS_PER_READ):
            yield from tensordict_of(batch, self._device)

    def contains(self, item: Any) -> Any:
        given, ids = torch.as_tensor(item), self._rows.ids()
        return torch.isin(given.long(), index_of(ids)) | ((given >= 0) & (given < len(ids)))

    set = refuse_change

    def _empty(self) -> None:
        self._rows.clear()

    def state_dict(self) -> dict[str, Any]:
        return self._checkpoint() or _saves.state_of(self._rows)

    def _checkpoint(self) -> dict[str, Any] | None:
        return None if self.takes_snapshots else _saves.marked(self._rows, self.saves_kept)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        _saves.load_state(self._rows, state_dict)

    def dumps(self, path: Path) -> None:
        _saves.dump(self._rows, path, self._checkpoint())

    def loads(self, path: Path) -> None:
        _saves.load_file(self._rows, path)

    def __repr__(self) -> str:
        return repr(self._rows)


Rows = RowStorage  # a buffer that release 0.2 pickled has it under this name


class Appender(Writer):  # type: ignore[misc]
    def __init__(self, rows: Buffer, ndim: int | None, traj_key: NestedKey | None, timeout: float | None) -> None:
        """The first `ndim` batch dimensions of what it is given count rows. With None, all do."""
        super().__init__()
        self._rows, self._ndim, self._timeout = rows, ndim, timeout
        self._linker = Linker(traj_key)
        self.sends_at_once = False
        if not rows.fields:  # it is new, so this would be left from a dropped buffer of the same name
            self._uncounted.pop(rows.name, None)

    @property
    def _uncounted(self) -> State:
        return State(self._rows._connection, _SCOPE)

    @property
    def _write_count(self) -> int:
        stats = self._rows.stats()
        count: int = stats.rows + stats.evicted - self._uncounted.get(self._rows.name, 0)
        return count

    def add(self, data: TensorDictBase) -> torch.Tensor:
        """One step: of one environment or, with more dimensions that count rows, of several."""
        if not isinstance(data, TensorDictBase):
            raise InvalidType(f"add takes a TensorDict; got {arguments.brief(data)}.")
        time = data.batch_dims if self._ndim is None else min(self._ndim - 1, data.batch_dims)
        return self.extend(data.unsqueeze(time)).squeeze(time)

    def extend(self, data: TensorDictBase) -> torch.Tensor:
        shape = data.shape[: self._ndim]
        if not shape:
            raise InvalidInput("extend takes a TensorDict with a batch dimension. Use add for a single row.")
        if not shape.numel():
            return torch.zeros(shape, dtype=torch.int64)
        flat = data if len(shape) == 1 else data.flatten(0, len(shape) - 1)
        columns = columns_of(flat)
        columns.pop("index", None)  # of an earlier write or sample
        columns[LINK], tails = self._linker.link(flat, columns, streams=shape[:-1].numel())
        ids = self._rows.extend(columns, timeout=self._timeout)
        self._linker.remember(tails, ids)
        if self.sends_at_once:
            self._rows._connection.push()
        return index_of(ids).reshape(shape)

    def _empty(self, empty_write_count: bool = True) -> None:
        self._linker.forget()
        stats = self._rows.stats()
        kept = 0 if empty_write_count else self._write_count
        self._uncounted[self._rows.name] = stats.evicted - kept

    def state_dict(self) -> dict[str, Any]:
        return {"write_count": self._write_count}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """A save without the count leaves the store's."""
        if "write_count" in state_dict:
            self._linker.forget()
            stats = self._rows.stats()
            self._uncounted[self._rows.name] = stats.rows + stats.evicted - state_dict["write_count"]

    def dumps(self, path: Path) -> None:
        path.write_text(json.dumps(self.state_dict()))

    def loads(self, path: Path) -> None:
        self.load_state_dict(json.loads(path.read_text()) if path.exists() else {})
