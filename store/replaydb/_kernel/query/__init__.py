"""Users' SQL: the guard, the parameters and the limits."""
