"""Finds the parts of a transition among a file's columns, under an export's names or D4RL's."""

from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from replaydb._core.arrays import Array
from replaydb._core.rows.fields import Spec
from replaydb._errors import InvalidInput
from replaydb._files.chunk import Chunk, FieldPath, distinct, joined, listed, loose
from replaydb._files.source import Source

# Before a field's path, it names the value that the field had before the step. No file has such a name.
EARLIER = "\0earlier"
EPISODE, STEP, REWARD = ("episode",), ("step",), ("reward",)
TERMINATED, TRUNCATED = ("terminated",), ("truncated",)

# What each column is called here. The store's `obs` is the observation that a step led to.
_EXPORT = {
    "obs": (EARLIER, "obs"), "next_obs": ("obs",), "action": ("action",), "reward": REWARD,
    "terminated": TERMINATED, "truncated": TRUNCATED, "episode": EPISODE, "step": STEP,
}  # fmt: skip
_D4RL = {
    "observations": (EARLIER, "obs"), "next_observations": ("obs",), "actions": ("action",), "rewards": REWARD,
    "terminals": TERMINATED, "timeouts": TRUNCATED,
}  # fmt: skip
_EXPORT_NEEDS = ("obs", "next_obs", "action", "reward", "terminated")
_D4RL_NEEDS = ("observations", "actions", "rewards", "terminals")
_TAKEN = {"obs", "action", "reward", "terminated", "truncated", "episode", "step"}


