"""Searches as a kind of collection: what the kernel does otherwise for them."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar

from replaydb._core.errors import QueryFailed
from replaydb._core.rows.fields import Spec
from replaydb._core.settings import VERSION
from replaydb._features.searches.columns import added_names
from replaydb._features.searches.engine import history_view, tables, upgrade
from replaydb._features.searches.engine.claims import Claims
from replaydb._features.searches.engine.collection import LiveSearch
from replaydb._features.searches.engine.copying import SearchCopier
from replaydb._features.searches.engine.recount import SearchRecount
from replaydb._kernel.kinds import Kind
from replaydb._kernel.query.mentions import Mentions
from replaydb._kernel.registry import Registry
from replaydb._kernel.storage import store_file
from replaydb._kernel.storage.cursor import Cursor, name_of
from replaydb._kernel.storage.entry import Entry
from replaydb._kernel.storage.row_groups import row_size


class SearchKind(Kind):
    name, article = "search", "a search"
    recount, copier = SearchRecount, SearchCopier
    outlasts_clearing = stretches = True
    shared_table, records_table = "searches", history_view.TABLE
    comments: ClassVar[dict[str, str]] = {
        "action": "The action, for JSON operators such as action ->> 'lr'",
        "action_str": "The action as canonical JSON text",
        "score": "The latest score of the action",
        "rank": "The score as a share of the reference; NULL without one",
        "on_policy": "Whether the policy proposed it",
    }

    def live(self, registry: Registry, entry: Entry) -> LiveSearch:
        return LiveSearch(registry.context, entry, registry.held(Claims))

    def keeps_apart(self, spec: Spec) -> bool:
        return False

    def shown(self, entry: Entry, fields: dict[str, Any]) -> dict[str, Any]:
        hidden = fields.pop("action", {})  # the actions' forms and the results' versions
        if entry.settings.versions:
            fields[added_names(entry.specs)["version"]] = hidden.get(VERSION[1], "NULL::VARCHAR")
        return {"action": f"{fields['action_str']}::JSON", **fields}

    def create_views(self, cursor: Cursor, entry: Entry) -> None:
        history_view.create(cursor, entry)

    def drop_views(self, cursor: Cursor, entry: Entry) -> None:
        cursor.duck.execute(f"DROP VIEW {history_view.view_of(entry)}")

    def check_on_shard(self, entry: Entry, mentions: Callable[[str], Mentions], where: str) -> None:
        """A shard knows only its own actions' parameters and children."""
        if named := history_view.named_columns(entry, mentions, where).keys() & {"params", "children"}:
            raise QueryFailed(
                f"On shards, where= cannot use {min(named)}. Test the action itself, as in "
                "(action ->> 'depth')::INT > 5, or merge the shards."
            )

    def settings_changed(self, cursor: Cursor, old: Entry, entry: Entry) -> None:
        if entry.settings.reference == old.settings.reference:
            return
        score, rank = (next(c.name for c in entry.columns if c.spec.path == (name,)) for name in ("score", "rank"))
        value = f"if(isnan({score}), NULL, {history_view.rank_of(score, entry.settings) or 'NULL'})"
        cursor.execute(f"UPDATE {entry.table_name} SET {rank} = {value} WHERE collection = {entry.id}")

    def row_sizes(self, entries: Sequence[Entry]) -> dict[str, str]:
        whole = ", ".join(["0", *(str(entry.id) for entry in entries if entry.settings.history == "full")])
        in_full = f"collection IN ({whole}) OR part IS NOT NULL"  # the other rows have no large array
        return {
            history_view.TABLE: f"if({in_full}, {row_size(entries)}, 256 + variable_bytes)",
            name_of(tables.attempts): tables.ATTEMPT_SIZE,  # its actions may be long
        }

    def migrated(self, cursor: Cursor, entries: Sequence[Entry], path: Path) -> None:
        for entry in entries:
            history_view.learn_action_types(cursor, entry.id)
            history_view.create(cursor, entry)
        upgrade.adopt_claim_notes(cursor, store_file.claim_notes_of(path))

    def finish_upgrade(self, cursor: Cursor, entries: Sequence[Entry]) -> None:
        upgrade.rewrite(cursor, entries)
