"""Each file's codes are relative to its own running means, so all but the first's are made again."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from replaydb._core.arrays import to_npy
from replaydb._core.embedding import CODE
from replaydb._features.embeddings.codes.codec import Codec
from replaydb._features.embeddings.engine.stored_codec import array_files, codec_of
from replaydb._kernel.copying.copier import Copier
from replaydb._kernel.copying.plan import SourcePart
from replaydb._kernel.storage import schema
from replaydb._kernel.storage.cursor import Cursor, name_of
from replaydb._kernel.storage.entry import CODES_PART, Entry
from replaydb._kernel.storage.row_table import RowTable

_RECODED = "temp.main.merged_codes"


class EmbeddedCopier(Copier):
    def copy(self) -> Entry:
        if not self.entry.vector:
            return super().copy()
        _recode(self.cursor, self.entry, self.parts)
        entry = super().copy()
        codes = f"""SELECT t.* REPLACE (coalesce(c.code, t.code) AS code) FROM ({self.records(schema.codes)}) t
            LEFT JOIN {_RECODED} c ON c.source = t.source AND c.seq = t.seq AND c.part = '{CODES_PART}'"""
        values = {"seq": "row_number() OVER (ORDER BY time, source, seq) - 1", "id": "id + id_offset", "tick": "0"}
        chosen = self._chosen_codes(f"({codes})", values)
        self.insert(schema.codes, chosen, **values)
        return entry

    def _chosen(self, rows: str, values: dict[str, str]) -> str:
        if not self.entry.vector:
            return rows
        values["code"] = "coalesce(c.code, t.code)"
        return f"{rows} LEFT JOIN {_RECODED} c ON (c.source, c.seq, c.part) = (t.source, t.seq, coalesce(t.part, ''))"

    def _chosen_codes(self, codes: str, values: dict[str, str]) -> str:
        """The same for what evicted rows left behind."""
        return codes


def _recode(cursor: Cursor, entry: Entry, parts: Sequence[SourcePart]) -> None:
    """Fill _RECODED, from the exact vectors where they were kept, and store the merged collection's arrays."""
    cursor.execute(f"CREATE OR REPLACE TEMP TABLE {_RECODED} (source BIGINT, part VARCHAR, seq BIGINT, code BLOB)")
    codec = None
    for part in parts:
        if not (files := dict(cursor.all(f"SELECT name, value {part.of(array_files)}"))):
            continue
        theirs = codec_of(files)
        if codec is None:
            codec = theirs
            continue
        for (name,) in cursor.all(f"SELECT DISTINCT part FROM {part.rows} ORDER BY part NULLS FIRST"):
            _recode_table(cursor, part, part.entry.table(name), theirs, codec)
        _recode_table(cursor, part, part.entry.codes_table(), theirs, codec)
    for name, array in (codec.fixed_arrays() | codec.changing_arrays() if codec else {}).items():
        row = [f"{entry.id}/{name}", entry.id, name, to_npy(array)]
        cursor.execute(f"INSERT INTO {name_of(array_files)} VALUES (?, ?, ?, ?)", row)


def _recode_table(cursor: Cursor, part: SourcePart, table: RowTable, theirs: Codec, codec: Codec) -> None:
    assert part.entry.vector is not None
    path = part.entry.vector.path
    is_exact = part.entry.settings.keep_exact and table.name == part.entry.table_name
    columns = [column for column in table.columns if column.spec.path == (path if is_exact else CODE)]
    stored = RowTable(part.source.table(table.name), table.collection, table.part, columns)
    reader = Cursor(cursor.duck)  # a cursor holds one result at a time
    for system, rows in stored.scan(reader, ["seq"], columns, "code IS NOT NULL"):
        codes = codec.encode(rows.stored(path) if is_exact else theirs.decode(rows.stored(CODE)))
        values = {
            "source": np.full(len(rows), part.source.number),
            "part": pa.repeat(table.part or "", len(rows)),
            "seq": system["seq"],
            "code": pa.array([code.tobytes() for code in codes]),
        }
        cursor.insert(_RECODED, values)
