"""replaydb beside its peers, on the same work in one run. It prints Markdown.

    scripts/setup --group bench && .venv/bin/python scripts/bench.py [--quick] [SECTION ...]

Run it on an idle machine. Validation, LRU bookkeeping and commits are on throughout.
"""

import argparse
import importlib
import multiprocessing
import os
import platform
import tempfile
from importlib.metadata import version
from pathlib import Path
from unittest import mock

import psutil

from benchmarks.timing import Scale

# Each is a module in benchmarks/ with a function `run(folder, scale)`.
SECTIONS = [
    "buffers",
    "bulk",
    "episodes",
    "edits",
    "searches",
    "many_searches",
    "studies",
    "training",
    "torchrl_buffer",
    "growth",
    "remote",
    "nearest",
    "pong",
    "bounds",
]

ONE_THREAD = {f"{library}_NUM_THREADS": "1" for library in ("OMP", "OPENBLAS", "MKL", "RAYON")}


def run_section(section: str, options: argparse.Namespace) -> None:
    extra = {"vectors_file": options.vectors} if section == "nearest" else {}
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        importlib.import_module(f"benchmarks.{section}").run(Path(folder), Scale(100 if options.quick else 1), **extra)


def run_in_fresh_process(section: str, options: argparse.Namespace) -> bool:
    """So that no section inherits another's heap or threads. Returns whether it ended well."""
    process = multiprocessing.get_context("spawn").Process(target=run_section, args=(section, options))
    with mock.patch.dict(os.environ, ONE_THREAD if section == "nearest" else {}):  # libraries read these as they load
        process.start()
    process.join()
    return process.exitcode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="*", help=f"any of: {', '.join(SECTIONS)} (default: all)")
    parser.add_argument("--quick", action="store_true", help="a hundredth of the work, to try the script")
    parser.add_argument("--folder", help="where to write; it should be on the disk that you care about")
    parser.add_argument("--vectors", type=Path, help="a .npy matrix of embeddings, for the section nearest")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"there is no section {min(unknown)!r}")
    print(
        f"{psutil.cpu_count()} cores, {psutil.virtual_memory().total / 2**30:.0f} GiB, {platform.system()}, "
        f"Python {platform.python_version()}, DuckDB {version('duckdb')}, numpy {version('numpy')}"
    )
    failed = False
    for section in options.sections or SECTIONS:
        print(f"\n### {section.replace('_', ' ').capitalize()}\n", flush=True)
        failed |= not run_in_fresh_process(section, options)
    return int(failed)


if __name__ == "__main__":
    raise SystemExit(main())
