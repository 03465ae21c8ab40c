"""Collections that lie on every shard: their settings, fields and totals, as those of one."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from replaydb._core import settings as settings_rules
from replaydb._core import shard_limits
from replaydb._core.errors import InvalidInput, NotFound
from replaydb._core.rows.fields import merge
from replaydb._core.rows.layout import Layout, Packed, Rows
from replaydb._core.settings import Settings
from replaydb._kernel import protocol as p
from replaydb._transport.shards.group import Group

_NOT_SUMMED = ("name", "kind", "best")

Rehearse = Callable[[int, p.Open | p.Define], None]  # raises if that shard would refuse the change


class Catalog:
    def __init__(self, group: Group, rehearse: Rehearse) -> None:
        self._group, self._rehearse = group, rehearse
        self._known: dict[str, tuple[int, p.Description]] = {}

    @property
    def version(self) -> int:
        return sum([session.settings_version for session in self._group.sessions])

    def settings(self, name: str) -> Settings:
        version, description = self._known.get(name, (-1, None))
        return (description if description and version == self.version else self.describe(name)).settings

    def evicts_worst(self, name: str) -> bool:
        """As far as is known without asking."""
        return name in self._known and self._known[name][1].settings.evict == "worst"

    def describe(self, name: str) -> p.Description:
        """The first shard decides the fields, and any other that lags behind it is brought level."""
        group, version = self._group, self.version
        first = group.first.call(p.Open(name))
        try:
            others = group.some({number: p.Open(name) for number in range(1, group.count)})
        except NotFound:
            raise NotFound(f"{name!r} is on some shards only: a drop was cut short. Drop it again.") from None
        if not group.first.address.readonly:
            level = p.Define(name, Layout.named(first.layout).specs)
            group.some({number: level for number, other in enumerate(others, 1) if other.layout != first.layout})
        whole = replace(first, settings=shard_limits.whole([part.settings for part in (first, *others)]))
        self._known[name] = version, whole
        return whole

    def open(self, request: p.Open) -> p.Description:
        group = self._group
        if request.kind is None:
            return self.describe(request.name)
        if group.first.address.readonly:
            group.first.call(p.Open(request.name))
        stored = None
        if self._exists(request.name):
            stored = self.describe(request.name)
            if stored.kind != request.kind:
                group.first.call(replace(request, settings={}))  # for its refusal
        specs = Layout.named(stored.layout).specs if stored else ()
        wanted = settings_rules.changed(request.kind, stored.settings if stored else None, request.settings, specs)
        if stored and wanted == stored.settings and request.fields is None:
            return stored
        parts = [self.share(request, number) for number in range(group.count)]
        if stored and wanted != stored.settings and not (request.shrink or group.first.address.readonly):
            group.each(lambda number: self._check_share(number, parts[number]))
        group.first_last(lambda number: group.sessions[number].call(parts[number]))
        return self.describe(request.name)

    def _check_share(self, number: int, part: p.Open) -> None:
        """Any one shard may hold more than its share of a new limit, and then none may take it."""
        self._group.sessions[number].push()
        try:
            self._rehearse(number, part)
        except InvalidInput as error:
            raise type(error)(f"On shard {number}, which has its share of each limit: {error}") from None

    def _exists(self, name: str) -> bool:
        with suppress(NotFound):
            self._group.first.call(p.Open(name))
            return True
        return False

    def share(self, request: p.Open, number: int) -> p.Open:
        return replace(request, settings=shard_limits.share(request.settings, number, self._group.count))

    def define(self, request: p.Define) -> p.Description:
        group = self._group
        held = Layout.named(group.first.call(p.Open(request.name)).layout).specs
        if merge(held, request.fields)[: len(held)] != held:  # any one shard may hold a value that cannot widen
            group.each(lambda number: group.sessions[number].push())
            group.each(lambda number: self._rehearse(number, request))
        group.first.call(request)
        return self.describe(request.name)

    def drop(self, request: p.Drop) -> None:
        def drop(number: int) -> None:
            with suppress(*[NotFound] * bool(number)):
                self._group.sessions[number].call(request)

        self._group.first_last(drop)
        self._known.pop(request.name, None)

    def check_size(self, name: str, rows: Packed) -> None:
        """The handle checks a row against the whole budget, but it must fit one shard's share."""
        known = self._known.get(name)
        if not known or (budget := known[1].settings.budget) is None or not len(rows):
            return
        layout, count = Layout.named(rows.layout), self._group.count
        size = layout.fixed_bytes + (int(Rows.unpack(rows).variable_bytes().max()) if layout.sizes_vary else 0)
        if size > budget // count:
            budget = self.describe(name).settings.budget  # another process may have raised it
        if budget is not None and size > budget // count:
            raise InvalidInput(
                f"A row of {size:,} bytes is larger than a shard's share of the budget of {name!r}, "
                f"{budget // count:,} bytes. Raise the budget."
            )

    def stats(self, request: p.GetStats) -> p.Stats:
        return self._total(self._group.all(request))

    def summarize(self, request: p.Summarize) -> p.Summary:
        parts = [{stats.name: stats for stats in summary.collections} for summary in self._group.all(request)]
        return p.Summary([self._total([part[name] for part in parts if name in part]) for name in parts[0]])

    def _total(self, parts: Sequence[p.Stats]) -> p.Stats:
        summed = (field for field in p.Stats.__struct_fields__ if field not in _NOT_SUMMED)
        stats = replace(
            parts[0], **{field: shard_limits.total([getattr(part, field) for part in parts]) for field in summed}
        )
        if bests := [part.best for part in parts if part.best is not None]:
            stats.best = (max if self.settings(stats.name).goal == "max" else min)(bests)
        return stats

    def check(self, request: p.Check) -> p.Texts:
        found = self._group.all(request)
        problems = [f"Shard {number}: {problem}" for number, texts in enumerate(found) for problem in texts.items]
        return p.Texts([*problems, *self._disagreements()])

    def _disagreements(self) -> Iterator[str]:
        listed = [texts.items for texts in self._group.all(p.ListNames())]
        held = list(map(set, listed))
        for name in dict.fromkeys(name for names in listed for name in names):
            if lacking := [number for number, names in enumerate(held) if name not in names]:
                yield f"{name!r}: shards {lacking} lack it, since making or dropping it was cut short. Do that again."
                continue
            parts = self._group.all(p.Open(name))
            whole = msgspec.structs.asdict(shard_limits.whole([part.settings for part in parts]))
            for number, part in enumerate(parts):
                if part.kind != parts[0].kind or msgspec.structs.asdict(part.settings) != shard_limits.share(
                    whole, number, len(parts)
                ):
                    yield f"{name!r}: shard {number} disagrees about its settings. Give them again."