class Transitions:
    """Iterate for chunks that have `fields`, both flags, and the earlier observation.

    They have EPISODE and STEP if the file does. `notes` is complete once the last has been read.
    """

    def __init__(self, source: Source) -> None:
        self.notes: list[str] = []
        self._source = source
        self._columns = self._renamed()
        specs = {spec.path: spec for spec in self._columns.values()}
        for column, spec in self._columns.items():
            if spec.path[0] in _TAKEN - {"obs", "action"}:
                self._check_single_number(column, spec)
        self.observed = [path[1:] for path in specs if path[:2] == (EARLIER, "obs")]
        self._has_next = any(path[0] == "obs" for path in specs)
        for path in {*self.observed, *(path for path in specs if path[0] == "obs")}:
            specs[path] = self._observation(path, specs.get((EARLIER, *path)), specs.get(path))
        specs[REWARD] = Spec(REWARD, "float32" if specs[REWARD].dtype == "float32" else "float64")
        own = (EARLIER, *EPISODE, *STEP, *TERMINATED, *TRUNCATED)
        self.fields = [spec for path, spec in specs.items() if path[0] not in own]
        if TRUNCATED not in specs and not self._has_next:
            self.notes.append("the file has no 'timeouts', so episodes end only at 'terminals'")

    def _renamed(self) -> dict[Spec, Spec]:
        """Each of the file's columns, and the same under its name here."""
        source = self._source
        paths = {column: self._nested(column.path) for column in source.columns}
        roots = {loose(path[0]) for path in paths.values()}
        names, needs = (
            (_D4RL, _D4RL_NEEDS) if "observations" in roots and "obs" not in roots else (_EXPORT, _EXPORT_NEEDS)
        )
        if missing := [name for name in needs if name not in roots]:
            raise InvalidInput(
                f"{source.label} lacks {listed(missing)}. An episode set is filled from the columns "
                f"{', '.join(_EXPORT_NEEDS)}, as an export has them, or from D4RL's {', '.join(_D4RL_NEEDS)}. "
                + "".join(f"Note: {note}. " for note in source.notes if any(repr(name) in note for name in missing))
                + f"Its columns are {listed(column.name for column in source.columns)}."
            )
        given = list(dict.fromkeys(path[0] for path in paths.values()))
        places: dict[str, FieldPath] = {}
        for name in sorted(given, key=lambda name: name not in names):  # an exact name comes first
            if (place := names.get(loose(name))) and place not in places.values():
                places[name] = place
            elif name in _TAKEN:
                places[name] = tuple(distinct([name], [*_TAKEN, *given]))
                self.notes.append(f"column {name!r} is stored as {places[name][0]!r}, since the store uses that name")
        return {
            column: replace(column, path=(*places.get(path[0], path[:1]), *path[1:])) for column, path in paths.items()
        }

    def _nested(self, path: FieldPath) -> FieldPath:
        """CSV joins nested names with dots."""
        keys = tuple(path[0].split("."))
        return keys if self._source.format in ("csv", "tsv") and keys[0] in ("obs", "next_obs", "action") else path

    def _check_single_number(self, column: Spec, spec: Spec) -> None:
        if spec.holds_objects or spec.elements != 1 or spec.path[1:]:
            found = self._source.non_numbers.get(column.path, f"it is {column.describe()}")
            raise InvalidInput(
                f"{self._source.label}: column {column.name!r} must hold one number or flag a row, but {found}."
            )

    def _observation(self, path: FieldPath, before: Spec | None, after: Spec | None) -> Spec:
        """One field holds an observation both before a step and after it."""
        if before and not self._has_next:
            return replace(before, path=path)
        if before and after and before.shape == after.shape:
            if before.dtype == after.dtype:
                return after
            if not before.holds_objects and not after.holds_objects:
                return replace(after, dtype=np.result_type(before.dtype, after.dtype).name)
        was, becomes = (spec.describe() if spec else "missing" for spec in (before, after))
        causes = (self._source.non_numbers.get(c.path) for c, spec in self._columns.items() if spec in (before, after))
        raise InvalidInput(
            f"{self._source.label}: an observation and the next must be alike, but {'.'.join(path)!r} is {was} "
            f"before a step and {becomes} after it{''.join(f'; {cause}' for cause in causes if cause)}."
        )

    def __iter__(self) -> Iterator[Chunk]:
        chunks = self._read() if self._has_next else self._looking_ahead(self._read())
        return filter(len, chunks)

    def _read(self) -> Iterator[Chunk]:
        dtypes = {field.path: field.dtype for field in self.fields if not field.holds_objects}
        start = 0
        for given in self._source.chunks():
            chunk = Chunk({})
            for column, spec in self._columns.items():
                values = given.columns[column.path]
                if dtype := dtypes.get(spec.path[1:] if spec.path[0] == EARLIER else spec.path):
                    values = values.astype(dtype, copy=False)
                chunk.put(spec.path, values, given.present.get(column.path))
            for path in (REWARD, EPISODE, STEP, TERMINATED, TRUNCATED):
                if path in chunk.columns:
                    chunk.columns[path] = chunk.columns[path].reshape(-1)
            self._check_complete(chunk, start)
            for flag in TERMINATED, TRUNCATED:
                chunk.columns[flag] = self._flags(chunk, flag, start)
                chunk.present.pop(flag, None)
            start += len(chunk)
            yield chunk

    def _check_complete(self, chunk: Chunk, start: int) -> None:
        parts = {"observation": (EARLIER, "obs"), "next observation": ("obs",), "action": ("action",)}
        for name, root in (parts | {"reward": REWARD, "episode": EPISODE, "step": STEP}).items():
            flags = [chunk.has(path) for path in chunk.columns if path[: len(root)] == root]
            if flags and not (complete := np.logical_or.reduce(flags)).all():
                raise self._bad_row(start + int(complete.argmin()), f"has no {name}")

    def _flags(self, chunk: Chunk, path: FieldPath, start: int) -> Array:
        """An empty cell is false."""
        values = np.where(chunk.has(path), chunk.columns.get(path, False), False)
        flags: Array = values.astype(bool)
        if (odd := np.flatnonzero(values != flags)).size:
            raise self._bad_row(start + int(odd[0]), f"has {values[odd[0]]} for whether it is {path[0]}, not 0 or 1")
        return flags

    def _bad_row(self, row: int, problem: str) -> InvalidInput:
        return InvalidInput(f"{self._source.label}: {self._source.locate(row)} {problem}; correct it or remove it.")

    def _looking_ahead(self, chunks: Iterator[Chunk]) -> Iterator[Chunk]:
        """Take each step's next observation from the row below, where that is of the same episode."""
        last: list[Chunk] = []
        lost = terminal = 0
        for chunk in chunks:
            terminal += int(chunk.columns[TERMINATED].sum())
            chunk = joined([*last, chunk])
            last = [chunk.take(np.array([len(chunk) - 1]))]
            steps = self._completed(chunk, len(chunk) - 1)
            lost += len(chunk) - 1 - len(steps)
            yield steps
        for chunk in last:
            steps = self._completed(chunk, 1)
            lost += 1 - len(steps)
            yield steps
        cause = "the file has no 'next_observations', so"
        if terminal:
            self.notes.append(f"{cause} {terminal:,} terminal steps repeat their own observation as next_obs")
        if lost:
            self.notes.append(
                f"{cause} {lost:,} steps at a timeout or the file's end lead nowhere; "
                "each gives only its observation, as the final one of its episode"
            )

    def _completed(self, chunk: Chunk, count: int) -> Chunk:
        """Those of the first `count` rows whose next observation is known or, after a terminal state, unused."""
        terminated = chunk.columns[TERMINATED]
        timed_out = chunk.columns[TRUNCATED] & ~terminated
        rows = np.arange(count)
        rows = rows[terminated[rows] | (~timed_out[rows] & (rows + 1 < len(chunk)))]
        below = rows + ~terminated[rows]
        steps = chunk.take(rows)
        steps.columns[TRUNCATED] |= timed_out[below]
        for path in self.observed:
            steps.put(path, chunk.columns[EARLIER, *path][below], chunk.has((EARLIER, *path))[below])
        return steps
