"""Fits: codes that spend their bits where a collection's own vectors vary. docs/codes.md gives the method."""
