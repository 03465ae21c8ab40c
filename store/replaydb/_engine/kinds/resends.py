"""Keeping an edit from overtaking the rows that it names, after an owner has been killed.

The rows that the last owner had applied and not committed come again from their writers, in no order between
clients. A deletion that arrived first would find nothing, and the row would then come back.
"""

import time

from replaydb import _protocol as p
from replaydb._core.arrays import from_bytes
from replaydb._engine.kinds.registry import Registry
from replaydb._engine.rows.context import Context
from replaydb._errors import Error

GRACE_SECONDS = 2.0  # a writer whose threads can run sends again within a tenth of this


class Resends:
    """It needs the engine's lock, and releases it while it waits."""

    def __init__(self, context: Context, registry: Registry, *, was_killed: bool) -> None:
        self.expected = was_killed
        self._context, self._registry = context, registry
        self._deadline = time.monotonic() + GRACE_SECONDS

    def waited_for(self, write: p.Write) -> bool:
        """Wait a while if the write names rows that may yet come, and say so. It is then to be looked at again."""
        left = self._deadline - time.monotonic()
        self.expected = left > 0
        if not (self.expected and self._names_missing_rows(write)):
            return False
        self._context.wait(left)
        return True

    def _names_missing_rows(self, write: p.Write) -> bool:
        if not isinstance(write, p.Update | p.Delete | p.SetPriorities):
            return False
        try:
            ids = from_bytes(write.rows.ids if isinstance(write, p.Update) else write.ids, "int64")
            return bool((self._registry.get(write.name).index.find_ids(ids) < 0).any())
        except Error:  # its handler will say why
            return False
