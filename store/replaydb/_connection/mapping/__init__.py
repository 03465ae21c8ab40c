"""Sampling from the cache of an engine on this host, through a read-only map of it."""
