"""ReplayBuffer: TorchRL's interface on a buffer of the store."""

import contextlib
import copy
import copyreg
import os
import secrets
import threading
import time
import weakref
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import ForkingPickler
from types import EllipsisType as Omitted
from typing import Any, Self

import torch
from tensordict import TensorDictBase
from tensordict.nn.utils import _set_dispatch_td_nn_modules
from tensordict.utils import NestedKey, expand_as_right
from torchrl.data import TensorDictReplayBuffer
from torchrl.data.replay_buffers.utils import pin_memory_output

from replaydb._client.waiting import DEFAULT_TIMEOUT
from replaydb._core import arguments
from replaydb._core.errors import InvalidInput, InvalidType
from replaydb._core.sizes import Size
from replaydb._features.buffers.handle import Buffer
from replaydb._kernel.protocol import DEFAULT_MEMORY_LIMIT
from replaydb._store import opening, saves
from replaydb._store.handle import Store
from replaydb.torchrl import _saves
from replaydb.torchrl._sampler import StoreSampler
from replaydb.torchrl._slices import Slicing
from replaydb.torchrl._storage import Appender, RowStorage, refuse_change

_PASSED_ON = ("transform", "priority_key", "generator", "prefetch", "pin_memory", "shared")
_POLL_SECONDS = 0.05
_PLACE = "_place"  # a row's place in a sample, while the transforms run
_PARTS = ("_storage", "_writer", "_sampler")

_pickled: weakref.WeakValueDictionary[str, "ReplayBuffer"] = weakref.WeakValueDictionary()  # those still open here


