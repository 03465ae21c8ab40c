"""Logic that needs numpy alone and does no I/O."""
