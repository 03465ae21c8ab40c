"""Vectors kept as codes, and the search for neighbours."""
