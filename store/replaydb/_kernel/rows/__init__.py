"""Sets of rows: an index, a cache and a table kept in step."""
