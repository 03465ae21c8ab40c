"""A function for each kind of request that all collections, or the store as a whole, answer."""
