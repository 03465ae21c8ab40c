"""The pages of a search's results and a study's trials."""

import itertools
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any

from markupsafe import Markup

from replaydb import NotFound
from replaydb._core.sql_text import literal, quote
from replaydb._features.searches import versions
from replaydb._features.searches.columns import added_names
from replaydb._tools.report.markup import figure, nothing, panel, parts
from replaydb._tools.viewer import columns, differences
from replaydb._tools.viewer.columns import Row, ViewColumn
from replaydb._tools.viewer.drawing import curve, fields, grid, says_something, time_tile
from replaydb._tools.viewer.listing import Listing
from replaydb._tools.viewer.values import html, parsed, visible
from replaydb._tools.viewer.visit import PagePart, Visit, WebPage

_MOST_ATTEMPTS = _MOST_RELATIVES = _GENERATIONS = 50
_MOST_PARENTS = 4
_MOST_CHANGES = 200
# The store's own columns, which are worth showing only when they have another value.
_USUAL = {"lookup_only": False, "feasible": True, "excused": False, "repeats": 1}


class _History:
    """A search's history, whose own columns have other names if a field has taken theirs."""

    def __init__(self, visit: Visit) -> None:
        self.view = f"history.{visit.subject.view.removeprefix('main.')}"
        self.names = added_names(visit.subject.specs)
        self.sql = {column: quote(name) for column, name in self.names.items()}
        self.usual = {name: _USUAL[own] for own, name in self.names.items() if own in _USUAL} | {"on_policy": False}
        self.columns = cache(lambda: visit.columns(self.view, has_fields=True))

    def without(self, *names: str) -> list[ViewColumn]:
        hidden = {self.names.get(name, name) for name in names}
        return [column for column in self.columns() if column.name not in hidden]


def results(visit: Visit) -> WebPage:
    history = _History(visit)

    def shown() -> list[ViewColumn]:
        listed = history.without("action_str", "params", "digest", "parents", "_seq", "_bytes", "_priority")
        return sorted(listed, key=lambda column: (column.name != "_id", column.name != "score"))

    example = f"score IS NOT NULL AND {history.names['children']} > 0"
    listing = Listing(visit, history.view, "results", shown, lambda row: visit.link("/result", id=row["_id"]))
    listing.example, listing.usual = example, history.usual
    return WebPage("Results", listing.parts(), "Results", "every result that stands, evicted or not")


def attempts(visit: Visit) -> WebPage:
    """Attempts have no id, so they are numbered in order of time."""
    numbered = "row_number() OVER (ORDER BY coalesce(started, finished), digest) AS attempt"
    first = "status, score, error, seconds"
    source = f"""(SELECT {numbered}, {first}, action_str::JSON AS action, * EXCLUDE ({first}, action_str)
FROM {visit.mine("attempts")})"""

    def link(row: Row) -> str:
        return visit.link("/result", digest=row["digest"], version=row["version"])

    listing = Listing(
        visit, source, "attempts", partial(visit.columns, source), link, example="status != 'done'", usual=_USUAL
    )
    return WebPage("Attempts", listing.parts(), "Attempts", "every try, running or ended")


