"""A room for each feature: its handle, its messages, how shards answer them, and its part of the engine."""
