"""numpy's npz archives."""
