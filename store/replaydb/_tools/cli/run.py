"""The run command."""

import itertools
import json as json_module
import re
import shlex
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

import replaydb
from replaydb._core import arguments, settings
from replaydb._features.searches import versions
from replaydb._features.searches.columns import added_names
from replaydb._tools.cli.app import (
    FAILED,
    INTERRUPTED,
    JsonOption,
    StoreArgument,
    app,
    counted,
    open_existing,
    progress_bar,
    say,
    warn,
)
from replaydb._tools.cli.options import (
    BudgetOption,
    CapacityOption,
    EvictOption,
    Goal,
    HistoryOption,
    ShrinkOption,
    given,
)
from replaydb._tools.cli.tables import print_json

_MOST_JOBS = 256
_MOST_MESSAGES = 10


@app.command()
def run(
    store: StoreArgument,
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="The program and its arguments.")],
    source: Annotated[
        str | None,
        typer.Option("--from", metavar="FILE", help="Candidates, one JSON value a line; - for standard input."),
    ] = None,
    into: Annotated[str, typer.Option(metavar="NAME", help="The search that holds the results.")] = "run",
    goal: Annotated[Goal | None, typer.Option(help="Which scores are best; max for a new search.")] = None,
    jobs: Annotated[int, typer.Option("--jobs", "-j", min=1, max=_MOST_JOBS, help="Commands to run at once.")] = 1,
    timeout: Annotated[
        float, typer.Option(min=0, metavar="SECONDS", help="End an attempt after this long; 0 means never.")
    ] = 0,
    retries: Annotated[int, typer.Option(min=0, max=10**6, help="Further attempts at a candidate that fails.")] = 2,
    patience: Annotated[
        float, typer.Option(min=0, metavar="SECONDS", help="End the run once everything has failed for this long.")
    ] = 120,
    version: Annotated[
        str | None, typer.Option(metavar="NAME", help="The program's version; that which was made last by default.")
    ] = None,
    score: Annotated[str, typer.Option(metavar="KEY", help="The score's key, if the output is an object.")] = "score",
    budget: BudgetOption = None,
    capacity: CapacityOption = None,
    evict: EvictOption = None,
    shrink: ShrinkOption = False,
    history: Annotated[
        HistoryOption | None, typer.Option(help="How much of each result outlives eviction; standard for a new search.")
    ] = None,
    same_scores: Annotated[
        bool, typer.Option("--same-scores", help="Say that the programs which made earlier results score as this does.")
    ] = False,
    json: JsonOption = False,
) -> None:
    """Evaluate candidates with any program. Run it again to resume, or in several places to share the work.

    The command gets one candidate on standard input, and prints a score or a JSON object as its last line.
    """
    from replaydb._tools.runner.candidates import read_candidates
    from replaydb._tools.runner.process import check_command, fingerprint
    from replaydb._tools.runner.runner import Plan, Runner

    check_command(command)
    plan = Plan(command, jobs, arguments.seconds("--timeout", timeout) or None, retries, score, patience)
    changes = settings.checked(given(goal=goal, budget=budget, capacity=capacity, evict=evict, history=history))
    changes |= {} if version is None else {"version": arguments.label("--version", version)}
    candidates = {} if source is None else read_candidates(source)
    if source is None and "://" not in store and not Path(store).expanduser().exists():
        raise replaydb.FileMissing(f"{store} does not exist, so nothing is queued. Give candidates with --from.")
    with replaydb.open(store) if candidates else open_existing(store) as db:
        if not candidates and into not in db:
            raise replaydb.NotFound(f"The store has no search {into!r} to go on with. Give candidates with --from.")
        program = fingerprint(command, score)
        if not same_scores:
            _refuse_other_programs(db, store, into, program, version)
        search = db.search(into, **changes, shrink=shrink)
        runner = Runner(db, search, candidates, plan, program, _teller())
        runner.enqueue()
        with _stopped_by_signals(runner.stop), progress_bar("Evaluating") as show:
            runner.run(lambda: _show_progress(show, search.stats(), runner.failed_attempts))
        if not same_scores:  # another may have shared the queue
            _refuse_other_programs(db, store, into, program, search.version or "")
        stats, stopped = search.stats(), runner.stop.is_set()
        report = {
            "name": into, "evaluated_now": runner.evaluated, "no_score": runner.no_score,
            "failed_attempts": runner.failed_attempts, "evaluated": stats.evaluated, "unfinished": stats.queued,
            "goal": search._encoder.current().settings.goal, "best": _best(search),
        }  # fmt: skip
        if search.version:
            report["version"] = search.version
        if failing := runner.slots.failing():
            report["failing_slots"] = [{"slot": slot, "failures": count} for slot, count in failing.items()]
        print_json(report) if json else _print_report(report)
        if stopped:
            warn(f"Stopped with {counted(stats.queued, 'candidate')} left. The same command resumes.")
        elif runner.outage and stats.queued:
            warn(
                f"Every command has failed for {patience:g} s. That has used up no retries of the "
                f"{counted(stats.queued, 'candidate')} left. The same command resumes, and --patience waits longer."
            )
        elif stats.queued:
            warn(
                f"Gave up on {counted(stats.queued, 'candidate')}; --retries {runner.retries_to_go_on()} tries again. "
                "To see why, query: SELECT action_str, error FROM meta.attempts WHERE status IN ('failed', 'lost')"
            )
    raise typer.Exit(INTERRUPTED if stopped else FAILED if stats.queued else 0)


