"""What `replaydb report` and `replaydb watch` show. Both only read, and count as no use of any row."""
