"""The pages of all runs, of one run and of one collection, and what leads from page to page."""

import zlib
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial

from markupsafe import Markup

from replaydb import NotFound, Stats
from replaydb._core.sizes import format_size
from replaydb._kernel.protocol import Description
from replaydb._tools.report import page
from replaydb._tools.report.markup import figure, panel, parts
from replaydb._tools.report.monitor import RUNNING, added
from replaydb._tools.report.subject import Subject, subject_of, version_label
from replaydb._tools.viewer import columns, groups
from replaydb._tools.viewer.drawing import fields, grid
from replaydb._tools.viewer.runs import Run
from replaydb._tools.viewer.values import Unread, html, parsed, visible
from replaydb._tools.viewer.visit import PagePart, Visit, WebPage

_MOST_RUNS, _MOST_COLLECTIONS = 20, 200  # on one page
_MOST_PLOTTED = 4
_MOST_LISTED = 30
_NOUNS = {"episodes": "an episode set"}
_TABS = {
    "buffer": ["Rows"],
    "search": ["Results", "Attempts", "Rows"],
    "episodes": ["Episodes", "Rows"],
    "study": ["Trials"],
}


def check_kind(visit: Visit) -> None:
    """An address may outlive a collection, whose name another kind then takes."""
    tab = visit.path[1:].capitalize().removesuffix("s") + "s"
    kinds = ["buffer"] if tab in ("Steps", "Groups") else [kind for kind, tabs in _TABS.items() if tab in tabs]
    if kinds and (kind := visit.stats.kind) not in kinds:
        raise NotFound(f"{visit.stats.name!r} is {_NOUNS.get(kind, f'a {kind}')}, so it has no {tab.lower()}.")


def title(visit: Visit) -> str:
    """From the address alone, since it is sent before any store is read."""
    page = f"{visit.path[1:]} {visit.text('id')}".strip() * (visit.path not in ("/run", "/collection", "/compare"))
    return " · ".join(filter(None, [page, visit.text("name"), visit.text("run"), "replaydb"]))


def trail(visit: Visit) -> list[tuple[str, str]]:
    steps = [("replaydb", visit.link("/", run=None, name=None)), (visit.text("run"), visit.link("/run", name=None))]
    steps.append((visit.text("name"), visit.link("/compare" if visit.path == "/compare" else "/collection")))
    return [step for step in steps if step[0]]


def tabs(visit: Visit) -> list[tuple[str, str]]:
    if not visit.text("name") or visit.path == "/compare":
        return []
    names = [*groups.tabs(visit), *_TABS[visit.stats.kind]]
    own = [("Overview", visit.link("/collection")), *((name, visit.link(f"/{name.lower()}")) for name in names)]
    return own + [("All runs", visit.link("/compare", run=None))] * (len(visit.runs.every()) > 1)


def _turns(visit: Visit, start: int, step: int, count: int) -> Markup:
    links = [visit.changed(**{"from": max(0, start + n)}) for n in (-step, step)]
    return html.turns(links[0] * (start > 0), links[1] * (start + step < count)) if count > step else Markup()


def _totals(visit: Visit, listed: Sequence[tuple[Run, Stats]], with_runs: bool) -> Markup:
    def cells(run: Run, stats: Stats) -> dict[str, object]:
        limits = [(stats.bytes, stats.budget, format_size), (stats.rows, stats.capacity, "{:,} rows".format)]
        share, limit = max(((used / most, say(most)) for used, most, say in limits if most), default=(0, ""))
        rate, is_evaluated = run.rate(stats.name), stats.kind in ("search", "study")
        return {
            "collection": stats.name,
            "run": html.run(run.name, visit.link("/run", run=run.name), run.is_live) if with_runs else "",
            "kind": stats.kind,
            "version": visible(version_label(visit.collections(run)[stats.name][1].settings)),
            "rows": figure(stats.rows),
            "size": format_size(stats.bytes),
            "limit": html.gauge(share, f"{share:.0%} of {limit}") if limit else "",
            "evicted": figure(stats.evicted or None),
            "evaluated": figure(stats.evaluated) * is_evaluated,
            "running": figure(stats.running or None),
            "queued": figure(stats.queued or None),
            "episodes": figure(stats.episodes or None),
            "best": figure(stats.best),
            "new a second": "" if rate is None else f"{rate:,.{int(0 < rate < 100)}f}",
        }

    rows = [(visit.link("/collection", run=run.name, name=stats.name), cells(run, stats)) for run, stats in listed]
    used = [name for name in rows[0][1] if any(row[name] for _, row in rows)]
    headings = [(name, name not in ("collection", "run", "kind", "version", "limit"), "", "") for name in used]
    shown = [(link, [visit.shown.brief(row[n]) if n == "collection" else row[n] for n in used]) for link, row in rows]
    return html.table(headings, shown)


def runs(visit: Visit) -> WebPage:
    if len(every := visit.runs.every()) == 1:
        return run(visit)
    start = max(0, visit.whole("from", 0))
    shown = every[start : start + _MOST_RUNS]

    def totals() -> Markup:
        listed = [(run, stats) for run in shown for stats, _ in list(visit.collections(run).values())[:_MOST_LISTED]]
        listed.sort(key=lambda pair: pair[1].name)
        body = _totals(visit, listed, with_runs=True) if listed else Markup()
        links = [(run.name, visit.link("/run", run=run.name)) for run in shown if not visit.collections(run)]
        drawn = panel("Collections", body + html.empty_runs(links), wide=True)
        return _turns(visit, start, _MOST_RUNS, len(every)) + drawn

    drawn = {"totals": PagePart(totals)} | _across_runs(visit, shown)
    return WebPage("Runs", drawn, remark=f"{len(every):,} stores, {sum(run.is_live for run in every):,} live")


