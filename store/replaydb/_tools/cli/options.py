"""Options that several commands share."""

from enum import StrEnum
from typing import Annotated, Any

import typer


class Goal(StrEnum):
    min = "min"
    max = "max"


class HistoryOption(StrEnum):
    brief = "brief"
    standard = "standard"
    full = "full"


class Policy(StrEnum):
    lru = "lru"
    fifo = "fifo"
    worst = "worst"


BudgetOption = Annotated[str | None, typer.Option(metavar="SIZE", help="The collection's byte limit, such as 2GiB.")]
CapacityOption = Annotated[int | None, typer.Option(min=1, metavar="ROWS", help="The collection's limit in rows.")]
EvictOption = Annotated[Policy | None, typer.Option(help="Which rows go first when a limit is reached.")]
ShrinkOption = Annotated[bool, typer.Option("--shrink", help="Allow a limit below what is held, and evict the rest.")]
WhereOption = Annotated[str | None, typer.Option(metavar="SQL", help="Only the rows that meet this condition.")]
ParamOption = Annotated[
    list[str] | None, typer.Option("--param", "-p", metavar="TEXT", help="The value of the next ?, as text.")
]
VersionOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="A search's version, or '' for none. By default, the latest.")
]
YesOption = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]


def given(**settings: Any) -> dict[str, Any]:
    """The settings that were not omitted, so that the others keep their stored values."""
    return {name: getattr(value, "value", value) for name, value in settings.items() if value is not None}
