"""Keeps pandas out of an owner. pyarrow imports it if it can: 75 MB and 0.4 s for nothing."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType


class _Refuser:
    """Fails the import before a module exists, since another thread would find even a failing one in sys.modules."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name == "pandas" else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        raise ModuleNotFoundError("The owner does without pandas.", name="pandas")

    def exec_module(self, module: ModuleType) -> None:
        """Never reached, but a loader must have it."""


def refuse_pandas() -> None:
    sys.meta_path.insert(0, _Refuser())
