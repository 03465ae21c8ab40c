"""Searches: scored actions, their history, and the jobs that evaluate them."""
