"""replaydb beside its peers, on the same work in one run. It prints Markdown.

    scripts/setup --group bench && .venv/bin/python scripts/bench.py [--quick] [--runs N] [SECTION ...]

Run it on an idle machine. Validation, LRU bookkeeping and commits are on throughout.
"""

import argparse
import importlib
import multiprocessing
import os
import pkgutil
import platform
import tempfile
from importlib.metadata import version
from multiprocessing.connection import Connection, wait
from pathlib import Path
from unittest import mock

import psutil

import benchmarks
from benchmarks.timing import Results, Scale, show_runs

# Each has a function `run(folder, scale)`.
SECTIONS = [module.name for module in pkgutil.iter_modules(benchmarks.__path__) if module.name != "timing"]

ONE_THREAD = {f"{library}_NUM_THREADS": "1" for library in ("OMP", "OPENBLAS", "MKL", "RAYON")}


def run_section(section: str, options: argparse.Namespace, report: Connection) -> None:
    extra = {"vectors_file": options.vectors} if section == "nearest" else {}
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        importlib.import_module(f"benchmarks.{section}").run(Path(folder), Scale(100 if options.quick else 1), **extra)
    report.send(Results.shown)


def run_in_fresh_process(section: str, options: argparse.Namespace) -> list[Results] | None:
    """So that no run inherits another's heap or threads. Returns what it showed, or None if it failed."""
    context = multiprocessing.get_context("spawn")
    reports, report = context.Pipe(duplex=False)
    process = context.Process(target=run_section, args=(section, options, report))
    with mock.patch.dict(os.environ, ONE_THREAD if section == "nearest" else {}):  # libraries read these as they load
        process.start()
    wait([reports, process.sentinel])
    shown = reports.recv() if reports.poll() else None
    process.join()
    return shown if process.exitcode == 0 else None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="*", help=f"any of: {', '.join(SECTIONS)} (default: all)")
    parser.add_argument("--quick", action="store_true", help="a hundredth of the work, to try the script")
    parser.add_argument("--runs", type=int, default=1, help="repeat each section in fresh processes, and give ranges")
    parser.add_argument("--folder", help="where to write; it should be on the disk that you care about")
    parser.add_argument("--vectors", type=Path, help="a .npy matrix of embeddings, for the section nearest")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"there is no section {min(unknown)!r}")
    if options.runs < 1:
        parser.error("--runs must be at least 1")
    print(
        f"{psutil.cpu_count()} cores, {psutil.virtual_memory().total / 2**30:.0f} GiB, {platform.system()}, "
        f"Python {platform.python_version()}, DuckDB {version('duckdb')}, numpy {version('numpy')}"
    )
    failed = False
    for section in options.sections or SECTIONS:
        title, runs = section.replace("_", " ").capitalize(), []
        for number in range(1, options.runs + 1):
            print(f"\n### {title}{f', run {number}' * (options.runs > 1)}\n", flush=True)
            shown = run_in_fresh_process(section, options)
            failed |= shown is None
            runs += shown or []
        if options.runs > 1 and runs:
            print(f"\n### {title}, over {options.runs} runs\n", flush=True)
            show_runs(runs)
    return int(failed)


if __name__ == "__main__":
    raise SystemExit(main())