def run(visit: Visit) -> WebPage:
    run, start = visit.run, max(0, visit.whole("from", 0))
    every = [stats for stats, _ in visit.collections(run).values()]

    def totals() -> Markup:
        if not (listed := [(run, stats) for stats in every[start : start + _MOST_COLLECTIONS]]):
            return html.empty(repr(run.location))
        drawn = panel("Collections", _totals(visit, listed, with_runs=False), wide=True)
        return _turns(visit, start, _MOST_COLLECTIONS, len(every)) + drawn

    def running() -> Markup:
        if not any(stats.running for stats in every):
            return Markup()
        source = f"(SELECT * EXCLUDE (action_str), action_str::JSON AS action FROM {RUNNING})"
        rows = visit.read(visit.columns(source), f"FROM {source} ORDER BY started LIMIT {_MOST_LISTED}", columns.BRIEF)
        return panel("Running now", grid(visit, rows), "Longest first.", wide=True) if rows else Markup()

    def checkpoints() -> Markup:
        found = visit.rows(f"SELECT name, time, bytes FROM meta.checkpoints ORDER BY time DESC LIMIT {_MOST_LISTED}")
        rows = [{"name": name, "time": time, "holds alone": format_size(size)} for name, time, size in found]
        return panel("Checkpoints", grid(visit, rows), "Newest first.") if rows else Markup()

    def state() -> Markup:
        found = visit.rows(f"SELECT key, value, bytes FROM meta.state ORDER BY key LIMIT {_MOST_LISTED}")
        values = {key: Unread(format_size(size)) if text is None else parsed(text) for key, text, size in found}
        note = "meta.state has the rest." * (len(found) == _MOST_LISTED)
        return panel("Saved state", fields(visit, values), note) if found else Markup()

    def saved() -> Markup:
        return html.side_by_side(checkpoints() + state())

    drawn = {"totals": PagePart(totals), "running": PagePart(running)} | _headlines(visit) | {"saved": PagePart(saved)}
    return WebPage(run.name, drawn, remark="live" if run.is_live else "closed")


def _linked(visit: Visit, subject: Subject) -> Subject:
    path = {"buffer": "/row", "search": "/result", "study": "/trial", "episodes": "/episode"}[subject.kind]

    def link(run: str | None, key: int | None) -> str:
        return visit.link(
            "/collection" if key is None else path, run=run or visit.text("run"), name=subject.name, id=key
        )

    subject.linker = link
    return subject


def _plotted(every: Iterable[Stats]) -> list[str]:
    """The names of the largest collections."""
    return list(dict.fromkeys(s.name for s in sorted(every, key=lambda s: -added(s)) if added(s)))


def _has_curve(description: Description) -> bool:
    return description.kind != "buffer" or description.settings.score is not None


def _headlines(visit: Visit) -> dict[str, PagePart]:
    """The first plot of each of the largest collections."""
    contents = visit.collections(visit.run)

    def draw(name: str) -> Markup:
        subject = _linked(visit, Subject(visit.run.connection, *contents[name]))
        return html.headline(name, visit.link("/collection", name=name), next(page.panels_of(subject))())

    names = _plotted(stats for stats, description in contents.values() if _has_curve(description))
    return {_part_name(name): PagePart(partial(draw, name)) for name in sorted(names[:_MOST_PLOTTED])}


def _part_name(name: str) -> str:
    return f"plot-{zlib.crc32(name.encode())}"


def _united(visit: Visit, name: str) -> Subject:
    contents = {run.name: list(visit.collections(run).values()) for run in visit.runs.every()}
    return _linked(visit, subject_of(visit.runs.connection, contents, name))


def _across_runs(visit: Visit, shown: list[Run]) -> dict[str, PagePart]:
    def draw(name: str) -> Markup:
        link = visit.link("/compare", name=name)
        return html.headline(name, link, next(page.panels_of(_united(visit, name)))())

    held = [stats for run in shown for stats, description in visit.collections(run).values() if _has_curve(description)]
    runs_with = Counter(stats.name for stats in held)
    names = _plotted(stats for stats in held if runs_with[stats.name] >= min(2, max(runs_with.values())))
    return {_part_name(name): PagePart(partial(draw, name)) for name in sorted(names[:_MOST_PLOTTED])}


def _report(subject: Subject, tab: str) -> WebPage:
    drawn = {"tiles": PagePart(lambda: parts.tiles(page.tiles_of(subject)), paced=False)}
    drawn |= {f"panel-{n}": PagePart(draw) for n, draw in enumerate(page.panels_of(subject))}
    return WebPage(subject.name, drawn, tab, page.subtitle_of(subject))


def collection(visit: Visit) -> WebPage:
    return _report(_linked(visit, visit.subject), "Overview")


def compare(visit: Visit) -> WebPage:
    return _report(_united(visit, visit.text("name")), "All runs")
