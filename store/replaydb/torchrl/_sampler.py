"""StoreSampler: TorchRL's sampler seam. The store draws, and an index names a row."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.data import RandomSampler

from replaydb._client.batch import Batch
from replaydb._core import arguments
from replaydb._core.errors import InvalidInput
from replaydb._features.buffers.handle import Buffer
from replaydb._store.handle import Store
from replaydb.torchrl._slices import Slicing, boundary_flags, draw_slices, has_slice
from replaydb.torchrl._storage import ids_at, index_of
from replaydb.torchrl._tensordicts import tensordict_of

_PCG64: dict[str, Any] = {"bit_generator": "PCG64", "has_uint32": 0, "uinteger": 0}


class StoreSampler(RandomSampler):  # type: ignore[misc]
    """`beta` is an attribute, so that TorchRL's schedulers can anneal it."""

    def __init__(
        self,
        store: Store,
        rows: Buffer,
        slicing: Slicing,
        prioritized: bool,
        beta: float,
        eps: float,
        timeout: float | None,
    ) -> None:
        super().__init__()
        self._store, self._rows, self._slicing, self._timeout = store, rows, slicing, timeout
        self.prioritized, self.beta, self._eps = prioritized, beta, eps
        self._generator = np.random.Generator(np.random.PCG64())

    def draw(self, batch_size: int, device: torch.device) -> tuple[TensorDictBase, dict[Any, Any]]:
        """The rows themselves and TorchRL's `info` on them. Without slices, it takes one request."""
        if length := self._slicing.length(batch_size):
            count, strict = batch_size // length, self._slicing.strict
            batch, lengths, slice_weights = draw_slices(self._store, self._rows, self._draw_rows, count, length, strict)
        else:
            batch = self._draw_rows(batch_size, None)
        data = tensordict_of(batch, device)
        info = boundary_flags(data, lengths) if length else {}
        info["index"] = index_of(batch.ids)
        if self.prioritized:
            weights = slice_weights.repeat(lengths) if length else batch.weights
            info["priority_weight"] = torch.from_numpy(weights.astype(np.float32))
        return data, info

    def _draw_rows(self, count: int, where: str | None) -> Batch:
        return self._rows.sample(count, self._seeded(), self.prioritized, self.beta, where=where, timeout=self._timeout)

    def _seeded(self) -> np.random.Generator:
        """Follows torch's generator. Its state is set, since making a new one would cost a tenth of a sample."""
        seed = int(torch.randint(2**62, (), generator=self._rng, device=self._rng and self._rng.device))
        self._generator.bit_generator.state = _PCG64 | {"state": {"state": seed, "inc": 1}}
        return self._generator

    def sample(self, storage: Any, batch_size: int) -> tuple[torch.Tensor, dict[Any, Any]]:
        """For a `ReplayBufferEnsemble`, which then asks the storage for the rows."""
        _, info = self.draw(batch_size, torch.device("cpu"))
        return info.pop("index"), info

    def can_sample(self, storage: Any, batch_size: int) -> bool:
        """Whether a draw would return at once. With slices, it reads every row's link."""
        length = self._slicing.length(batch_size)
        return self._rows.ready and (
            not length or has_slice(self._store, self._rows, length if self._slicing.strict else 1)
        )

    def update_priority(self, index: Any, priority: Any, *, storage: Any = None) -> None:
        """The largest priority given for a row holds, and evicted rows are skipped."""
        if not self.prioritized:
            raise InvalidInput("This buffer draws uniformly, so priorities would do nothing. Pass prioritized=True.")
        ids = ids_at(self._rows, index).reshape(-1)
        values = torch.as_tensor(priority, dtype=torch.float64).numpy(force=True)
        if not len(ids):
            return
        if values.size == 1:
            values = values.reshape(1).repeat(len(ids))
        elif values.size % len(ids) or not values.size:
            raise InvalidInput(f"There are {len(ids):,} indices, but the priorities have shape {values.shape}.")
        values = values.reshape(len(ids), -1).max(axis=1)
        rising = values.argsort()  # of a repeated id, the store keeps the last
        self._rows.set_priorities(ids[rising], values[rising] + self._eps)

    def state_dict(self) -> dict[str, Any]:
        return {"beta": float(self.beta)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.beta = arguments.number("beta", state_dict["beta"], 0, 1)

    def dumps(self, path: Path) -> None:
        path.write_text(json.dumps(self.state_dict()))

    def loads(self, path: Path) -> None:
        self.load_state_dict(json.loads(path.read_text()))
