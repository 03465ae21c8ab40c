"""A collection as the catalog describes it: its settings, its fields and where its rows are."""

from dataclasses import dataclass

from replaydb._core.embedding import CODE, stored_layout, vector_spec
from replaydb._core.rows.fields import Spec
from replaydb._core.rows.layout import Layout
from replaydb._core.settings import KindName, Settings
from replaydb._kernel.protocol import Description
from replaydb._kernel.storage import schema
from replaydb._kernel.storage.columns import Column
from replaydb._kernel.storage.cursor import name_of
from replaydb._kernel.storage.row_table import RowTable

CODES_PART = "codes"
OWN_TABLE_PREFIX = "rows_"
COMMON_TABLE = "buffers"  # once a store has many collections: a table each made 3,150 small ones 140 times larger


@dataclass(frozen=True)
class Entry:
    id: int
    name: str
    kind: KindName
    sql_name: str
    rows_table: str
    settings: Settings
    columns: tuple[Column, ...] = ()

    @property
    def specs(self) -> tuple[Spec, ...]:
        return tuple(column.spec for column in self.columns)

    @property
    def layout(self) -> Layout:
        return Layout.of(self.specs)

    @property
    def vector(self) -> Spec | None:
        return vector_spec(self.settings.embedding, self.specs)

    @property
    def stored_layout(self) -> Layout:
        return stored_layout(self.layout, self.settings.embedding, self.settings.bits, self.settings.keep_exact)

    @property
    def stored_columns(self) -> tuple[Column, ...]:
        """What the table really has: with an embedding, its code, and the vector only if it is kept."""
        by_path = {column.spec.path: column for column in self.columns}
        return tuple(
            Column(spec, "code", "blob") if spec.path == CODE else by_path[spec.path]
            for spec in self.stored_layout.specs
        )

    @property
    def shared(self) -> bool:
        return not self.rows_table.startswith(OWN_TABLE_PREFIX)

    @property
    def has_groups(self) -> bool:
        return self.settings.grouped or self.settings.group_by is not None

    @property
    def table_name(self) -> str:
        return f"{schema.ROWS_SCHEMA}.{self.rows_table}"

    @property
    def description(self) -> Description:
        return Description(self.kind, self.settings, self.layout.key, self.sql_name)

    def table(self, part: str | None = None) -> RowTable:
        return RowTable(self.table_name, self.id, part, self.stored_columns, has_groups=self.has_groups)

    def codes_table(self) -> RowTable:
        """What evicted rows left behind. The entry must have a vector."""
        score = Column(Spec(("score",), "float64"), "score", "scalar")
        code = Column(Spec(CODE, "uint8", self.stored_layout.specs[-1].shape), "code", "blob")
        return RowTable(name_of(schema.codes), self.id, CODES_PART, (score, code))
