"""A handle's knowledge of its collection, and the packing of users' values by it."""

from collections.abc import Callable, Iterable
from typing import TypeVar

from msgspec.structs import replace

from replaydb._core import embedding
from replaydb._core.arrays import Array
from replaydb._core.errors import InvalidInput
from replaydb._core.rows import packing
from replaydb._core.rows.cells import Outgrown
from replaydb._core.rows.fields import MAX_ROW_BYTES, Path, Spec, merge
from replaydb._core.rows.layout import Layout, Packed, Rows
from replaydb._core.rows.packing import Packer, Values
from replaydb._core.settings import KindName, shown_fields, unseen_ranking
from replaydb._kernel import protocol as p
from replaydb._transport.interface import Connection

T = TypeVar("T")


class OverBudget(InvalidInput):
    """One row is larger than the whole budget."""


class Encoder:
    """Everything is validated here, before anything is sent. Only a new or wider field asks the engine."""

    def __init__(self, connection: Connection, name: str, description: p.Description | None) -> None:
        self._connection, self._name = connection, name
        self.version = -1  # of the connection's settings, when the description was fetched
        self._kind: KindName | None = None  # as it was first described
        if description is not None:
            self._adopt(description)

    def current(self) -> "Encoder":
        if self.version != self._connection.settings_version:
            self.refresh()
        return self

    def refresh(self) -> None:
        self._adopt(self._connection.call(p.Open(self._name)))

    def _adopt(self, description: p.Description) -> None:
        self.description, self.settings = description, description.settings
        self._kind = self._kind or description.kind
        self.packer = Packer.of(Layout.named(description.layout))
        self.version = self._connection.settings_version
        limited = self.settings.budget or self.settings.capacity
        self.may_refuse = bool(limited and unseen_ranking(self.settings, self.packer.layout.specs))  # rather than evict

    @property
    def shown_fields(self) -> list[Spec]:
        return shown_fields(self.description.kind, self.packer.layout.specs)

    def _define(self, specs: tuple[Spec, ...]) -> None:
        self._adopt(self._connection.call(p.Define(self._name, specs, self._kind)))

    @property
    def json_paths(self) -> frozenset[Path]:
        return self.packer.layout.json_paths

    def _telling(self, values: Values) -> Values:
        """The values to learn from. A JSON field takes some that no field could be learned from."""
        return {path: value for path, value in values.items() if path not in self.json_paths}

    def chosen(self, values: Values) -> Values:
        only = self.settings.only
        return values if only is None else {path: value for path, value in values.items() if path[0] in only}

    def row(
        self, values: Values, learn: Callable[[Values], Iterable[Spec]] = packing.learn_row
    ) -> tuple[Layout, bytes, list[list[bytes]]]:
        return self._packed(lambda packer: self._pack_row(packer, values), lambda: learn(self._telling(values)))

    def check_row(self, values: Values) -> None:
        """Raise what `row` would, without making any field."""
        offered = packing.learn_row(self._telling(values))
        self._pack_row(Packer.of(Layout.of(merge(self.packer.layout.specs, offered))), values)

    def _pack_row(self, packer: Packer, values: Values) -> tuple[Layout, bytes, list[list[bytes]]]:
        record, blobs = packer.pack_row(values)
        if self.settings.embedding is None and not packer.layout.late:
            self._check_size(packer.layout.fixed_bytes + sum([len(blob[0]) for blob in blobs]))
        else:
            self._check_rows(Rows.unpack(Packed(packer.layout.key, bytes(8), record, blobs)))
        return packer.layout, record, blobs

    def columns(
        self, columns: Values, count: int, learn: Callable[[Values], Iterable[Spec]] = packing.learn_columns,
        *, patch: bool = False,
    ) -> Rows:  # fmt: skip
        """A `patch` has only the fields that are given, where other rows have all."""

        def pack(packer: Packer) -> Rows:
            packer = Packer.of(packer.layout.only(columns)) if patch else packer
            _check_batch(count * packer.layout.most_bytes)
            rows = packer.pack_columns(columns, count)
            _check_batch(int(self._check_rows(rows).sum()))
            return rows

        return self._packed(pack, lambda: learn(self._telling(columns)))

    def _packed(self, pack: Callable[[Packer], T], learn: Callable[[], Iterable[Spec]]) -> T:
        try:
            return pack(self.packer)
        except Outgrown:
            self.refresh()
        vector = (self.settings.embedding,)  # codes are made from its numbers as they are held
        offered = tuple(replace(spec, dtype=spec.read_dtype) if spec.path == vector else spec for spec in learn())
        grown = Layout.of(merge(self.packer.layout.specs, offered))
        packed = pack(Packer.of(grown))  # a row that is refused must not leave its fields behind
        if grown.key != self.packer.layout.key:
            self._define(offered)
        return packed if grown.key == self.packer.layout.key else self._packed(pack, learn)

    def _check_rows(self, rows: Rows) -> Array:
        """Returns what each row costs once its embedding is encoded."""
        settings, name = self.settings, self.settings.embedding
        sizes: Array = rows.variable_bytes() + rows.layout.fixed_bytes
        if name is not None and (vector := embedding.vector_spec(name, rows.layout.specs)):
            embedding.check_vectors(name, rows)
            stored = embedding.stored_layout(rows.layout, name, settings.bits, settings.keep_exact)
            sizes += (stored.most_bytes - rows.layout.most_bytes) * (~rows.absent(vector.path) if vector.late else 1)
        self._check_size(int(sizes.max(initial=0)))
        return sizes

    def _check_size(self, nbytes: int) -> None:
        if nbytes > MAX_ROW_BYTES:
            raise InvalidInput(f"A row of {nbytes:,} bytes is larger than the limit of {MAX_ROW_BYTES >> 20} MiB.")
        if nbytes > (self.settings.budget or nbytes):
            self.refresh()  # another process may have raised it
            if nbytes > (self.settings.budget or nbytes):
                raise OverBudget(
                    f"A row of {nbytes:,} bytes is larger than the whole budget of {self._name!r}, "
                    f"{self.settings.budget:,} bytes. Raise the budget."
                )


def _check_batch(nbytes: int) -> None:
    if nbytes > p.MAX_BATCH_BYTES:
        raise InvalidInput(f"One call writes at most {p.MAX_BATCH_BYTES >> 30} GiB of rows. Split it.")
