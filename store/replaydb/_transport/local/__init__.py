"""A file on this host: starting its owner, and being it."""
