"""Which rows a `where=` selects, without testing again those that have not changed."""
