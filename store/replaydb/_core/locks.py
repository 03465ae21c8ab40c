"""The lock for code that runs in a user's main thread, where a signal handler may raise at any point."""

import sys
import threading
from typing import TYPE_CHECKING

if TYPE_CHECKING or sys.version_info[:2] != (3, 14):
    ClientLock = threading.RLock
else:

    class ClientLock(type(threading.RLock())):
        """Python 3.14 handles signals after any call to C, so also between a lock's `__enter__` and its block.

        An exception there would leave the lock held. Reading a property is no such call.
        """

        _acquired = property(type(threading.RLock()).acquire)

        def __enter__(self) -> bool:
            return self._acquired
