"""The DuckDB file: its connections, tables and views. Nothing here knows the live state."""
