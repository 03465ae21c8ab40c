"""Readers and writers of the files that users import and export."""

from replaydb._files.chunk import Chunk, find_column
from replaydb._files.formats import open_source, write_chunks
from replaydb._files.formatting import csv_header, csv_lines, json_lines, plain_rows
from replaydb._files.origin import Origin
from replaydb._files.source import Source
from replaydb._files.trials.optuna import is_optuna, optuna_state
from replaydb._files.trials.records import TrialBatch, TrialRecords
from replaydb._files.trials.scores import score_column

__all__ = [
    "Chunk",
    "Origin",
    "Source",
    "TrialBatch",
    "TrialRecords",
    "csv_header",
    "csv_lines",
    "find_column",
    "is_optuna",
    "json_lines",
    "open_source",
    "optuna_state",
    "plain_rows",
    "score_column",
    "write_chunks",
]