def result(visit: Visit) -> WebPage:
    history = _History(visit)
    digest_is = history.sql["digest"]

    @cache
    def found() -> Row | None:
        which = f"{digest_is} = {literal(visit.text('digest'))}" if visit.text("digest") else f"_id = {number}"
        if visit.text("digest"):
            which += f" AND coalesce({history.sql['version']}, '') = {literal(visit.text('version'))}"
        rows = visit.read(history.without("params"), f"FROM {history.view} WHERE {which} ORDER BY _seq DESC LIMIT 1")
        return rows[0] if rows else None

    def summary() -> Markup:
        if (row := found()) is None:
            if visit.text("digest"):
                tried = f"FROM {visit.mine('attempts')} WHERE digest = {literal(visit.text('digest'))}"
                ((text,),) = visit.rows(f"SELECT any_value(action_str) {tried}")
                return html.notice("This action has no result that stands.") + _action(visit, text, wide=True)
            raise NotFound(f"There is no result {number}. It may have been withdrawn or recorded again.")
        own = {column: row[name] for column, name in history.names.items() if name in row}
        draws = f"mean of {own['repeats']:,}, spread {figure(own['spread'])}" if own["repeats"] > 1 else ""
        status = "infeasible" if own["feasible"] is False else own["status"]
        tiles = [("Score", figure(row["score"]) or "none", draws), ("Status", status, own["version"] or "")]
        tiles.append(("Sample", "held" if row["_bytes"] else "not held", ""))
        tiles.append(time_tile("Recorded", row["_time"]))
        hidden = {"action", "action_str", "score", "_time", "_bytes", "_priority", "_seq", "_id"}
        hidden |= {history.names[name] for name in ("status", "repeats", "spread", "parents", "children")}
        rest = {
            name: value
            for name, value in row.items()
            if name not in hidden and says_something(name, [row], history.usual)
        }
        return parts.tiles(tiles) + _action(visit, row["action_str"]) + panel("Fields", fields(visit, rest))

    def of_result(draw: Callable[[Visit, _History, Row], Markup]) -> PagePart:
        return PagePart(lambda: draw(visit, history, row) if (row := found()) else Markup(), follows=draw is _children)

    def tries() -> Markup:
        digest = visit.text("digest") or (found() or {}).get(history.names["digest"])
        return _attempts(visit, digest) if digest else Markup()

    number = 0 if visit.text("digest") else visit.whole("id")
    drawn = {"summary": PagePart(summary, follows=bool(visit.text("digest"))), "changes": of_result(_from_parents)}
    drawn |= {"attempts": PagePart(tries), "lineage": of_result(_lineage), "children": of_result(_children)}
    if digest := visit.text("digest"):
        return WebPage(f"Action {digest[:8]}", drawn, "Attempts")
    return WebPage(f"Result {number}", drawn, "Results")


def _action(visit: Visit, text: str | None, *, wide: bool = False) -> Markup:
    if text is None:
        return panel("Action", nothing("It is not held: the history does not keep one so long."), wide=wide)
    return panel("Action", html.action(visit.shown.full(text if text == "null" else parsed(text))), wide=wide)


def _attempts(visit: Visit, digest: str) -> Markup:
    source, hidden = visit.mine("attempts"), ("digest", "final", "action_str")
    wanted = [column for column in visit.columns(source) if column.name not in hidden]
    rest = f"FROM {source} WHERE digest = {literal(digest)} ORDER BY coalesce(started, finished) DESC"
    rows = visit.read(wanted, f"{rest} LIMIT {_MOST_ATTEMPTS}", columns.BRIEF)
    errors = dict.fromkeys(row["error"] for row in rows if row["error"])
    body = grid(visit, rows, usual=_USUAL) + Markup().join(html.error(visible(error)) for error in errors)
    note = f"The latest {_MOST_ATTEMPTS}." * (len(rows) == _MOST_ATTEMPTS)
    return panel("Attempts", body if rows else nothing("None."), note, wide=True)


def _standing(history: _History, digests: Iterable[str], row: Row) -> str:
    """The result of each of these actions under the row's version, or else its latest, from FROM on."""
    digest = history.sql["digest"]
    among = f"{digest} IN ({', '.join(map(literal, digests))})"
    same = versions.condition(history.sql["version"], row[history.names["version"]] or "")
    place = f"row_number() OVER (PARTITION BY {digest} ORDER BY ({same}) IS TRUE DESC, _seq DESC)"
    return f"FROM {history.view} WHERE {among} QUALIFY {place} = 1"


