"""Only an owner has this folder on its path. pyarrow imports pandas if it can: 75 MB and 0.4 s for nothing."""

raise ModuleNotFoundError("The owner does without pandas.", name="pandas")
