"""The one request interface between handles and an engine, wherever the engine runs.

A Write changes the live state at once and commits within a second. Writes are numbered per client, so
sending one again does nothing. Every other Request is safe to repeat as it is. Arrays travel as raw
little-endian bytes: ids as int64, and scores, weights and priorities as float64.
"""

from replaydb._protocol.base import *
from replaydb._protocol.collections import *
from replaydb._protocol.edits import *
from replaydb._protocol.embeddings import *
from replaydb._protocol.envelope import *
from replaydb._protocol.episodes import *
from replaydb._protocol.leases import *
from replaydb._protocol.mapping import *
from replaydb._protocol.rows import *
from replaydb._protocol.searches import *
from replaydb._protocol.selections import *
from replaydb._protocol.store import *
from replaydb._protocol.studies import *
