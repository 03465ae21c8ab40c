"""The live state of each kind of collection, and the registry that loads them."""