class ReplayBuffer(TensorDictReplayBuffer):  # type: ignore[misc]
    """A `TensorDictReplayBuffer` whose rows are in a store, so that they outlive the process.

    It keeps what the store's buffer `name` already holds. An "index" names a row, and is never used again.

    >>> from tensordict import TensorDict
    >>> buffer = replaydb.torchrl.ReplayBuffer(db, capacity=100_000, batch_size=32)
    >>> index = buffer.extend(TensorDict({"observation": np.zeros((100, 4), "float32")}, [100]))
    >>> buffer.sample()["observation"].shape
    torch.Size([32, 4])

    Args:
        path: The store's file or address, or an open Store.
        batch_size: The rows in a sample, unless `sample` is told otherwise.
        capacity, budget, alpha: As in `Store.buffer`. The oldest rows go first.
        shrink: Whether a limit may be below what is held, which deletes rows.
        prioritized: Whether to draw by (priority + `eps`) ** `alpha`, with importance weights to the power `beta`.
        slice_len, num_slices: Either one makes a sample a series of slices of trajectories.
        strict_length: Whether to leave out the trajectories that are shorter than a slice. Otherwise one is a slice.
        traj_key: The entry that tells trajectories apart. By default it is the collector's, or "episode".
        ndim: How many leading batch dimensions of the data count rows. With slices, all do.
        device: Where samples go.
        memory_limit: As in `replaydb.open`.
        timeout: The seconds that a call waits for a rate limit or for enough rows.
        snapshot: Whether a save copies the rows. If not, it is a checkpoint in the store.
        keep_saves: How many of the latest such checkpoints stay. By default, all.
        options: TorchRL's `transform`, `priority_key`, `generator`, `prefetch`, `pin_memory` and `shared`.

    Raises:
        Empty: From `sample`, if there is no row or no slice to draw.
    """

    _mark = ""  # its key among the pickled

    def __init__(
        self, path: str | os.PathLike[str] | Store, name: str = "replay", *, batch_size: int | None = None,
        capacity: int | Omitted | None = ..., budget: Size | Omitted | None = ..., prioritized: bool = False,
        alpha: float | Omitted = ..., beta: float = 0.4, eps: float = 1e-8, slice_len: int | None = None,
        num_slices: int | None = None, traj_key: NestedKey | None = None, ndim: int = 1,
        device: torch.device | str = "cpu", memory_limit: Size = DEFAULT_MEMORY_LIMIT,
        timeout: float | None = DEFAULT_TIMEOUT, strict_length: bool = True, shrink: bool = False,
        snapshot: bool = True, keep_saves: int | None = None, **options: Any,
    ) -> None:  # fmt: skip
        if unknown := options.keys() - _PASSED_ON:
            raise InvalidType(
                f"ReplayBuffer takes no {min(unknown)!r}. The store is its storage, writer and sampler: choose with "
                f"capacity, budget, prioritized and slice_len. Of TorchRL's options it takes {', '.join(_PASSED_ON)}."
            )
        slicing = Slicing(slice_len, num_slices, strict_length)
        if batch_size is not None:
            slicing.length(batch_size := arguments.whole("batch_size", batch_size, 1))
        prioritized = arguments.flag("prioritized", prioritized)
        beta, eps = arguments.number("beta", beta, 0, 1), arguments.number("eps", eps, 0)
        self._device, self._timeout = torch.device(device), arguments.seconds("timeout", timeout)
        snapshot, keep_saves = saves.checked(snapshot, keep_saves)
        row_dims = arguments.whole("ndim", ndim, 1) if slice_len is None and num_slices is None else None

        self._owns_store = not isinstance(path, Store)
        self._store = path if isinstance(path, Store) else opening.open(path, memory_limit=memory_limit)
        try:
            evict: Any = ... if name in self._store else "fifo"
            self._rows = self._store.buffer(
                name, budget=budget, capacity=capacity, evict=evict, alpha=alpha, shrink=shrink
            )
            super().__init__(
                storage=RowStorage(self._rows, self._device), writer=Appender(self._rows, row_dims, traj_key, timeout),
                sampler=StoreSampler(self._store, self._rows, slicing, prioritized, beta, eps, timeout),
                collate_fn=_unchanged, batch_size=batch_size, **options,
            )  # fmt: skip
        except BaseException:
            if self._owns_store:
                self._store.close()
            raise
        self._writer.sends_at_once = self.shared
        self._storage.takes_snapshots, self._storage.saves_kept = snapshot, keep_saves

    @property
    def store(self) -> Store:
        """The open store, for `sql` and `state`. `store[name]` holds the rows."""
        return self._store

    @property
    def name(self) -> str:
        """The name of the store's buffer that holds the rows."""
        return self._rows.name

    def close(self) -> None:
        """Commit, and let go of the file if this buffer opened it."""
        self.shutdown()
        _pickled.pop(self._mark, None)
        self._store.close() if self._owns_store else self._store.flush()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        self.close()

    def __len__(self) -> int:
        return len(self._rows)  # without the lock, which a writer holds while it waits for a rate limit

    __setitem__ = set_ = set_at_ = update_ = set_storage = set_writer = set_sampler = refuse_change

    # Other processes

    def share(self, shared: bool = True) -> Self:
        """Have each write reach the store before it returns, as a collector's workers need."""
        super().share(shared)
        self._write_lock = contextlib.nullcontext()  # the store orders writes, and a killed worker would keep a lock
        if self.initialized:
            self._writer.sends_at_once = shared
        return self

    def _shared_state(self) -> dict[str, Any]:
        """What multiprocessing sends: the store's address, so that the other process has the same rows."""
        state: dict[str, Any] = super().__getstate__()
        return state | {"_owns_store": False, "_mark": ""}  # unpickled handles share their process's connection

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        ForkingPickler.register(cls, _for_another_process)

    # Saving

    def __getstate__(self) -> dict[str, Any]:
        """Any other pickle is a save, which holds the rows and needs no store to be read."""
        state = self._shared_state()
        if get_spawning_popen() is not None:
            return state
        self._mark = self._mark or secrets.token_hex()
        if self.is_alive:
            _pickled[self._mark] = self
        address, rows = self._rows._connection.address, self._storage.state_dict()
        state["_saved"] = address, self.name, rows, self._mark, self._writer.state_dict()
        state |= {part: copy.copy(state[part]) for part in _PARTS} | {"_prefetch_state": None}
        _connect(state, None, None)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if saved := state.pop("_saved", None):
            address, name, rows, mark, written = saved
            _connect(state, *_saves.unpickled(address, name, rows, in_use=mark in _pickled))
            state["_writer"].load_state_dict(written)
        super().__setstate__(state)

    def _restore_prefetch_queue_locked(self, *_saved: Any, **_options: Any) -> None:
        """Loaded rows have new indices, so samples that were fetched ahead are drawn again."""

    # Priorities

    def extend(self, tensordicts: TensorDictBase, *, update_priority: bool | None = None) -> torch.Tensor:
        """Add rows, and return their indices. A prioritized buffer takes their priorities from its `priority_key`."""
        wanted = self._sampler.prioritized and update_priority is not False
        index: torch.Tensor = super().extend(tensordicts, update_priority=wanted)
        return index

    def update_priority(self, index: Any, priority: Any) -> None:
        """Set the priorities of rows by their "index". A row's largest holds, and evicted rows are skipped."""
        self._sampler.update_priority(index, priority)

    def update_tensordict_priority(self, data: TensorDictBase) -> None:
        """Set the priorities of a sample from its `priority_key`, which TorchRL's losses fill."""
        if self._sampler.prioritized and (priority := data.get(self.priority_key, None)) is not None:
            self.update_priority(data.get("index"), priority)

    # Sampling

    @pin_memory_output  # type: ignore[untyped-decorator]
    def _sample(self, batch_size: int) -> tuple[TensorDictBase, dict[Any, Any]]:
        data, info = self._sampler.draw(batch_size, self._device)
        if not len(self._transform):
            return data, info
        count = len(data)
        data["index"], data[_PLACE] = (expand_as_right(each, data) for each in (info["index"], torch.arange(count)))
        with _set_dispatch_td_nn_modules(True):  # type: ignore[no-untyped-call]
            data = self._transform(data)
        if (places := data.pop(_PLACE, None)) is not None and data.shape[:1] != (count,):
            info = {key: value[places.to(value.device)] for key, value in info.items()}  # of the rows that are left
        return data, info

    def can_sample(self, batch_size: int | None = None) -> bool:
        """Whether `sample` would return at once. With slices, it reads every row's link."""
        if (size := batch_size or self._batch_size) is None:
            raise InvalidInput("Give a batch size, here or in the constructor.")
        return bool(self._sampler.can_sample(self._storage, size))

    def wait_until_sampleable(
        self, min_items: int | None = None, timeout: float | None = None, cancel_event: threading.Event | None = None
    ) -> bool:
        """Wait for `can_sample`, whichever process writes. `timeout` is the buffer's unless it is given."""
        deadline = time.monotonic() + (self._timeout if timeout is None else arguments.seconds("timeout", timeout))
        while not self.can_sample(min_items):
            if time.monotonic() >= deadline or not self.is_alive or (cancel_event and cancel_event.is_set()):
                return False
            time.sleep(_POLL_SECONDS)
        return True


def _for_another_process(buffer: ReplayBuffer) -> tuple[Any, ...]:
    return copyreg.__newobj__, (type(buffer),), buffer._shared_state()  # type: ignore[attr-defined]


ForkingPickler.register(ReplayBuffer, _for_another_process)


def _connect(state: dict[str, Any], store: Store | None, rows: Buffer | None) -> None:
    state["_store"] = state["_sampler"]._store = store
    state["_rows"] = rows
    for part in _PARTS:
        state[part]._rows = rows


def _unchanged(data: TensorDictBase) -> TensorDictBase:
    return data
