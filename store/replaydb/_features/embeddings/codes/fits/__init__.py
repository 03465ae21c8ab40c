"""Fits: codes that spend their bits where a collection's own vectors vary. See docs/contributing/codes.md."""
