"""Users' SQL."""
