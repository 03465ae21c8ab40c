"""One store over several engines: a router that handles use like any other connection."""
