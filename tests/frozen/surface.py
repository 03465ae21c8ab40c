"""Lists the public surface, one promise a line. Run it to rewrite surface.txt after adding to the surface."""

import importlib
import inspect
import tempfile
from pathlib import Path

import numpy as np
import typer

import replaydb
from replaydb._features.studies.messages import CreateStudy
from replaydb._tools.cli.app import app

LIST = Path(__file__).with_suffix(".txt")
RELEASES = sorted(LIST.parent.glob("surface_*.txt"))  # never rewritten
# Calls whose signatures have changed on purpose. Each has its step in docs/changelog.md.
CHANGED = {
    "replaydb:Store.buffer",
    "replaydb:Store.search",
    "replaydb:Store.episodes",
    "replaydb:Episodes.add_episode",
    "replaydb:Episodes.sample",
    "replaydb:Episodes.sequences",
    "replaydb.gym:MemoryBounded",
    "replaydb.sb3:ReplayBuffer",
}
# Each public module, and what it needs beyond the core's dependencies.
MODULES = {
    "replaydb": None,
    "replaydb.stages": None,
    "replaydb.tracker": None,
    "replaydb.gym": "gymnasium",
    "replaydb.sb3": "stable_baselines3",
    "replaydb.torch": "torch",
    "replaydb.torchrl": "torchrl",
    "replaydb.ray": "ray",
    "replaydb.minari": "minari",
    "replaydb.optuna": "optuna",
}
_PUBLIC_DUNDERS = {"__call__", "__contains__", "__enter__", "__getitem__", "__iter__", "__len__", "__setitem__"}
NOT_BUILT_BY_USERS = {
    "Batch",
    "Buffer",
    "Connection",
    "EpisodeWriter",
    "Episodes",
    "Job",
    "Lease",
    "Repair",
    "Search",
    "State",
    "Store",
    "VectorWriter",
}


def _signature(function):
    signature = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"]
    return str(inspect.Signature(bare)).replace("Ellipsis", "...")


def _members(cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("replaydb")]
    for name in sorted({name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}):
        if name == "__init__" and cls.__name__ not in NOT_BUILT_BY_USERS:
            yield _signature(cls.__init__)
        elif not name.startswith("_") or name in _PUBLIC_DUNDERS:
            member = getattr(cls, name, None)
            yield f".{name}" + (_signature(member) if inspect.isroutine(member) else "")


def of_module(name):
    module = importlib.import_module(name)
    for export in sorted(module.__all__):
        value = getattr(module, export)
        if isinstance(value, type) and issubclass(value, Exception):
            yield f"{name}:{export} < {', '.join(base.__name__ for base in value.__bases__)}"
        elif isinstance(value, type):
            yield from (f"{name}:{export}{member}" for member in ["", *_members(value)])
        else:
            yield f"{name}:{export}{_signature(value) if callable(value) else f' = {value!r}'}"


def of_commands():
    for name, command in sorted(typer.main.get_command(app).commands.items()):
        arguments = [p.name for p in command.params if p.param_type_name == "argument"]
        yield f"command:{' '.join([name, *arguments])}"
        options = (p for p in command.params if p.param_type_name == "option")
        yield from (f"command:{name} {flag}" for p in options for flag in sorted(p.opts + p.secondary_opts))


def of_sql(folder):
    with replaydb.open(Path(folder) / "store.duckdb", in_process=True) as db:
        db.buffer("a_buffer", embedding="v").add({"v": np.ones(2, "float32")})
        db.search("a_search")
        db._connection.call(CreateStudy("a_study", 0, ["min"]))
        writer = db.episodes("an_episode_set").writer()
        writer.reset(0.0)
        writer.step(0, 0.0, 0.0)
        columns = db.sql(
            "SELECT schema_name, table_name, column_name, data_type FROM duckdb_columns() "
            "WHERE database_name = current_database() AND schema_name IN ('main', 'meta', 'history') ORDER BY ALL"
        )
    return ["sql:{}.{}.{} {}".format(*row.values()) for row in columns.to_pylist()]


def pinned(prefix):
    return [line for line in LIST.read_text().splitlines() if line.startswith(prefix + ":")]


def lost(earlier, current):
    """The promises of an earlier list that the current one does not keep."""
    calls = {line.partition("(")[0]: line for line in current if "(" in line}
    changed = [(line, calls.get(line.partition("(")[0])) for line in earlier if line not in current]
    return [
        line for line, now in changed if not ("(" in line and now and _extends(_parameters(now), _parameters(line)))
    ]


def _parameters(line):
    return inspect.signature(eval(f"lambda {line.partition('(')[2][:-1]}: None")).parameters


def _extends(now, before):
    """Each parameter keeps its name, place and default, though it may gain one. New ones are keyword-only options."""
    positional = [[name for name, p in each.items() if p.kind != p.KEYWORD_ONLY] for each in (before, now)]
    kept = (
        name in now and p.kind == now[name].kind and p.default in (p.empty, now[name].default)
        for name, p in before.items()
    )
    optional = (p.default is not p.empty for name, p in now.items() if name not in before)
    return positional[0] == positional[1] and all(kept) and all(optional)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        lines = [line for module in MODULES for line in of_module(module)] + [*of_commands(), *of_sql(scratch)]
    LIST.write_text("\n".join(lines) + "\n")
