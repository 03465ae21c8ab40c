"""The invalidate command."""

import json as json_module
import sys
from typing import Annotated, Any

import typer

import replaydb
from replaydb._core.arguments import brief
from replaydb._tools.cli.app import FAILED, JsonOption, StoreArgument, app, open_existing, say, warn
from replaydb._tools.cli.options import ParamOption, YesOption
from replaydb._tools.cli.tables import print_json
from replaydb._tools.cli.text import counted, printable


@app.command()
def invalidate(
    store: StoreArgument,
    name: Annotated[str, typer.Argument(metavar="NAME", help="A search.")],
    action: Annotated[
        list[str] | None, typer.Option("--action", metavar="JSON", help="An action; give the option once for each.")
    ] = None,
    where: Annotated[
        str | None, typer.Option(metavar="SQL", help="A condition on the history, such as 'params.depth > 5'.")
    ] = None,
    param: ParamOption = None,
    requeue: Annotated[
        bool, typer.Option("--requeue", help="Queue the actions, for `replaydb run` or work().")
    ] = False,
    yes: YesOption = False,
    json: JsonOption = False,
) -> None:
    """Withdraw results of a search, so that they can be evaluated again. The attempts stay on record."""
    if (action is None) == (where is None):
        raise replaydb.InvalidInput("Give either --action or --where. To withdraw every result, give --where true.")
    actions = None if action is None else [_decoded(text) for text in action]
    with open_existing(store) as db:
        if not isinstance(search := db[name], replaydb.Search):
            raise replaydb.InvalidInput(f"{name!r} is not a search, so it has no results. See `replaydb delete`.")
        if where is not None and not yes and sys.stdin and sys.stdin.isatty():
            selected = counted(search._count_results(where, param), "result")
            if not typer.confirm(printable(f"Withdraw {selected} of {name!r}?"), err=True):
                warn("Nothing was withdrawn.")
                raise typer.Exit(FAILED)
        count = search.invalidate(actions, requeue=requeue, where=where, params=param)
    if json:
        return print_json({"name": name, "withdrawn": count, "requeued": count * requeue})
    say(f"Withdrew {counted(count, 'result')} of {name!r}{', and queued the actions again' * bool(count and requeue)}.")


def _decoded(text: str) -> Any:
    try:
        return json_module.loads(text)
    except (ValueError, RecursionError):
        raise replaydb.InvalidInput(f"--action {brief(text)} is not JSON. Put text in double quotes.") from None
