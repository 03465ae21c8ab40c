"""Checkpoints by name, and taking collections back to one."""

from collections.abc import Sequence

import msgspec

from replaydb._core.arguments import first_few
from replaydb._core.errors import InvalidInput, NotFound
from replaydb._core.sql_text import fold, literal
from replaydb._kernel.commit.changes import CheckpointMade, CheckpointsDropped, CounterSet, now
from replaydb._kernel.commit.committer import Committer
from replaydb._kernel.kinds import KINDS
from replaydb._kernel.protocol import IMPORT_STATE, MOST_CHECKPOINTS, USER_STATE
from replaydb._kernel.storage import catalog, kept, schema, views
from replaydb._kernel.storage.cursor import Cursor, name_of

_CHECKPOINTS, _LOTS = name_of(schema.checkpoints), name_of(schema.lots)


class Checkpoints:
    """Making and dropping one are changes like any other, so they cost a line of the log. It needs the lock."""

    def __init__(self, committer: Committer, cursor: Cursor) -> None:
        self._committer = committer
        self.numbers = stored(cursor)
        self._last = max([cursor.one(f"SELECT max(until) FROM {_LOTS}") or 0, *self.numbers.values()])
        self._kept: tuple[int, dict[int, int]] = -1, {}

    def make(self, name: str, keep: int | None) -> None:
        if name in self.numbers:
            raise InvalidInput(
                f"There is a checkpoint named {name!r} already. Give another name, or drop that one with "
                f"db.drop_checkpoint({name!r}). To resume from it, call db.rewind({name!r})."
            )
        if min(len(self.numbers) + 1, keep or MOST_CHECKPOINTS + 1) > MOST_CHECKPOINTS:
            raise InvalidInput(f"A store holds at most {MOST_CHECKPOINTS:,} checkpoints. Drop some, or pass keep=.")
        self._committer.pending.drain()  # what was held back happened before it
        self._committer.record(CounterSet(schema.KEPT_NUMBER, self._committer.next_number()))
        self.numbers[name] = self._last = self._last + 1
        self._committer.record(CheckpointMade(self._last, name, now()))
        if keep and len(self.numbers) > keep:
            self.drop(list(self.numbers)[:-keep])

    def drop(self, neighbours: Sequence[str]) -> None:
        first, last = number_of(self.numbers, neighbours[0]), self.numbers[neighbours[-1]]
        for name in neighbours:
            del self.numbers[name]
        self._committer.record(CheckpointsDropped(first, last))

    def kept_bytes(self, collection: int) -> int:
        """As far as the tables have come."""
        if not self.numbers:
            return 0
        if self._kept[0] != (written := self._committer.in_tables):
            self._kept = written, self._committer.read(kept.kept_bytes)
        return self._kept[1].get(collection, 0)


def stored(cursor: Cursor) -> dict[str, int]:
    return dict(cursor.all(f"SELECT name, number FROM {_CHECKPOINTS} ORDER BY number"))


def number_of(numbers: dict[str, int], name: str) -> int:
    if name not in numbers:
        held = "..., " * (len(numbers) > 20) + ", ".join(map(repr, list(numbers)[-20:]))
        raise NotFound(f"The store has no checkpoint named {name!r}. It has {held or 'none'}.")
    return numbers[name]


class Rewinder:
    """It is checked when it is made, and works on the tables alone, so that a backup can be rewound too.

    Attributes:
        affected: The collections, as they are now, that it will change or drop.
    """

    def __init__(self, cursor: Cursor, checkpoint: str, names: Sequence[str] | None) -> None:
        self._cursor, self._number = cursor, number_of(stored(cursor), checkpoint)
        self._now, then = catalog.load(cursor), kept.names_at(cursor, self._number)
        self._is_whole, self._then = names is None, {n: name for n, name in then.items() if name in (names or [name])}
        for name in then.values() if names is None else names:
            if name in self._now and not (kind := KINDS[self._now[name].kind]).rewinds:
                raise InvalidInput(
                    f"{name!r} is now {kind.article}, which never goes back, since its results were paid for. "
                    "Pass names= without it."
                )
            if name not in then.values():
                held = first_few(then.values())
                raise NotFound(f"The checkpoint {checkpoint!r} has nothing named {name!r}. It has {held or 'nothing'}.")
        if names is not None and not names:
            raise InvalidInput("names is empty. Name the collections to take back, or leave it out for all.")
        self.affected = [e for e in self._now.values() if KINDS[e.kind].rewinds and e.name in (names or [e.name])]

    def run(self) -> None:
        cursor, by_id = self._cursor, {entry.id: entry for entry in self.affected}
        kept.drop_checkpoints(cursor, self._number + 1)
        for entry in self.affected:
            if entry.id not in self._then:
                catalog.drop(cursor, entry)
        kept.bring_back(cursor, self._number, self._then, self._state_keys())
        changed = [e for e in catalog.load(cursor).values() if e.id in self._then and e != by_id.get(e.id)]
        for entry in changed:
            if entry.id in by_id:
                views.drop(cursor, by_id[entry.id])
        for entry in changed:
            others = {fold(other.sql_name) for other in catalog.load(cursor).values() if other.id != entry.id}
            catalog.reinstate(cursor, entry, others)
        self._end_what_was_under_way()

    def _state_keys(self) -> str:
        """State about the whole store, and the notes on these collections, whose keys are or begin with their names."""
        names = {*self._then.values(), *(entry.name for entry in self.affected)}
        scopes = [USER_STATE, *(scope for kind in KINDS.every() for scope in kind.state_scopes)]
        general = " OR ".join(f"starts_with(key, '{scope}:')" for scope in scopes)
        own = f"key[strpos(key, ':') + 1:] IN ({', '.join(map(literal, names)) or 'NULL'})"
        imports = [f"starts_with(key, {literal(import_prefix(name))})" for name in names]
        return f"if({general}, {self._is_whole}, {' OR '.join([own, *imports])})"

    def _end_what_was_under_way(self) -> None:
        for table, care in schema.tables().items():
            if care.disowned and not care.is_of_holds and self._then:
                among = ", ".join(map(str, self._then))
                self._cursor.execute(f"UPDATE {name_of(table)} SET {care.disowned} AND collection IN ({among})")


def import_prefix(name: str) -> str:
    """Of the keys of the state that say which files a collection has had."""
    return f"{IMPORT_STATE}:[{msgspec.json.encode(name).decode()},"


def branch(cursor: Cursor, checkpoint: str) -> None:
    """Make a copy of the store as it was at the checkpoint, which is then the only one that it has."""
    Rewinder(cursor, checkpoint, None).run()
    kept.drop_checkpoints(cursor, 0, stored(cursor)[checkpoint] - 1)
