"""Finding the features. The kernel and the shards' router import none by name: each registers itself with them."""

import functools
import importlib
import importlib.util
import pkgutil
from typing import Literal


@functools.cache
def load(side: Literal["engine", "shards"]) -> None:
    """Import that side of every feature that has one. It may be a module or a package of them."""
    features = importlib.import_module("replaydb._features")
    for feature in pkgutil.iter_modules(features.__path__, f"{features.__name__}."):
        if spec := importlib.util.find_spec(name := f"{feature.name}.{side}"):
            importlib.import_module(name)
            for module in pkgutil.iter_modules(spec.submodule_search_locations or [], f"{name}."):
                importlib.import_module(module.name)
