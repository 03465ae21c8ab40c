"""Work on files that nobody has open."""
