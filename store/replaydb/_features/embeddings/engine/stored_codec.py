"""A collection's codec, kept in step with its rows of the table of arrays."""

from typing import NamedTuple

import sqlalchemy as sa

from replaydb._core.arrays import Array, from_npy, to_npy
from replaydb._features.embeddings.codes.codec import Codec
from replaydb._features.embeddings.codes.fits.learner import ARRAY_PREFIX
from replaydb._kernel.commit.changes import Insert, KeyDeleted
from replaydb._kernel.commit.pending import Pending
from replaydb._kernel.rows.context import Context
from replaydb._kernel.storage.cursor import Cursor
from replaydb._kernel.storage.entry import Entry
from replaydb._kernel.storage.schema import BLOB, INT, TEXT, Care, declare

_ROTATION_SEED = 0  # so that a run repeats exactly; decoding relies only on the stored arrays
array_files = declare("arrays", Care(row_size="octet_length(value)"), key=TEXT, collection=INT, name=TEXT, value=BLOB)


class ArraySaved(Insert):
    table = array_files
    replaces = True
    key: str
    collection: int
    name: str
    value: bytes


class ArrayDropped(KeyDeleted):
    table = array_files
    key: str


class _Saved(NamedTuple):
    array: Array  # the codec replaces an array that changes, so identity tells whether it has
    file_bytes: int


class StoredCodec:
    """Whatever encoding teaches the codec commits with the codes. Every method needs the engine's lock.

    Attributes:
        codec: None until the first code is made.
    """

    def __init__(self, context: Context, entry: Entry) -> None:
        self.codec: Codec | None = None
        self._context, self._entry = context, entry
        self._saved: dict[str, _Saved] = {}  # the changing arrays, as last recorded

    def load(self, cursor: Cursor) -> None:
        if files := _array_files(cursor, self._entry):
            self.codec = codec = codec_of(files)
            self._saved = {name: _Saved(array, len(files[name])) for name, array in codec.changing_arrays().items()}
            self._context.memory.need(self, codec.memory_bytes)

    def close(self) -> None:
        self._context.memory.need(self, 0)

    @property
    def fit_count(self) -> int:
        return len(self.codec.fits) if self.codec else 0

    @property
    def fit_bytes(self) -> int:
        """What the fits and their sample take in the file, once all that is pending is there."""
        arrays = self.codec.changing_arrays() if self.codec else {}
        return sum(
            self._saved[name].file_bytes if self._is_saved(name, array) else len(to_npy(array))
            for name, array in arrays.items()
            if name.startswith(ARRAY_PREFIX)
        )

    def encode(self, vectors: Array) -> Array:
        if self.codec is None:
            settings = self._entry.settings
            self.codec = Codec(vectors.shape[1], settings.bits, settings.quantize_prod, _ROTATION_SEED)
        revision = self.codec.revision
        try:
            return self.codec.encode(vectors)
        finally:  # it may have learnt from some rows before an interruption, and later codes will rely on that
            if self.codec.revision != revision:
                self._context.committer.expect(self)
                self._context.memory.need(self, self.codec.memory_bytes)

    def drain(self, pending: Pending) -> None:
        assert self.codec is not None
        if not self._saved:
            for name, array in self.codec.fixed_arrays().items():
                self._record(pending, name, array)
        arrays = self.codec.changing_arrays()
        for name in sorted(self._saved.keys() - arrays.keys()):
            pending.add(ArrayDropped(f"{self._entry.id}/{name}"))
            pending.freed_bytes += self._saved.pop(name).file_bytes
        for name, array in arrays.items():
            if not self._is_saved(name, array):
                self._saved[name] = self._record(pending, name, array)

    def _is_saved(self, name: str, array: Array) -> bool:
        return name in self._saved and self._saved[name].array is array

    def _record(self, pending: Pending, name: str, array: Array) -> _Saved:
        collection, file = self._entry.id, to_npy(array)
        pending.add(ArraySaved(f"{collection}/{name}", collection, name, file), len(file))
        return _Saved(array, len(file))


def read_codec(cursor: Cursor, entry: Entry) -> Codec | None:
    """The codec as the tables have it. It raises InvalidInput if the arrays do not make one."""
    files = _array_files(cursor, entry)
    return codec_of(files) if files else None


def _array_files(cursor: Cursor, entry: Entry) -> dict[str, bytes]:
    files = array_files.c
    return dict(cursor.all(sa.select(files.name, files.value).where(files.collection == entry.id)))


def codec_of(files: dict[str, bytes]) -> Codec:
    return Codec.from_arrays({name: from_npy(file) for name, file in files.items()})
