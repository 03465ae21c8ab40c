"""Which field each column of a file becomes, and packing the file's rows into those fields."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from replaydb._core.errors import InvalidInput
from replaydb._core.rows import json_values
from replaydb._core.rows.fields import SYSTEM_COLUMNS, Path, Spec, merge
from replaydb._core.rows.layout import Layout, Rows
from replaydb._core.rows.packing import Packer
from replaydb._core.settings import DERIVED_COLUMNS, OWN_FIELDS, KindName, Settings
from replaydb._features.episodes.step_fields import compressed_if_image
from replaydb._files.chunk import Chunk, distinct, listed, loose, shown
from replaydb._files.source import Source


def reserved_names(kind: KindName) -> set[str]:
    own = {spec.path[0] for spec in OWN_FIELDS[kind]}
    return {*SYSTEM_COLUMNS, *own, *DERIVED_COLUMNS[kind]}


class FieldPlan:
    """`score` is a buffer's score column, which must become a plain number at the top level."""

    def __init__(
        self, source: Source, columns: Sequence[Spec], kind: KindName, settings: Settings, held: tuple[Spec, ...],
        score: Spec | None = None,
    ) -> None:  # fmt: skip
        self.notes: list[str] = []
        self._source, self._budget = source, settings.budget
        paths = {column: _usable(column.path) for column in columns}
        if score is not None:
            paths[score] = (".".join(paths[score]),)
        names = self._field_names([path[0] for path in paths.values()], reserved_names(kind), held)
        self.specs = {
            column.path: self._spec(column, (names[path[0]], *path[1:]), () if column == score else column.shape)
            for column, path in paths.items()
        }
        if kind == "episodes":
            self.specs = {path: compressed_if_image(spec) for path, spec in self.specs.items()}
        if settings.only is not None:
            ignored = [path for path, spec in self.specs.items() if spec.path[0] not in settings.only]
            self.specs = {path: spec for path, spec in self.specs.items() if path not in ignored}
            if not self.specs:
                raise InvalidInput(f"{source.label} has none of the fields that are kept: {listed(settings.only)}.")
            if ignored:
                self.notes.append(f"left out {listed(map('.'.join, ignored))}, as the buffer's only= asks")
        self._packer = Packer.of(Layout.of(merge(held, self.specs.values())))

    def _field_names(self, wanted: list[str], reserved: set[str], held: tuple[Spec, ...]) -> dict[str, str]:
        names = {name: name for name in wanted}
        stored = {spec.path[0] for spec in held} - reserved
        unmatched = {loose(name): name for name in sorted(stored - names.keys())}
        for name in names:
            if name in reserved:
                (names[name],) = distinct([name], {*reserved, *names, *names.values()})
                self.notes.append(f"column {name!r} is stored as {names[name]!r}, since the store uses that name")
            elif name not in stored and loose(name) in unmatched:
                names[name] = unmatched.pop(loose(name))
                self.notes.append(f"column {name!r} goes into the field {names[name]!r}")
        return names

    def _spec(self, column: Spec, path: Path, shape: tuple[int | None, ...]) -> Spec:
        origin = self._source.origin
        # Text does not tell 1 from 1.0, so the next file may bring fractions.
        is_text = self._source.untyped or self._source.format in ("json", "jsonl")
        widens = column.dtype == "int64" and not column.ragged and is_text
        dtype = "json" if origin and column.path in origin.json and column.dtype == "text" else column.dtype
        dtype = "bfloat16" if origin and column.path in origin.bfloat16 and dtype == "float32" else dtype
        return Spec(path, dtype, shape, bool(origin and column.path in origin.compressed), widens)

    def pack(self, chunk: Chunk, count: int, own: dict[Path, Any]) -> Rows:
        """The chunk as rows whose ids are still zero. `own` holds the columns that the store fills."""
        layout, columns, gaps = self._packer.layout, dict(own), {}
        for source_path, spec in self.specs.items():
            values, present = chunk.columns[source_path], chunk.has(source_path)
            if not present.any():
                continue
            if spec.path in layout.json_paths and spec.dtype in ("text", "json") and self._spells_json(source_path):
                columns[spec.path] = [
                    self._parsed(spec, v) if has else None for v, has in zip(values, present, strict=True)
                ]
            elif values.dtype == object or layout.specs[layout.number[spec.path]].variable:
                columns[spec.path] = [value if has else None for value, has in zip(values, present, strict=True)]
            else:
                columns[spec.path] = values if spec.shape else values.reshape(count)
                gaps[spec.path] = ~present
        try:
            rows = self._packer.pack_columns(columns, count)
        except InvalidInput as error:
            raise InvalidInput(f"{self._source.label} does not fit the fields already stored. {error}") from None
        for path, absent in gaps.items():
            values = rows.stored(path)
            values[absent] = 0
            rows.assign(path, values, absent)
        largest = layout.fixed_bytes + int(np.max(rows.variable_bytes(), initial=0))
        if largest > (self._budget or largest):
            raise InvalidInput(
                f"{self._source.label} has a row of {largest:,} bytes, which is larger than the whole budget, "
                f"{self._budget:,} bytes. Raise the budget."
            )
        return rows

    def _spells_json(self, path: Path) -> bool:
        """A JSON file's own strings are values, and all other text that goes to a JSON field spells one."""
        return path in self._source.json_paths or self._source.format not in ("json", "jsonl")

    def _parsed(self, spec: Spec, text: str) -> Any:
        try:
            return json_values.decode(text.encode())
        except (ValueError, RecursionError):
            name = self._source.label
            raise InvalidInput(f"Field {spec.name!r} holds JSON, but {name} has {shown(text)} for it.") from None


def _usable(path: Path) -> Path:
    return tuple(key.replace("\0", "_") or "unnamed" for key in path)
