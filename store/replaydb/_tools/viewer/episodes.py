"""The pages of an episode set's episodes."""

from functools import cache, partial
from typing import Any

from markupsafe import Markup

from replaydb import NotFound
from replaydb._tools.report.markup import figure, panel, parts
from replaydb._tools.viewer import columns
from replaydb._tools.viewer.drawing import MOST_POINTS, curve, fields, time_tile
from replaydb._tools.viewer.listing import Listing
from replaydb._tools.viewer.values import html
from replaydb._tools.viewer.visit import PagePart, Visit, WebPage

# A page holds a stretch of the episode, so that stepping within it asks nothing of the store.
_MOST_STEPS = 200
_STRETCH_BYTES = 8 * 2**20


def episodes(visit: Visit) -> WebPage:
    source = visit.mine("episodes")
    listing = Listing(
        visit, source, "episodes", partial(visit.columns, source), lambda row: visit.link("/episode", id=row["episode"])
    )
    listing.example = "status = 'terminated' AND return < 0"
    return WebPage("Episodes", listing.parts(), "Episodes", "every episode, evicted or not")


def episode(visit: Visit) -> WebPage:
    number = visit.whole("id")
    steps = f"FROM {visit.subject.view} WHERE episode = {number}"

    @cache
    def held() -> tuple[int, int, int] | None:
        """Its first and last step that are held, and the size of the largest."""
        found: Any = visit.rows(f"SELECT min(step), max(step), max(_bytes) {steps}")[0]
        return None if found[0] is None else found

    def summary() -> Markup:
        source = visit.mine("episodes")
        if not (rows := visit.read(visit.columns(source), f"FROM {source} WHERE episode = {number}")):
            raise NotFound(f"{visit.stats.name!r} has no episode {number}.")
        row = rows[0]
        tiles = [("Return", figure(row["return"]), ""), ("Steps", figure(row["length"]), "")]
        tiles += [("Status", row["status"], ""), ("Stream", row["stream"], "")]
        return parts.tiles([*tiles, time_tile("Began", row["started"])])

    def player() -> Markup:
        if (span := held()) is None:
            return html.notice("None of its steps is held. They have been evicted, or it has had none yet.")
        return _player(visit, steps, *span)

    def rewards() -> Markup:
        if (span := held()) is None:
            return Markup()
        width = 1 + (span[1] - span[0]) // MOST_POINTS
        found = visit.rows(
            f"""SELECT arg_max(step, abs(reward)), arg_max(reward, abs(reward)), max(step),
                sum(sum(reward)) OVER (ORDER BY max(step)) {steps} GROUP BY step // {width} ORDER BY 3"""
        )
        each, total = ([(row[n], row[n + 1], visit.changed(step=row[n])) for row in found] for n in (0, 2))
        note = f"The largest of every {width:,} steps." * (width > 1)
        evicted = f"From step {span[0]:,}, since those before have been evicted." * (span[0] > 0)
        drawn = panel("Reward", curve(each, "step", "Reward"), note)
        return drawn + panel("Return so far", curve(total, "step", "Return so far"), evicted)

    drawn = {"summary": PagePart(summary), "player": PagePart(player, follows=False), "rewards": PagePart(rewards)}
    return WebPage(f"Episode {number}", drawn, "Episodes")


def _player(visit: Visit, steps: str, first: int, last: int, row_bytes: int) -> Markup:
    """Position n shows the observation on which step n acted. One more shows where the last step led."""
    own = [c for c in visit.own_columns if c.spec and c.name not in ("episode", "step", "terminated", "truncated")]
    after = [c for c in own if c.name.partition(".")[0] == "next_obs"]
    own = sorted((c for c in own if c not in after), key=lambda c: (c.name != "reward", c.name != "action"))
    beside = [c for c in own if c.spec and len(c.spec.shape) < 2]
    seen = [c for c in own if c not in beside or c.name.partition(".")[0] == "obs"]
    step_bytes = max(row_bytes, sum(column.spec.nbytes for column in own if column.spec))
    stretch = max(1, min(_MOST_STEPS, _STRETCH_BYTES // step_bytes))
    current = min(max(visit.whole("step", first), first), last + 1)
    start = min(current, last) // stretch * stretch
    step = next(column for column in visit.own_columns if column.name == "step")
    rows = visit.read([step, *own], f"{steps} AND step >= {start} AND step < {start + stretch} ORDER BY step")
    if start + stretch > last:
        for final in visit.read(after, f"{steps} AND step = {last}", columns.WHOLE):
            rows.append({"step": last + 1} | {name.removeprefix("next_"): value for name, value in final.items()})
    beside = [column for column in beside if any(row.get(column.name) is not None for row in rows)]
    frames = [(row["step"], fields(visit, {c.name: row[c.name] for c in seen if c.name in row})) for row in rows]
    cells = [
        (
            visit.changed(step=row["step"]),
            [html.plain(row["step"] if row["step"] <= last else "end")]
            + [visit.shown.brief(row.get(column.name)) for column in beside],
        )
        for row in rows
    ]
    headings = [(column.name, column.is_number, "", "") for column in (step, *beside)]
    previous = visit.changed(step=current - 1) * (current > first)
    following = visit.changed(step=current + 1) * (current <= last)
    return html.player(frames, html.table(headings, cells), current, first, last + 1, previous, following)
