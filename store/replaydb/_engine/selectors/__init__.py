"""Policies that choose rows: what to sample, what is best, and what to evict."""
