"""Choosing rows: to sample, to rank and to evict."""
