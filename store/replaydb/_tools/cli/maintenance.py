"""Commands that look after stores' files and what they hold."""

import json as json_module
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import replaydb
from replaydb._core.arguments import brief, first_few
from replaydb._core.sizes import format_size
from replaydb._kernel.protocol import DEFAULT_MEMORY_LIMIT
from replaydb._store.closed import merge as merge_stores
from replaydb._tools.cli.app import (
    FAILED,
    JsonOption,
    StoreArgument,
    StoreMemoryOption,
    app,
    counted,
    err,
    is_missing,
    open_existing,
    printable,
    say,
    warn,
)
from replaydb._tools.cli.inspect import file_bytes
from replaydb._tools.cli.options import ParamOption, VersionOption, YesOption
from replaydb._tools.cli.tables import Quantity, print_json, print_table

FileArgument = Annotated[str, typer.Argument(metavar="STORE", help="The store's file.")]
CheckpointArgument = Annotated[str, typer.Argument(metavar="CHECKPOINT", help="The checkpoint's name.")]
NameArgument = Annotated[str, typer.Argument(metavar="NAME", help="A buffer, search or episode set.")]


@app.command()
def backup(
    store: StoreArgument,
    destination: Annotated[Path, typer.Argument(metavar="COPY", help="A file to create.")],
    at: Annotated[str | None, typer.Option(metavar="CHECKPOINT", help="Copy it as it was then.")] = None,
) -> None:
    """Write a consistent copy of a store, even while a run is using it."""
    with replaydb.open(store, readonly=True) as db, err.status("Copying"):
        db.backup(destination, at=at)
    say(f"Copied {store} to {destination} ({format_size(file_bytes(str(destination)) or 0)}).")


@app.command()
def restore(
    store: FileArgument,
    source: Annotated[Path, typer.Argument(metavar="COPY", help="A file from `replaydb backup`.")],
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="[NAME]...", help="The collections to restore. By default, everything."),
    ] = None,
    yes: YesOption = False,
) -> None:
    """Take a store, or some of its collections, back to a backup, even while a run is using it."""
    if is_missing(store):
        raise replaydb.FileMissing(f"{store} does not exist. If the store is lost, copy the backup to its path.")
    what = ", ".join(map(repr, names)) if names else "every collection and the state"
    with open_existing(store) as db:
        _confirm(f"Replace {what} of {store} with what {source} holds?", yes)
        with err.status("Restoring"):
            db.restore(source, names=names or None)
    say(f"Restored {what} from {source}.")


@app.command()
def checkpoint(
    store: StoreArgument,
    name: CheckpointArgument,
    keep: Annotated[int | None, typer.Option(min=1, metavar="N", help="Drop all but the newest N.")] = None,
) -> None:
    """Mark the present moment of every buffer, episode set and the state. It copies nothing."""
    with open_existing(store) as db:
        db.checkpoint(name, keep=keep)
    say(f"Made the checkpoint {name!r}.")


@app.command()
def checkpoints(store: StoreArgument, json: JsonOption = False) -> None:
    """List a store's checkpoints, oldest first, with what dropping each would give back."""
    with replaydb.open(store, readonly=True) as db:
        found = db.checkpoints()
    if json:
        return print_json([{"name": each.name, "time": each.time.isoformat(), "bytes": each.bytes} for each in found])
    if not found:
        return say(f"{store} has no checkpoints. `replaydb checkpoint` makes one.")
    rows = [(each.name, f"{each.time:%Y-%m-%d %H:%M:%S}", Quantity(format_size(each.bytes))) for each in found]
    print_table(["checkpoint", "time (UTC)", "kept for it alone"], rows)


