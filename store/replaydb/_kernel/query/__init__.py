"""Users' SQL: the guard, the limits, and conditions."""
