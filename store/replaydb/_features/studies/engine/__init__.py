"""An Optuna study: numbered trials, which are never merged or evicted."""