@app.command()
def rewind(
    store: StoreArgument,
    name: CheckpointArgument,
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="[NAME]...", help="The collections to take back. By default, all, and the state."),
    ] = None,
    yes: YesOption = False,
) -> None:
    """Take a store back to a checkpoint, even while a run is using it. Searches and studies stay as they are."""
    what = ", ".join(map(repr, names)) if names else "every buffer and episode set and the state"
    with open_existing(store) as db:
        if name in (known := [each.name for each in db.checkpoints()]):  # or else `rewind` says which there are
            later = len(known) - 1 - known.index(name)
            loss = f", and drop {counted(later, 'later checkpoint')}" * bool(later)
            _confirm(f"Take {what} back to {name!r}{loss}?", yes)
        db.rewind(name, names=names or None)
    say(f"Took {what} back to {name!r}.")


@app.command()
def drop_checkpoint(store: StoreArgument, name: CheckpointArgument, yes: YesOption = False) -> None:
    """Forget a checkpoint, and delete what was kept for it alone."""
    with open_existing(store) as db:
        for each in db.checkpoints():
            if each.name == name:
                _confirm(f"Drop the checkpoint {name!r} and the {format_size(each.bytes)} kept for it?", yes)
        db.drop_checkpoint(name)
    say(f"Dropped the checkpoint {name!r}.")


@app.command()
def compact(store: StoreArgument) -> None:
    """Give the file's free space back to the disk. It is safe to kill."""
    with open_existing(store) as db, err.status("Compacting"):
        before = file_bytes(store)
        db.compact()
    after = file_bytes(store)
    say(f"Compacted {store}" + (f" from {format_size(before)} to {format_size(after)}." if before and after else "."))


@app.command()
def upgrade(store: FileArgument) -> None:
    """Bring a store to this release's format, in one transaction."""
    with err.status("Upgrading"):
        replaydb.upgrade(store)
    say(f"{store} is in the format of replaydb {replaydb.__version__}.")


@app.command()
def repair(store: FileArgument) -> None:
    """Make a store with a damaged log open again. The files are copied first."""
    with err.status("Repairing"):
        done = replaydb.repair(store)
    if done.copy is None:
        return say(f"{store} opens as it is, so nothing was changed. `replaydb check` recounts its contents.")
    say(
        f"Repaired {store}.\n"
        f"Kept: the file, and the first {counted(done.kept_bytes, 'byte')} of its log.\n"
        f"Dropped: the last {counted(done.dropped_bytes, 'byte')} of the log, which held the damaged commit and "
        "all later ones.\n"
        f"The files as they were are in {done.copy}. `replaydb info` shows what the store holds now."
    )


@app.command()
def delete(
    store: StoreArgument,
    name: Annotated[str, typer.Argument(metavar="NAME", help="A buffer or episode set.")],
    ids: Annotated[
        list[int] | None,
        typer.Option("--id", min=0, max=2**63 - 1, help="A row's or episode's id. Repeat it for more."),
    ] = None,
    where: Annotated[str | None, typer.Option(metavar="SQL", help="Delete the rows that meet this condition.")] = None,
    params: ParamOption = None,
    yes: YesOption = False,
    json: JsonOption = False,
) -> None:
    """Delete some rows of a collection, with the rest of their episodes or groups."""
    if bool(ids) == (where is not None) or (params and where is None):
        raise typer.BadParameter("Give either --id or --where. `replaydb clear` deletes every row.")
    with open_existing(store) as db:
        if not isinstance(collection := db[name], replaydb.Buffer | replaydb.Episodes):
            raise replaydb.InvalidInput(f"{name!r} is not a buffer or an episode set, so its rows cannot be deleted.")
        chosen = ids or collection.ids(where, params or None)
        if count := collection._count_doomed(chosen):
            _confirm(f"Delete {counted(count, 'row')} of {name!r}?", yes)
            count = collection.delete(chosen)
    if json:
        return print_json({"name": name, "deleted": count})
    say(f"Deleted {counted(count, 'row')} of {name!r}.")


