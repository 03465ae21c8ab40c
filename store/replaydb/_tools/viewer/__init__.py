"""`replaydb ui`: a read-only web viewer, whose pages are made on the server."""
