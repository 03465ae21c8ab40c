"""A package, so that its servers stop when a worker goes on to other tests."""
