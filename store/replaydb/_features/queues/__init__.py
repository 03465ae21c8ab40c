"""Groups, and the leases under which a buffer's rows are consumed."""
