"""The templates, and the parts that panels are made of.

All markup is in `templates/`, where Jinja escapes every value that is not `Markup`, the result of another template.
"""

import math
from collections.abc import Callable, Iterable, Sequence

import jinja2
from markupsafe import Markup


def _shown(value: object, longest: int = 120) -> str:
    """Users' text, cut short and with its control characters spelled out."""
    whole = str(value)
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in whole[:longest]) + "…" * (len(whole) > longest)


TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    auto_reload=False,
)
TEMPLATES.filters["shown"] = _shown


class Macros:
    """The macros of a template, as methods."""

    def __init__(self, template: str, templates: jinja2.Environment = TEMPLATES) -> None:
        self._template, self._templates = template, templates

    def __getattr__(self, name: str) -> Callable[..., Markup]:
        macro: Callable[..., Markup] = getattr(self._templates.get_template(self._template).module, name)
        return macro


parts = Macros("parts.html")


def figure(value: float | None) -> str:
    if value is None:
        return ""
    if isinstance(value, int):
        return f"{int(value):,}"
    if math.isinf(value):
        return "∞" if value > 0 else "-∞"
    return "NaN" if math.isnan(value) else f"{value:,.7g}"


def panel(title: str, body: Markup, note: str = "", *, wide: bool = False) -> Markup:
    return parts.panel(title, body, note, wide)


def nothing(message: str) -> Markup:
    return parts.nothing(message)


class Figure(str):
    """A table cell that is aligned as a number."""


def table(names: Sequence[str], rows: Iterable[Sequence[object]], links: Sequence[str] = ()) -> Markup:
    """Columns with nothing in them are left out. A row's first cell leads to its link, if it has one."""
    cells = [[_cell(value) for value in row] for row in rows]
    used = [n for n in range(len(names)) if any(row[n] != "" for row in cells)]
    numeric = [any(isinstance(row[n], Figure) for row in cells) for n in used]
    for row, link in zip(cells, links, strict=False):
        row[0] = parts.row_link(row[0], link) if link else row[0]
    return parts.table([names[n] for n in used], numeric, [[row[n] for n in used] for row in cells])


def _cell(value: object) -> object:
    if isinstance(value, int | float) and type(value) is not bool:
        return Figure(figure(value))
    return "" if value is None else value
