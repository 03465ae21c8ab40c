"""A collection's embedding field and its codes."""
