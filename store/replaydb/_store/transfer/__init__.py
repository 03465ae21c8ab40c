"""Import and export: moving rows between files and collections."""
