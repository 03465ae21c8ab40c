"""Store, the ways to open one, and the functions that work on whole stores."""
