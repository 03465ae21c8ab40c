"""A condition or an expression on a search's pool may also name the columns of its history."""

from collections.abc import Callable

from replaydb._core.sql_text import fold, quote
from replaydb._features.searches.columns import ADDED, added_names
from replaydb._features.searches.engine import history_view
from replaydb._kernel.query.mentions import Mentions
from replaydb._kernel.storage.entry import Entry

MentionsOf = Callable[[str], Mentions]


def history_columns(entry: Entry, mentions: MentionsOf, *expressions: str) -> dict[str, str]:
    """Those that the expressions name and the pool's view lacks, each with what it is called in this search."""
    if not any(name in text.lower() for text in expressions for name in ADDED):
        return {}
    words = mentions("SELECT " + ", ".join(f"(\n{text}\n)" for text in expressions)).words
    names = {column: name for column, name in added_names(entry.specs).items() if fold(name) in words}
    return {column: name for column, name in names.items() if column != "version" or not entry.settings.versions}


def source(entry: Entry, mentions: MentionsOf, *expressions: str) -> str:
    """The FROM clause that the expressions need."""
    view = f"main.{quote(entry.sql_name)}"
    if not (names := history_columns(entry, mentions, *expressions).values()):
        return view
    return f"{view} JOIN (SELECT _id, {', '.join(map(quote, names))} FROM {history_view.view_of(entry)}) USING (_id)"
