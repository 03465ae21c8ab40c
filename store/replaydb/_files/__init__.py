"""Readers and writers of the files that users import and export."""
