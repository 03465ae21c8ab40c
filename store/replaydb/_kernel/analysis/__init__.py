"""SQL over stores that this process does not own, in a DuckDB of its own that writes to none of them."""