def _from_parents(visit: Visit, history: _History, row: Row) -> Markup:
    if not (digests := row[history.names["parents"]][:_MOST_PARENTS]):
        return Markup()
    wanted = [c for c in history.columns() if c.name in ("_id", "score", "action", "action_str")]
    drawn = []
    for parent in visit.read(wanted, _standing(history, digests, row) + " ORDER BY _seq"):
        body = nothing("One of the actions was too long for the history, and has been evicted.")
        if parent["action_str"] and row["action_str"]:
            body = _changes(parent["action"], row["action"])
        link = visit.link("/result", id=parent["_id"])
        lead = html.parent(link, f"result {parent['_id']}", _gain("score", parent["score"], row["score"]))
        drawn.append(panel("Changes from its parent", lead + body, wide=True))
    return Markup().join(drawn) or panel("Changes from its parent", nothing("Its parent has no result."), wide=True)


def _gain(noun: str, old: float | None, new: float | None) -> str:
    return "" if old is None or new is None else f"The {noun} went from {figure(old)} to {figure(new)}."


def _changes(old: Any, new: Any) -> Markup:
    found = list(itertools.islice(differences.changes(old, new), _MOST_CHANGES + 1))
    shown = [change._replace(spans=[(kind, visible(text)) for kind, text in change.spans]) for change in found]
    return html.changes(shown[:_MOST_CHANGES], len(found) > _MOST_CHANGES) if found else nothing("Nothing differs.")


def _lineage(visit: Visit, history: _History, row: Row) -> Markup:
    if not row[history.names["parents"]]:
        return Markup()
    digest, parents, first = history.sql["digest"], history.sql["parents"], literal(row[history.names["digest"]])
    found = visit.rows(
        f"""WITH RECURSIVE links AS MATERIALIZED (
                SELECT {digest} AS child, unnest({parents}) AS parent FROM {history.view}),
            line(digest, back) AS (SELECT {first}, 0
                UNION SELECT parent, back + 1 FROM line JOIN links ON child = digest WHERE back < {_GENERATIONS})
        SELECT digest, min(back) FROM line GROUP BY digest ORDER BY 2, 1 LIMIT {_MOST_RELATIVES + 1}"""
    )
    back = dict(found[:_MOST_RELATIVES])
    names = ("_id", "score", "action", history.names["digest"])
    rows = visit.read([c for c in history.columns() if c.name in names], _standing(history, back, row), columns.BRIEF)
    rows = [{"_id": r["_id"], "generations back": back[r[names[3]]], "score": r["score"], "action": r["action"]}
            for r in rows]  # fmt: skip
    rows.sort(key=lambda each: (each["generations back"], -each["_id"]))
    links = [visit.link("/result", id=each["_id"]) for each in rows]
    points = [(-each["generations back"], each["score"], link) for each, link in zip(rows, links, strict=True)]
    note = "Nearest first, evicted or not." + " It goes on from the last one's page." * (len(found) > len(back))
    plot = curve(points[::-1], "generation", "Scores of the lineage")
    return panel("Lineage", grid(visit, rows, links), note) + panel("Scores of the lineage", plot)


def _children(visit: Visit, history: _History, row: Row) -> Markup:
    if not (count := row[history.names["children"]]):
        return Markup()
    wanted = [c for name in ("_id", "score", "action") for c in history.columns() if c.name == name]
    mine = f"list_contains({history.sql['parents']}, {literal(row[history.names['digest']])})"
    order = "ASC" if visit.subject.settings.goal == "min" else "DESC"
    rest = f"FROM {history.view} WHERE {mine} ORDER BY score {order}, _id LIMIT {_MOST_RELATIVES}"
    rows = visit.read(wanted, rest, columns.BRIEF)
    links = [visit.link("/result", id=each["_id"]) for each in rows]
    note = f"The best {len(rows)} of {count:,}." if count > len(rows) else "Best first."
    return panel("Children", grid(visit, rows, links), note, wide=True)


