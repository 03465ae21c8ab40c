"""Minari's datasets, read and written through its own library."""

from replaydb._core.extras import needs_extra

with needs_extra("minari", "minari", "gymnasium", "h5py", "PIL", user="A Minari dataset"):
    import h5py  # noqa: F401
    import minari  # noqa: F401
    import PIL  # noqa: F401
