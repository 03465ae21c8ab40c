"""Fields, and rows packed by them."""
