"""The `replaydb` command. Each command parses, calls the library and prints."""

from replaydb._tools.cli import demo, inspect, maintenance, reports, run, serve, transfer  # noqa: F401  (they add commands)
from replaydb._tools.cli.app import main

__all__ = ["main"]
