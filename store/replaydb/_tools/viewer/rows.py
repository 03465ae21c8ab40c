"""The table of any collection's rows, and the page of one."""

from markupsafe import Markup

from replaydb import NotFound
from replaydb._tools.report.markup import panel
from replaydb._tools.viewer import groups
from replaydb._tools.viewer.columns import ViewColumn
from replaydb._tools.viewer.drawing import fields
from replaydb._tools.viewer.listing import Listing
from replaydb._tools.viewer.values import html
from replaydb._tools.viewer.visit import PagePart, Visit, WebPage


def rows(visit: Visit) -> WebPage:
    kind = visit.stats.kind

    def shown() -> list[ViewColumn]:
        hidden = {"_code", *["action_str"] * (kind == "search")}
        return [column for column in visit.own_columns if column.name not in hidden]

    number = next((column for column in shown() if column.spec and column.is_number), None)
    listing = Listing(visit, visit.subject.view, "rows", shown, lambda row: visit.link("/row", id=row["_id"]))
    listing.example = f"{number.name if number and number.name.isidentifier() else '_id'} > 0"
    listing.locator = "episode" * (kind == "episodes")
    return WebPage("Rows", listing.parts(), "Rows", "those that are held now")


def row(visit: Visit) -> WebPage:
    number, kind, view = visit.whole("id"), visit.stats.kind, visit.subject.view

    def draw() -> Markup:
        rest = f"FROM {view} WHERE _id = {number}"
        if kind == "episodes":  # or the view's join would read every observation
            rest += "".join(f" AND episode = {episode}" for (episode,) in visit.rows(f"SELECT episode {rest}"))
        if not (found := visit.read(visit.own_columns, rest)):
            raise NotFound(f"{visit.stats.name!r} holds no row {number}. It may have been evicted or deleted.")
        values, links = found[0], []
        if kind == "search":
            links.append(("Its result, attempts and lineage", visit.link("/result", id=number)))
            del values["action_str"]
        elif kind == "episodes":
            links.append(("Its episode", visit.link("/episode", id=values["episode"], step=values["step"])))
        elif groups.tabs(visit):
            links.append(("Its group", visit.link("/group", id=number)))
        own = {column.name for column in visit.own_columns if column.spec or not column.name.startswith("_")}
        kept = {name: values.pop(name) for name in list(values) if name not in own}
        drawn = panel("Fields", fields(visit, values), wide=True)
        return html.links(links) + drawn + panel("Kept by the store", fields(visit, kept), wide=True)

    return WebPage(f"Row {number}", {"row": PagePart(draw, follows=False)}, "Rows")
