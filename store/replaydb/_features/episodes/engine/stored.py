"""What episodes add to the recount and the copying of a collection."""

from collections.abc import Sequence

from replaydb._core import state_codec
from replaydb._core.sql_text import quote
from replaydb._features.episodes.engine.episode_log import RECORD_BYTES, STATUS_IN_COPY, episode_records
from replaydb._kernel.check import Recount
from replaydb._kernel.copying.copier import Copier
from replaydb._kernel.copying.plan import SourcePart
from replaydb._kernel.copying.sources import InputStore
from replaydb._kernel.protocol import Stats
from replaydb._kernel.storage import schema
from replaydb._kernel.storage.cursor import Cursor, name_of
from replaydb._kernel.storage.entry import Entry


class EpisodesRecount(Recount):
    def _count_own(self) -> None:
        self._episodes = self.by_collection("count(*)", name_of(episode_records))

    def stats(self, entry: Entry) -> Stats:
        stats = super().stats(entry)
        stats.rows = self.cursor.one(f"SELECT count(*) FROM main.{quote(entry.sql_name)}")
        stats.episodes, stats.ledger_bytes = self._episodes[entry.id], self._episodes[entry.id] * RECORD_BYTES
        return stats


class EpisodesCopier(Copier):
    kept_scopes = ("sb3-converted",)  # the episodes whose actions have been converted

    @staticmethod
    def state_copied(cursor: Cursor, sources: Sequence[InputStore]) -> None:
        """A source may have been upgraded just now, which must not make the others' later episodes pass for older."""
        key, ends = "format:0003", []
        for source in sources:
            until = cursor.one(f"SELECT value FROM {source.table(schema.state)} WHERE key = '{key}'")
            older = f"started < {int(state_codec.decode_value(until)) if until else 0}"
            ends.append(cursor.one(f"SELECT max(started) + 1 FROM {source.table(episode_records)} WHERE {older}") or 0)
        value = state_codec.encode_value(max(ends)).hex()
        cursor.execute(f"UPDATE {name_of(schema.state)} SET value = unhex('{value}') WHERE key = '{key}'")

    def _own_records(self) -> None:
        every = f"({self.records(episode_records)})"
        self.insert(episode_records, every, episode="episode + id_offset", status=STATUS_IN_COPY)

    def _values(self, part: SourcePart) -> dict[str, str]:
        values, episode = super()._values(part), part.entry.columns[0].name
        values[self.entry.columns[0].name] = f"{episode} + {part.source.id_offset}"
        return values | {"place": f"max({values['place']}) OVER (PARTITION BY {episode} ORDER BY seq)"}
