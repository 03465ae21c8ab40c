"""Serving an engine to clients in other processes."""
