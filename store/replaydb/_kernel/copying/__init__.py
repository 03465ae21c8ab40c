"""Backing up, compacting, restoring, merging and importing a store."""
