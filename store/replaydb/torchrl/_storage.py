"""The storage and the writer that TorchRL's base class calls. They hold no rows, and give ids as indices."""

import json
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from tensordict.utils import NestedKey
from torchrl.data import Storage, Writer

from replaydb._core import arguments
from replaydb._core.arrays import Array
from replaydb._errors import InvalidInput, InvalidType, NotFound
from replaydb._handles.buffer import Buffer
from replaydb._handles.state import State
from replaydb.torchrl._links import Linker
from replaydb.torchrl._tensordicts import LINK, columns_of, tensordict_of

_ROWS_PER_READ = 256
_SCOPE = "torchrl-uncounted"  # of the state: by how much `empty` has put each write count below rows plus evictions


def refuse_change(*_arguments: Any, **_options: Any) -> Any:
    raise InvalidInput(
        "This buffer's rows are not slots to assign to, and its storage, writer and sampler are fixed. Add rows with "
        "extend, and choose how to sample in the constructor."
    )


class Rows(Storage):  # type: ignore[misc]
    """A tensor or an array of integers holds ids. Any other index gives places, in order of arrival."""

    def __init__(self, rows: Buffer, device: torch.device) -> None:
        super().__init__(rows.stats().capacity or 2**62)
        self._rows, self._device = rows, device

    def __len__(self) -> int:
        return len(self._rows)

    def get(self, index: Any) -> TensorDictBase:
        if isinstance(index, torch.Tensor):
            index = index.numpy(force=True)
        ids = index if isinstance(index, np.ndarray) and index.dtype != bool else self._ids_at(index)
        data = tensordict_of(self._rows.get(ids.reshape(-1)), self._device)
        return data if ids.ndim == 1 else data.reshape(ids.shape + data.shape[1:])

    def _ids_at(self, places: Any) -> Array:
        ids = self._rows.ids()
        try:
            return np.asarray(ids[places])
        except IndexError:
            raise NotFound(
                f"The buffer has {len(ids):,} rows, so none is at {arguments.brief(places)}. Give ids as a tensor."
            ) from None

    def __iter__(self) -> Iterator[TensorDictBase]:
        ids = self._rows.ids()
        for start in range(0, len(ids), _ROWS_PER_READ):
            yield from tensordict_of(
                self._rows.get(ids[start : start + _ROWS_PER_READ], skip_missing=True), self._device
            )

    def contains(self, item: Any) -> Any:
        return torch.as_tensor(np.isin(torch.as_tensor(item).numpy(force=True), self._rows.ids()))

    set = refuse_change

    def _empty(self) -> None:
        self._rows.clear()

    def state_dict(self) -> dict[str, Any]:
        """It commits, and says where the rows are."""
        self._rows.flush()
        stats = self._rows.stats()
        return {"place": repr(self._rows), "rows": stats.rows, "evicted": stats.evicted}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if "place" not in state_dict:
            raise InvalidInput("That is a stock buffer's state. Load it into one, and call buffer.extend(stock[:]).")
        if state_dict != (now := self.state_dict()):
            warnings.warn(
                f"The saved state only points to {state_dict['place']}, which had {state_dict['rows']:,} rows after "
                f"{state_dict['evicted']:,} evictions. This buffer keeps what {now['place']} holds: {now['rows']:,} "
                f"after {now['evicted']:,}. To save the rows themselves, use buffer.store.backup(path).",
                stacklevel=4,
            )

    def dumps(self, path: Path) -> None:
        path.write_text(json.dumps(self.state_dict()))

    def loads(self, path: Path) -> None:
        self.load_state_dict({} if path.is_dir() else json.loads(path.read_text()))

    def __repr__(self) -> str:
        return repr(self._rows)


class Appender(Writer):  # type: ignore[misc]
    def __init__(self, rows: Buffer, ndim: int | None, traj_key: NestedKey | None, timeout: float | None) -> None:
        """The first `ndim` batch dimensions of what it is given count rows. With None, all do."""
        super().__init__()
        self._rows, self._ndim, self._timeout = rows, ndim, timeout
        self._linker, self._uncounted = Linker(traj_key), State(rows._connection, _SCOPE)
        self.sends_at_once = False
        if not rows.fields:  # it is new, so this would be left from a dropped buffer of the same name
            self._uncounted.pop(rows.name, None)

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
        return torch.tensor(ids).reshape(shape)

    def _empty(self, empty_write_count: bool = True) -> None:
        self._linker.forget()
        stats = self._rows.stats()
        kept = 0 if empty_write_count else self._write_count
        self._uncounted[self._rows.name] = stats.evicted - kept

    # All that must outlast the process is in the store.

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass

    def dumps(self, path: Path) -> None:
        pass

    def loads(self, path: Path) -> None:
        pass
