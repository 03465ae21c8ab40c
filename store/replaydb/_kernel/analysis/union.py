"""Each view of several stores as one, with a column that says which store a row is from."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import duckdb
import pyarrow as pa

from replaydb._core import sql_times
from replaydb._core.errors import QueryFailed
from replaydb._core.sql_text import distinct_name, fold, literal, quote
from replaydb._kernel.analysis import types
from replaydb._kernel.analysis.needs import SCHEMAS, Narrowing, Needs, View
from replaydb._kernel.analysis.workbench import Workbench
from replaydb._kernel.protocol import Query
from replaydb._kernel.query.parameters import as_meant
from replaydb._kernel.storage import store_file
from replaydb._kernel.storage.cursor import Cursor

RUN = "_run"
_LABEL = '"replaydb run"'  # the same in a piece, where a field may have the other name
_ANY_VIEW = "SELECT 1 FROM duckdb_views() WHERE NOT internal LIMIT 1"  # shards answer from tables

Ask = Callable[[str, Any], Iterable[bytes]]  # runs SQL with parameters on a store's owner, and gives Arrow IPC streams


class CannotNarrow(Exception):
    """A clause failed in one store, or may mean something else there than in the union."""


class StoredView(NamedTuple):
    """A view, as one store has it."""

    schema: str
    name: str
    columns: tuple[tuple[str, str], ...]  # each with its type

    @property
    def view(self) -> View:
        return self.schema, fold(self.name)

    @property
    def sql(self) -> str:
        return f"{self.schema}.{quote(self.name)}"


@dataclass
class Piece:
    """The rows of one view from one or more stores, in which it has one shape."""

    shape: StoredView
    source: str | None  # what follows FROM. It has the label, and the columns that the query reads
    narrowed_by: frozenset[str] = frozenset()


class Union:
    """Pieces are first made, and added once their stores are known not to have changed meanwhile."""

    def __init__(self, bench: Workbench, query: Query, *, narrow: bool) -> None:
        self._bench, self._narrow, self._tables = bench, narrow, 0
        self.needs = bench.read(lambda cursor: Needs(cursor, query.sql))
        named = query.params.items() if isinstance(query.params, dict) else enumerate(query.params or (), 1)
        self._params = {f"p_{name}".lower(): value for name, value in named}
        self.pieces: list[Piece] = []

    def _listing(self, databases: Iterable[str]) -> str:
        names = ", ".join(literal(name.lower()) for name in ["", *(name for _, name in self.needs.uses)])
        return f"""SELECT database_name, schema_name, table_name,
                list(column_name ORDER BY column_index), list(data_type ORDER BY column_index)
            FROM duckdb_columns() WHERE database_name IN ({", ".join(map(literal, databases))})
                AND schema_name IN {SCHEMAS} AND ({self.needs.reads_catalog} OR lower(table_name) IN ({names}))
                AND table_oid IN (SELECT view_oid FROM duckdb_views() WHERE NOT internal)
            GROUP BY database_name, schema_name, table_name, table_oid ORDER BY database_name, table_oid"""

    def _select(self, shape: StoredView, label: str, database: str, narrowing: Narrowing) -> str:
        read = [quote(name) for name, _ in shape.columns if self.needs.reads(shape.view, name)]
        source = f"{database}.{shape.sql}"
        if RUN in narrowing.columns:
            source += f", (SELECT {literal(label)} AS {RUN})"
        return f"SELECT {', '.join([f'{literal(label)} AS {_LABEL}', *read])} FROM {source}{narrowing.sql}"

    def _narrowing(self, shape: StoredView) -> Narrowing:
        columns = {fold(name) for name, _ in shape.columns} ^ {RUN}
        return self.needs.narrowing(shape.view, columns) if self._narrow else Narrowing()

    def _params_of(self, narrowing: Narrowing) -> dict[str, Any]:
        return {key: value for key, value in self._params.items() if re.search(rf"\${key}\b", narrowing.sql)}

    def _new_table(self) -> str:
        self._tables += 1
        return f"memory.main.fetched_{self._tables}"

    def discard(self) -> None:
        with self._bench.working() as cursor:
            for number in range(1, self._tables + 1):
                cursor.duck.execute(f"DROP TABLE IF EXISTS memory.main.fetched_{number}")

    def from_files(self, labels: dict[str, str], *, in_place: bool, live: bool = False) -> list[Piece]:
        """Of attached files, given by their aliases. Pieces `in_place` read the files, and need them to stay."""
        if not labels:
            return []
        with self._bench.working() as cursor:
            if live:
                cursor.execute("SET VARIABLE replaydb_live = true")
            alike: dict[StoredView, list[str]] = defaultdict(list)
            for alias, *described in cursor.all(self._listing(labels)):
                alike[_shape(*described)].append(alias)
            pieces = []
            for shape, aliases in alike.items():
                if not self.needs.reads_rows(shape.view):
                    pieces.append(Piece(shape, None))
                    continue
                narrowing = Narrowing() if in_place else self._narrowing(shape)
                rows = " UNION ALL ".join(f"({self._select(shape, labels[a], a, narrowing)})" for a in aliases)
                pieces.append(Piece(shape, f"({rows})" if in_place else self._copied(cursor, rows, narrowing)))
                pieces[-1].narrowed_by = narrowing.columns
            return pieces

    def _copied(self, cursor: Cursor, rows: str, narrowing: Narrowing) -> str:
        try:
            rows, params = as_meant(cursor, rows, sql_times.decode(self._params_of(narrowing)))
            cursor.duck.execute(f"CREATE TABLE {(table := self._new_table())} AS {rows}", params or None)
        except (duckdb.ProgrammingError, duckdb.DataError):
            if narrowing.sql:
                raise CannotNarrow from None
            raise
        return table

    def from_owner(self, label: str, ask: Ask) -> list[Piece] | None:
        """Of a store that is open. None if its views changed meanwhile."""

        def shapes() -> list[StoredView]:
            listed = (pa.ipc.open_stream(page).read_all() for page in ask(self._listing([store_file.ALIAS]), None))
            rows = (zip(*(column.to_pylist() for column in table.columns[1:]), strict=True) for table in listed)
            return [_shape(*described) for each in rows for described in each]

        if not (before := shapes()) and not pa.ipc.open_stream(next(iter(ask(_ANY_VIEW, None)))).read_all():
            raise QueryFailed(f"{label} is a sharded store, which cannot be one of several. Give its shards' files.")
        try:
            pieces = [self._fetched(s, label, ask) if self.needs.reads_rows(s.view) else Piece(s, None) for s in before]
        except QueryFailed:
            if shapes() == before:
                raise
            return None
        return pieces if not any(piece.source for piece in pieces) or shapes() == before else None

    def _fetched(self, shape: StoredView, label: str, ask: Ask) -> Piece:
        narrowing, table = self._narrowing(shape), self._new_table()
        try:
            pages = ask(self._select(shape, label, store_file.ALIAS, narrowing), self._params_of(narrowing))
        except QueryFailed:
            if narrowing.sql:
                raise CannotNarrow from None
            raise
        read = [f"{quote(name)} {kind}" for name, kind in shape.columns if self.needs.reads(shape.view, name)]
        with self._bench.working() as cursor:
            cursor.duck.execute(f"CREATE TABLE {table} ({', '.join([f'{_LABEL} VARCHAR', *read])})")
            for page in pages:
                self._bench.input_bytes += len(page)
                cursor.duck.register("fetched_page", pa.ipc.open_stream(page).read_all())
                cursor.duck.execute(f"INSERT INTO {table} FROM temp.fetched_page")
        return Piece(shape, table, narrowing.columns)

    def create_views(self, more: Sequence[Piece] = ()) -> None:
        """In the database that the query reads."""
        by_view: dict[View, list[Piece]] = defaultdict(list)
        for piece in (*self.pieces, *more):
            by_view[piece.shape.view].append(piece)
        with self._bench.working() as cursor:
            for within in SCHEMAS:
                cursor.duck.execute(f"CREATE SCHEMA IF NOT EXISTS {within}")
            for pieces in by_view.values():
                cursor.duck.execute(f"CREATE OR REPLACE VIEW {pieces[0].shape.sql} AS {self._united(cursor, pieces)}")

    def _united(self, cursor: Cursor, pieces: Sequence[Piece]) -> str:
        view, parsed = pieces[0].shape.view, dict[str, types.Type]()
        names: dict[str, str] = {}
        held: list[dict[str, types.Type]] = [{} for _ in pieces]
        for piece, own in zip(pieces, held, strict=True):
            for name, text in piece.shape.columns:
                names.setdefault(fold(name), name)
                own[fold(name)] = parsed[text] if text in parsed else parsed.setdefault(text, cursor.duck.type(text))
        wanted = {key: self._common_type(cursor, key, pieces, held) for key in names}
        for piece, own in zip(pieces, held, strict=True):
            if any(RUN in names if key == RUN else str(own.get(key)) != str(wanted[key]) for key in piece.narrowed_by):
                raise CannotNarrow
        run = quote(distinct_name(RUN, set(names)))  # a field keeps its name

        def select(label: str, own: dict[str, types.Type]) -> str:
            values = [f"{label} AS {run}"]
            for key, name in names.items():
                is_read = key in own and self.needs.reads(view, name)
                value = types.converted(quote(name), own[key], wanted[key]) if is_read else f"NULL::{wanted[key]}"
                values.append(f"{value} AS {quote(name)}")
            return f"SELECT {', '.join(values)}"

        selects = [f"{select(_LABEL, own)} FROM {p.source}" for p, own in zip(pieces, held, strict=True) if p.source]
        return _all_of(selects) if selects else f"{select('NULL::VARCHAR', {})} WHERE false"

    def _common_type(
        self, cursor: Cursor, key: str, pieces: Sequence[Piece], held: Sequence[dict[str, types.Type]]
    ) -> types.Type:
        """A search with no result has not learned what its `params` are, and must not turn the others' into text."""
        having = [(piece, own) for piece, own in zip(pieces, held, strict=True) if key in own]
        if any(own[key].id in ("struct", "list") for _, own in having):
            for piece, own in having:
                if own[key].id == "bigint" and not (
                    piece.source
                    and self.needs.reads(piece.shape.view, key)
                    and cursor.all(f"SELECT 1 FROM {piece.source} WHERE {quote(key)} IS NOT NULL LIMIT 1")
                ):
                    del own[key]
        return types.common(own[key] for _, own in having if key in own)


def _shape(within: str, name: str, columns: list[str], kinds: list[str]) -> StoredView:
    return StoredView(within, name, tuple(zip(columns, kinds, strict=True)))


def _all_of(selects: Sequence[str]) -> str:
    """As a balanced tree, since DuckDB limits how deeply a query nests."""
    half = len(selects) // 2
    return f"({_all_of(selects[:half])}) UNION ALL ({_all_of(selects[half:])})" if half else selects[0]
