"""A buffer's handle, and the leases that it gives."""

from replaydb._handles.buffer.handle import Buffer
from replaydb._handles.buffer.lease import Lease

__all__ = ["Buffer", "Lease"]
