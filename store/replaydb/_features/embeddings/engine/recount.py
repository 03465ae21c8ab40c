"""What codes add to the recount of a collection."""

from collections.abc import Iterator

import numpy as np

from replaydb._core.errors import InvalidInput
from replaydb._features.embeddings.codes.fits.learner import ARRAY_PREFIX
from replaydb._features.embeddings.engine.stored_codec import array_files, read_codec
from replaydb._kernel.check import Recount
from replaydb._kernel.protocol import Stats
from replaydb._kernel.storage import schema
from replaydb._kernel.storage.cursor import name_of
from replaydb._kernel.storage.entry import CODES_PART, Entry


class EmbeddedRecount(Recount):
    def _sources(self, entry: Entry) -> list[tuple[str, str, int]]:
        sources = super()._sources(entry)
        if entry.vector:
            sources.append((entry.codes_table().name, "variable_bytes", entry.codes_table().layout.fixed_bytes))
        return sources

    def _count_own(self) -> None:
        of_fits = f"{name_of(array_files)} WHERE starts_with(name, '{ARRAY_PREFIX}')"
        self._fits = self.by_collection("count(*) FILTER (ends_with(name, '_centre'))", of_fits)
        self._fit_bytes = self.by_collection("sum(octet_length(value))", of_fits)

    def stats(self, entry: Entry) -> Stats:
        stats, codes = super().stats(entry), self.parts[entry.id][CODES_PART]
        stats.bytes += codes.nbytes
        stats.compressed, stats.codes_dropped = codes.count, self.evicted[entry.id][CODES_PART]
        stats.fits, stats.fit_bytes = self._fits[entry.id], self._fit_bytes[entry.id]
        return stats

    def problems(self, entry: Entry) -> Iterator[str]:
        if not entry.vector:
            return
        mine, codes = f"WHERE collection = {entry.id}", name_of(schema.codes)
        ((coded, missized, twins, marks),) = self.cursor.all(
            f"""SELECT count(code), count(*) FILTER (octet_length(code) != {entry.stored_columns[-1].spec.nbytes}),
                (SELECT count(*) FROM {codes} {mine} AND id IN (SELECT id FROM {entry.table_name} {mine}
                    AND part IS NULL)), list(DISTINCT code[-2:-2]) FILTER (octet_length(code) > 1)
            FROM (SELECT code FROM {entry.table_name} {mine} UNION ALL SELECT code FROM {codes} {mine})"""
        )
        if missized:
            yield f"{missized:,} embedding codes have the wrong length."
        if twins:
            yield f"{twins:,} rows are both whole and compressed."
        try:
            if codec := read_codec(self.cursor, entry):
                codec.check_bases(np.frombuffer(b"".join(marks or []), np.uint8))
            elif coded:
                yield f"the arrays that decode its {coded:,} embedding codes are missing."
        except InvalidInput as error:
            yield f"not all of its embedding codes can be decoded: {error}."
