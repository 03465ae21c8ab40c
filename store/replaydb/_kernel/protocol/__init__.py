"""The one request interface between handles and an engine, wherever the engine runs.

A Write changes the live state at once and commits within a second. Writes are numbered per client, so
sending one again does nothing. A Request is safe to repeat as it is, or carries a ticket. Arrays travel as raw
little-endian bytes: ids as int64, and scores, weights and priorities as float64.
"""

from replaydb._kernel.protocol.base import *
from replaydb._kernel.protocol.collections import *
from replaydb._kernel.protocol.envelope import *
from replaydb._kernel.protocol.rows import *
from replaydb._kernel.protocol.store import *
