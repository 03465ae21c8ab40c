"""The workloads of torture.py. Each module has `prepare(db)`, `ROLES`, `problems(db, notes)` and `summary(db)`."""
