"""The `replaydb` command. Each command parses, calls the library and prints."""

from replaydb._tools.cli.app import main

__all__ = ["main"]
