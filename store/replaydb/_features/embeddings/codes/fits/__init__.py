"""Fits: codes that spend their bits where a collection's vectors vary. docs/contributing/codes.md gives the method
