"""A search: a buffer with a ledger, claims and a queue."""
