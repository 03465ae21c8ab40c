"""What reads and writes Optuna studies, apart from the storage itself. Only `stored` works without Optuna."""