def trials(visit: Visit) -> WebPage:
    def shown() -> list[ViewColumn]:
        return [column for column in visit.own_columns if column.name != "system_attrs"]

    listing = Listing(visit, visit.subject.view, "trials", shown, lambda row: visit.link("/trial", id=row["number"]))
    listing.example, listing.usual = "state = 'FAIL'", {"feasible": True, "user_attrs": {}}
    return WebPage("Trials", listing.parts(), "Trials")


def _as_call(distribution: dict[str, Any]) -> str:
    given = ", ".join(f"{key}={value!r}" for key, value in distribution["attributes"].items() if value is not None)
    return f"{distribution['name']}({given})"


def trial(visit: Visit) -> WebPage:
    number, source = visit.whole("id"), visit.mine("trials")

    @cache
    def read(which: int) -> Row:
        if not (rows := visit.read(visit.columns(source), f"FROM {source} WHERE number = {which}")):
            raise NotFound(f"{visit.stats.name!r} has no trial {which}.")
        return rows[0]

    def summary() -> Markup:
        row = read(number)
        objectives = row["objectives"]
        values = [row["value"]] if objectives is None else list(objectives)
        tiles = [("Value", ", ".join(figure(value and float(value)) for value in values) or "none", "")]
        tiles.append(("State", row["state"], "infeasible" * (row["feasible"] is False)))
        tiles += [("Seconds", figure(row["seconds"]) or "none", ""), time_tile("Began", row["started"])]
        reason = (row["system_attrs"] or {}).get("fail_reason")
        failure = html.error(visible(str(reason))) if reason else Markup()
        return parts.tiles(tiles) + failure + panel("Parameters", fields(visit, row["params"] or {}))

    def details() -> Markup:
        row, names = read(number), ("worker", "user_attrs", "system_attrs", "distributions")
        row = row | {"distributions": {name: _as_call(each) for name, each in (row["distributions"] or {}).items()}}
        return panel("Details", fields(visit, {name: row[name] for name in names if row[name]}), wide=True)

    def reported() -> Markup:
        rest = f"FROM {visit.mine('intermediate_values')} WHERE number = {number}"
        points = visit.rows(f"SELECT step, value, '' {rest} ORDER BY step")
        return panel("Intermediate values", curve(points, "step", "Intermediate values")) if points else Markup()

    def retried() -> Markup:
        """Optuna's retries list the trials that came before them."""
        history = "try_cast(system_attrs -> 'retry_history' AS BIGINT[])"
        before = [n for n in (read(number)["system_attrs"] or {}).get("retry_history", []) if type(n) is int]
        related = f"number IN ({', '.join(map(str, [number, *before]))}) OR list_contains({history}, {number})"
        wanted = [c for c in visit.columns(source) if c.name in ("number", "state", "value", "worker", "started")]
        rows = visit.read(wanted, f"FROM {source} WHERE {related} ORDER BY number LIMIT {_MOST_ATTEMPTS}")
        links = [visit.link("/trial", id=row["number"]) for row in rows]
        return panel("Attempts", grid(visit, rows, links), wide=True) if len(rows) > 1 else Markup()

    def from_best() -> Markup:
        """Optuna records no parents, so the nearest thing to one is the trial that this one had to beat."""
        ((directions,),) = visit.rows(f"SELECT directions FROM {visit.mine('studies')}")
        order = "ASC" if directions[0] == "min" else "DESC"
        earlier = f"FROM {source} WHERE number < {number} AND state = 'COMPLETE' AND feasible"
        if not (best := visit.rows(f"SELECT number {earlier} ORDER BY value {order}, number LIMIT 1")):
            return Markup()
        old, new = read(best[0][0]), read(number)
        link = visit.link("/trial", id=old["number"])
        lead = html.parent(link, f"trial {old['number']}", _gain("value", old["value"], new["value"]))
        return panel("Changes from the best trial before it", lead + _changes(old["params"], new["params"]), wide=True)

    drawn = {"summary": summary, "reported": reported, "changes": from_best, "attempts": retried, "details": details}
    return WebPage(f"Trial {number}", {name: PagePart(draw) for name, draw in drawn.items()}, "Trials")
