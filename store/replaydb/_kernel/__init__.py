"""The engine, which knows no kind of collection. Only `protocol` and what it imports are light enough for clients."""
