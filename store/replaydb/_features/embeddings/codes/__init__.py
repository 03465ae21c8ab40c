"""Packed embedding codes and the search over them. docs/codes.md gives the method and the format."""
