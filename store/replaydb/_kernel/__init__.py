"""The engine, which knows no kind of collection. Only `messages` and what it imports are light enough for clients."""
