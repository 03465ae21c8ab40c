"""Rows that belong together, and the leases under which they are consumed exactly once."""
