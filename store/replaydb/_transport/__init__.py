"""Ways to reach an engine, all behind one request interface."""
