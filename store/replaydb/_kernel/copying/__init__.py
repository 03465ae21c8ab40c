"""Backup, compaction, repair and checks."""