def _refuse_other_programs(db: replaydb.Store, store: str, name: str, program: str, version: str | None) -> None:
    """Only results of the same version can be mistaken for its own."""
    if name not in db or not isinstance(search := db[name], replaydb.Search):
        return
    version = search._version if version is None else version
    query = """SELECT count(*) FROM meta.ledger
        WHERE collection = ? AND coalesce(version, '') = ? AND NOT starts_with(?, program)"""
    if others := db.sql(query, [name, version, program], timeout=None)[0][0].as_py():
        columns, where = added_names(search._encoder.packer.layout.specs), f"program != '{program}'"
        if search._encoder.settings.versions:
            where += f" AND {versions.condition(columns['version'], version)}"
        raise replaydb.InvalidInput(
            f"{counted(others, 'result')} of {name!r} came from a different program: the command or its script has "
            "changed. Give it a new --version, pass --same-scores if the change cannot alter a score, or queue them "
            f"again with: {_shown(['replaydb', 'invalidate', store, name, '--where', where, '--requeue'])}"
        )


def _shown(command: list[str]) -> str:
    plain = re.compile(r"program != [\w\s'=.-]+")  # which reads better in double quotes
    return " ".join(f'"{word}"' if plain.fullmatch(word) else shlex.quote(word) for word in command)


def _teller() -> Callable[[str], None]:
    numbers = itertools.count(1)

    def tell(message: str) -> None:
        if (number := next(numbers)) <= _MOST_MESSAGES:
            warn(message + "\nLater failures are only logged, in meta.attempts." * (number == _MOST_MESSAGES))

    return tell


@contextmanager
def _stopped_by_signals(stop: threading.Event) -> Iterator[None]:
    """Ctrl-C, a scheduler's SIGTERM and a closed terminal all end the run in good order."""
    numbers = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
    heeded = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]  # as under nohup
    before = {number: signal.getsignal(number) for number in heeded}

    def restore() -> None:
        for number, handler in before.items():
            signal.signal(number, handler)

    def on_signal(*_: object) -> None:
        restore()  # so that a second one is not held up
        stop.set()

    for number in heeded:
        signal.signal(number, on_signal)
    try:
        yield
    finally:
        restore()


def _show_progress(show: Callable[..., None], stats: replaydb.Stats, failures: int) -> None:
    best = "" if stats.best is None else f", best {stats.best:.6g}"
    failed = f", {counted(failures, 'failure')}" * bool(failures)
    show(stats.evaluated, stats.evaluated + stats.queued, f"{stats.running} running{best}{failed}")


def _best(search: replaydb.Search) -> dict[str, Any] | None:
    top = search.top_k(1)
    return {"action": top["action"][0], "score": float(top["score"][0])} if len(top) else None


def _print_report(report: dict[str, Any]) -> None:
    no_score = f" ({report['no_score']:,} with no score)" * bool(report["no_score"])
    version = f" of version {report['version']!r}" if "version" in report else ""
    say(
        f"Evaluated {counted(report['evaluated_now'], 'candidate')}{no_score}; "
        f"{report['name']!r} holds {counted(report['evaluated'], 'result')}{version}."
    )
    if best := report["best"]:
        action = json_module.dumps(best["action"], ensure_ascii=False)
        say(f"Best ({report['goal']}): {best['score']} for {action if len(action) <= 500 else action[:500] + '...'}")
    for failing in report.get("failing_slots", ()):
        say(
            f"Slot {failing['slot']} failed {counted(failing['failures'], 'candidate')} in a row while other slots "
            f"worked. Check what REPLAYDB_SLOT={failing['slot']} selects, such as a GPU."
        )
