"""Each file's codes are relative to its own running means, so all but the first's are made again."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from replaydb._core.arrays import from_npy, to_npy
from replaydb._core.codes.codec import Codec
from replaydb._core.embedding import CODE
from replaydb._engine.merge.plan import Part
from replaydb._engine.storage import schema
from replaydb._engine.storage.cursor import Cursor, name_of
from replaydb._engine.storage.entry import Entry
from replaydb._engine.storage.row_table import RowTable

RECODED = "temp.main.merged_codes"


def recode(cursor: Cursor, entry: Entry, parts: Sequence[Part]) -> None:
    """Fill RECODED, from the exact vectors where they were kept, and store the merged collection's arrays."""
    cursor.execute(f"CREATE OR REPLACE TEMP TABLE {RECODED} (source BIGINT, part VARCHAR, seq BIGINT, code BLOB)")
    codec = None
    for part in parts:
        query = f"SELECT name, value FROM {part.source.table(schema.arrays)} WHERE collection = {part.entry.id}"
        if not (arrays := cursor.all(query)):
            continue
        theirs = Codec.from_arrays({name: from_npy(value) for name, value in arrays})
        if codec is None:
            codec = theirs
            continue
        for (name,) in cursor.all(f"SELECT DISTINCT part FROM {part.rows} ORDER BY part NULLS FIRST"):
            _recode_table(cursor, part, part.entry.table(name), theirs, codec)
        _recode_table(cursor, part, part.entry.codes_table(), theirs, codec)
    for name, array in (codec.fixed_arrays() | codec.changing_arrays() if codec else {}).items():
        row = [f"{entry.id}/{name}", entry.id, name, to_npy(array)]
        cursor.execute(f"INSERT INTO {name_of(schema.arrays)} VALUES (?, ?, ?, ?)", row)


def _recode_table(cursor: Cursor, part: Part, table: RowTable, theirs: Codec, codec: Codec) -> None:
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
        cursor.insert(RECODED, values)
