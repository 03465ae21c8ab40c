"""Testing simple SQL conditions on rows in numpy, with the answers that DuckDB would give."""