@app.command()
def clear(store: StoreArgument, name: NameArgument, yes: YesOption = False) -> None:
    """Delete a collection's rows. Its settings, fields and ledger stay."""
    with open_existing(store) as db:
        collection = db[name]
        loss = f"the {counted(len(collection), 'row')} of {name!r}"
        _confirm(f"Delete {loss}?", yes)
        collection.clear()
    say(f"Deleted {loss}.")


@app.command()
def drop(store: StoreArgument, name: NameArgument, yes: YesOption = False) -> None:
    """Delete a collection with all that is recorded of it, its ledger included."""
    with open_existing(store) as db:
        stats = db._stats_of(name)
        loss = f"{name!r} with its {counted(stats.rows, 'row')}"
        if stats.kind == "study":
            loss = f"the study {name!r} with its {counted(stats.rows, 'trial')}"
        elif stats.kind == "search":  # whose totals are only of its latest version
            counts = db.sql("SELECT count(*) FROM meta.ledger WHERE collection = ?", [name], timeout=None)[0]
            if evaluated := sum(counts.to_pylist()):
                loss += f" and its ledger of {counted(evaluated, 'evaluation')}"
        _confirm(f"Delete {loss}?", yes)
        db.drop(name)
    say(f"Deleted {loss}. `replaydb compact` gives the space back to the disk.")


def _confirm(question: str, yes: bool) -> None:
    if yes:
        return
    if not (sys.stdin and sys.stdin.isatty()):
        raise replaydb.InvalidInput(f"{question} There is no terminal to ask, so nothing was deleted. Pass --yes.")
    if not typer.confirm(printable(question), err=True):
        warn("Nothing was deleted.")
        raise typer.Exit(FAILED)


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
    version: VersionOption = None,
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
        if version is not None:
            if where is not None:
                raise replaydb.InvalidInput("--where covers every version. Add a test of the column version to it.")
            if version not in (known := list(search._encoder.current().settings.versions or [""])):
                raise replaydb.NotFound(f"{name!r} has no version {version!r}. It has {first_few(known)}.")
            search = replaydb.Search(db._connection, name, None, version)
        if where is not None and not yes and sys.stdin and sys.stdin.isatty():
            selected = counted(search._count_results(where, param), "result")
            if not typer.confirm(printable(f"Withdraw {selected} of {name!r}?"), err=True):
                warn("Nothing was withdrawn.")
                raise typer.Exit(FAILED)
        count = search.invalidate(actions, requeue=requeue, where=where, params=param)
    if json:
        return print_json({"name": name, "withdrawn": count, "requeued": count * requeue})
    which = f" (version {search.version!r})" * bool(actions and search.version)
    again = ", and queued the actions again" * bool(count and requeue)
    say(f"Withdrew {counted(count, 'result')} of {name!r}{which}{again}.")


def _decoded(text: str) -> Any:
    try:
        return json_module.loads(text)
    except (ValueError, RecursionError):
        raise replaydb.InvalidInput(f"--action {brief(text)} is not JSON. Put text in double quotes.") from None


@app.command()
def merge(
    out: Annotated[str, typer.Argument(metavar="OUT", help="The new store's file.")],
    stores: Annotated[list[str], typer.Argument(metavar="STORE...", help="Closed stores, or folders of shards.")],
    partial: Annotated[bool, typer.Option("--partial", help="Go on although some shards are missing.")] = False,
    first_state: Annotated[
        bool, typer.Option("--first-state", help="Where db.state differs, keep the first store's value.")
    ] = False,
    conflicts: Annotated[
        Literal["latest", "first", "mean"] | None, typer.Option(help="Which score stands where the stores disagree.")
    ] = None,
    memory_limit: StoreMemoryOption = DEFAULT_MEMORY_LIMIT,
) -> None:
    """Write one new store from several stores or shards, which are left as they are."""
    totals = merge_stores(
        out, stores, partial=partial, first_state=first_state, conflicts=conflicts, memory_limit=memory_limit
    )
    print(f"Merged {sum(stats.rows for stats in totals):,} rows into {out}. Collections: {len(totals):,}.")
