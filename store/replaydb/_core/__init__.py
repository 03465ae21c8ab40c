"""What clients and the engine share. None of it imports DuckDB."""
