"""What each merged collection will be, and the conflicts that forbid it."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import sqlalchemy as sa
from msgspec.structs import replace

from replaydb._core import shard_limits
from replaydb._core.embedding import stored_layout
from replaydb._core.errors import InvalidInput
from replaydb._core.rows import fields
from replaydb._core.rows.fields import Spec, stretched
from replaydb._core.rows.layout import Layout
from replaydb._core.settings import KindName, Settings
from replaydb._kernel.copying.sources import InputStore
from replaydb._kernel.kinds import KINDS
from replaydb._kernel.storage import schema
from replaydb._kernel.storage.cursor import Cursor
from replaydb._kernel.storage.entry import Entry

# The settings that give rows their meaning.
_MUST_AGREE = """score goal objectives reference embedding bits keep_exact quantize_prod group_by group_size frame_stack
    stack_axis""".split()


class SourcePart(NamedTuple):
    source: InputStore
    entry: Entry

    @property
    def rows(self) -> str:
        return f"({self.of(self.entry.table_name)})"

    def of(self, table: sa.Table | str) -> str:
        """The FROM and WHERE clauses for what the table has of this collection."""
        return f"FROM {self.source.table(table)} WHERE collection = {self.entry.id}"


class Merged(NamedTuple):
    name: str
    kind: KindName
    settings: Settings
    specs: tuple[Spec, ...]
    parts: list[SourcePart]


def collections(cursor: Cursor, sources: Sequence[InputStore]) -> list[Merged]:
    named: dict[str, list[SourcePart]] = defaultdict(list)
    for source in sources:
        for name, entry in source.entries.items():
            named[name].append(SourcePart(source, entry))
    plans = []
    for name, parts in named.items():
        _check_meaning(parts)
        specs = _fields(cursor, parts)
        _check_groups(cursor, parts)
        plans.append(Merged(name, parts[0].entry.kind, _settings(cursor, parts, specs), specs, parts))
    return plans


def conflict(what: str, first: SourcePart, one: object, second: SourcePart, other: object) -> InvalidInput:
    return InvalidInput(
        f"{first.entry.name!r} cannot be merged: {what} is {one} in {first.source.path} but {other} in "
        f"{second.source.path}. Make them agree, or drop it from a copy of one."
    )


def _check_meaning(parts: Sequence[SourcePart]) -> None:
    first = parts[0]
    for part in parts:
        if part.entry.kind != first.entry.kind:
            raise conflict("its kind", first, first.entry.kind, part, part.entry.kind)
        for name in _MUST_AGREE:
            if (one := getattr(first.entry.settings, name)) != (other := getattr(part.entry.settings, name)):
                raise conflict(name, first, repr(one), part, repr(other))


def _check_groups(cursor: Cursor, parts: Sequence[SourcePart]) -> None:
    """Groups are evicted whole, so a buffer with any can keep no single rows."""
    if not (grouped := next((part for part in parts if part.entry.has_groups), None)):
        return
    for part in (part for part in parts if not part.entry.has_groups):
        has_best = part is parts[0] and part.entry.settings.keep_best  # the others' settings are not taken
        if has_best or cursor.all(f"{part.of(schema.pins)} LIMIT 1"):
            kept, remedy = ("keep_best", "Give it keep_best=0") if has_best else ("pinned rows", "Unpin them")
            raise InvalidInput(
                f"{part.entry.name!r} cannot be merged: it has {kept} in {part.source.path}, and groups, which are "
                f"evicted whole, in {grouped.source.path}. {remedy}, or keep the two under different names."
            )


def _fields(cursor: Cursor, parts: Sequence[SourcePart]) -> tuple[Spec, ...]:
    every = [spec for part in parts for spec in part.entry.specs]
    specs = fields.merge((), every)
    if (kind := KINDS[(first := parts[0].entry).kind]).stretches:
        specs = stretched(specs, [spec for spec in every if spec.path != (first.settings.embedding,)])
    try:
        fields.check_specs(specs)
    except InvalidInput as error:
        raise InvalidInput(f"{parts[0].entry.name!r} cannot be merged: {error}") from None
    wanted = {spec.path: spec for spec in specs}
    for part in parts:
        for column in part.entry.columns:
            mine, merged = column.spec, wanted[column.spec.path]
            if kind.stretches and merged.ragged:
                (mine,) = stretched((mine,), [merged])
            if (mine.dtype, mine.shape, mine.compress) == (merged.dtype, merged.shape, merged.compress):
                continue
            each = f"SELECT {'unnest' * (column.form != 'scalar')}({column.name}) AS v"
            values = f"{each} FROM {part.rows}"
            if kind.records_table and column in part.entry.stored_columns:
                values += f" UNION ALL {each} {part.of(kind.records_table)}"
            widens = mine.widens and (merged.dtype, merged.shape) == ("float64", mine.shape)
            if not widens or cursor.all(f"FROM ({values}) WHERE v::DOUBLE::HUGEINT != v LIMIT 1"):
                other, theirs = next(
                    (o, s) for o in parts for s in o.entry.specs if s.path == mine.path and s != column.spec
                )
                raise conflict(f"field {mine.name!r}", other, theirs.describe(), part, mine.describe())
    return specs


def _settings(cursor: Cursor, parts: Sequence[SourcePart], specs: tuple[Spec, ...]) -> Settings:
    """Limits add up, so that every row is kept. Other settings are those of the first store."""
    settings = shard_limits.whole([part.entry.settings for part in parts])
    if settings.budget is not None:  # a row may now be charged for fields that it lacks
        merged = stored_layout(Layout.of(specs), settings.embedding, settings.bits, settings.keep_exact)
        growth = 0
        for part in parts:
            paid = {spec.path for spec in part.entry.stored_layout.specs if not spec.late}
            if more := sum(s.nbytes for s in merged.specs if not (s.variable or s.late or s.path in paid)):
                growth += more * cursor.one(f"SELECT count(*) FROM {part.rows}")
        settings = replace(settings, budget=settings.budget + growth)
    return replace(
        settings,
        min_size=sum(part.entry.settings.min_size for part in parts if part.source.store == parts[0].source.store),
        grouped=any(part.entry.settings.grouped for part in parts),
        keep_codes=max(part.entry.settings.keep_codes for part in parts),
        names=settings.names if all(part.entry.settings.names == settings.names for part in parts) else None,
    )
