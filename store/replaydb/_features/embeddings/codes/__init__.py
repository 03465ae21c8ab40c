"""Packed embedding codes and the search over them. docs/contributing/codes.md gives the method and the format."""
