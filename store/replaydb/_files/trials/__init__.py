"""A file's rows as the trials of a search."""
