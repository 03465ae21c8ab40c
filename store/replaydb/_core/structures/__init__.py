"""Array-backed structures that the engine's indexes are made of."""
