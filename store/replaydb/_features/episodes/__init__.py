"""An episode set, its writers, and the shapes in which its steps are read."""
