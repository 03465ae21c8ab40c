"""Finds the parts of a transition among a file's columns, and where its episodes end."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from msgspec.structs import replace

from replaydb._core.arrays import Array
from replaydb._core.errors import InvalidInput
from replaydb._core.rows.fields import Spec
from replaydb._files.chunk import Chunk, FieldPath, distinct, joined, listed
from replaydb._files.limits import CHUNK_BYTES
from replaydb._files.source import Source
from replaydb._files.steps.names import NAMES, plain, role_of

# Before a field's path, it names the value that the field had before the step. No file has such a name.
EARLIER = "\0earlier"
EPISODE, STEP, REWARD = ("episode",), ("step",), ("reward",)
TERMINATED, TRUNCATED = ("terminated",), ("truncated",)
_DONE, _END, _START, _KNOWN = ("\0done",), ("\0end",), ("\0start",), ("\0known",)

# Where the column of each role goes. The store's `obs` is the observation that a step led to.
_PLACES = {
    "obs": (EARLIER, "obs"), "next_obs": ("obs",), "action": ("action",), "reward": REWARD, "step": STEP,
    "terminated": TERMINATED, "truncated": TRUNCATED, "episode": EPISODE, "done": _DONE, "end": _END, "start": _START,
}  # fmt: skip
_FLAGS: dict[FieldPath, str] = {
    TERMINATED: "terminated",
    TRUNCATED: "truncated",
    _DONE: "done",
    _END: "an end",
    _START: "a start",
}
_TAKEN = {"obs", "action", "reward", "terminated", "truncated", "episode", "step"}


class Transitions:
    """Iterate for chunks that have `fields`, both flags, and the earlier observation.

    They have EPISODE and STEP if the file does. `notes` is complete once the last has been read.
    """

    def __init__(self, source: Source, ends: str | None = None) -> None:
        """`ends` is the user's word that the file marks every end, and on those of which it does not say the kind."""
        self.notes: list[str] = []
        self._source, self._ends = source, ends
        paths = {column: self._nested(column.path) for column in source.columns}
        self._roles = self._find_roles(list(dict.fromkeys(path[0] for path in paths.values())))
        self._has_next = "next_obs" in self._roles
        self._columns = self._placed(paths)
        specs = {spec.path: spec for _, spec in self._columns}
        for column, spec in self._columns:
            if spec.path[:1] in (REWARD, STEP, *_FLAGS) or (spec.path[:1] == EPISODE and spec.dtype != "text"):
                self._check_single_number(column, spec)
        self.observed = [path[1:] for path in specs if path[:2] == (EARLIER, "obs")]
        for path in {*self.observed, *(path for path in specs if path[0] == "obs")}:
            specs[path] = self._observation(path, specs.get((EARLIER, *path)), specs.get(path))
        specs[REWARD] = Spec(REWARD, "float32" if specs[REWARD].dtype == "float32" else "float64")
        self.fields = [spec for path, spec in specs.items() if path[:1] not in ((EARLIER,), EPISODE, STEP, *_FLAGS)]
        self._check_marks()

    def _find_roles(self, given: list[str]) -> dict[str, str]:
        """The name that the file has for each role."""
        source, roles = self._source, {}
        for role, names in NAMES.items():
            ranks = {plain(name): rank for rank, name in enumerate(names)}
            if found := [name for name in given if role_of(name) == role]:
                roles[role] = min(found, key=lambda name: (ranks[plain(name)], name not in names))
        if missing := [NAMES[role][:2] for role in ("obs", "action", "reward") if role not in roles]:
            raise InvalidInput(
                f"{source.label} lacks {', and '.join(' or '.join(map(repr, names)) for names in missing)}, which an "
                f"episode set needs. Its columns are {listed(column.name for column in source.columns)}."
            )
        if "next_obs" in roles and plain(roles["next_obs"]).startswith("nextstate") != roles["obs"].lower().startswith(
            "state"
        ):
            del roles["next_obs"]  # it follows something else
        if source.episode_column:
            roles["episode"] = source.episode_column[0]
        if plain(roles["obs"]) != "obs":  # other layouts count steps in other ways
            roles.pop("step", None)
        if roles.keys() >= {"next_obs", "terminated", "truncated"} and not source.next_may_hide_ends:
            return {role: name for role, name in roles.items() if role not in ("done", "end", "start")}
        return roles

    def _placed(self, paths: dict[Spec, FieldPath]) -> list[tuple[Spec, Spec]]:
        """Each of the file's columns, and the same under its name here. A mark that says more is a field too."""
        given = [path[0] for path in paths.values()]
        places = {name: [_PLACES[role]] for role, name in self._roles.items()}
        for role in "episode", *["done"] * bool(self._source.episode_column):
            if (name := self._roles.get(role)) and plain(name) != "episode":
                places[name].append((name,))
        for name in _TAKEN.intersection(given) - places.keys():
            places[name] = [tuple(distinct([name], [*_TAKEN, *given]))]
            self.notes.append(f"column {name!r} is stored as {places[name][0][0]!r}, since the store uses that name")
        return [
            (column, replace(column, path=(*place, *path[1:])))
            for column, path in paths.items()
            for place in places.get(path[0], [path[:1]])
        ]

    def _nested(self, path: FieldPath) -> FieldPath:
        """A table joins nested names with dots, and an npz file with slashes."""
        if self._source.untyped or (self._source.format == "npz" and not self._source.origin):
            keys = path[0].split("." if self._source.untyped else "/")
            if role_of(keys[0]) in ("obs", "next_obs", "action"):
                return (*keys, *path[1:])
        return path

    def _check_marks(self) -> None:
        """Refuse a file that may have ends which it does not mark, or that does not say what its ends are."""
        roles, label = self._roles, self._source.label
        as_buffer = "To keep its rows as they are, in a buffer, pass --no-episodes."
        if plain(roles.get("terminated", "")) == "isterminal" and not self._has_next:
            raise InvalidInput(
                f"{label} has 'is_terminal', which marks an observation and not a step, and tools differ on the row "
                f"that such a step's reward is in. Save it with 'next_obs' and 'terminated'. {as_buffer}"
            )
        if self._ends:
            return
        shows_jumps = self._has_next and not self._source.next_may_hide_ends
        marks_all = roles.keys() & {"done", "end", "start", "episode"} or roles.keys() >= {"terminated", "truncated"}
        if not (shows_jumps or marks_all):
            raise InvalidInput(
                f"{label} may have episodes whose ends it does not mark, as at a time limit, and then a step would "
                "lead into the next episode. Add 'timeouts' beside 'terminals', an 'episode' column or the next "
                f"observations. If no end is unmarked, pass --ends terminated or --ends truncated. {as_buffer}"
            )
        if not roles.keys() & {"terminated", "truncated", "done"}:
            raise InvalidInput(
                f"{label} does not say whether its episodes reached a terminal state or were cut off, which decides "
                f"whether a learner bootstraps there. Pass --ends terminated or --ends truncated. {as_buffer}"
            )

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
        causes = (self._source.non_numbers.get(c.path) for c, spec in self._columns if spec in (before, after))
        raise InvalidInput(
            f"{self._source.label}: an observation and the next must be alike, but {'.'.join(path)!r} is {was} "
            f"before a step and {becomes} after it{''.join(f'; {cause}' for cause in causes if cause)}."
        )

    def __iter__(self) -> Iterator[Chunk]:
        self._left: set[Any] = set()  # episodes that another has followed, although no flag ended them
        self._seen = self._lost = self._repeated = 0
        yield from filter(len, _looking_ahead(_looking_ahead(self._read(), self._marked), self._completed))
        cause = "the file does not say where they led, so"
        if self._repeated:
            self.notes.append(f"{cause} {self._repeated:,} terminal steps repeat their own observation as next_obs")
        if self._lost:
            self.notes.append(
                f"{cause} {self._lost:,} steps at a timeout or the file's end make no transition; "
                "each gives only its observation, as the final one of its episode"
            )

    def _read(self) -> Iterator[Chunk]:
        dtypes = {field.path: field.dtype for field in self.fields if not field.holds_objects}
        start = 0
        for given in self._source.chunks():
            chunk = Chunk({})
            for column, spec in self._columns:
                values = given.columns[column.path]
                if dtype := dtypes.get(spec.path[1:] if spec.path[0] == EARLIER else spec.path):
                    values = values.astype(dtype, copy=False)
                chunk.put(spec.path, values, given.present.get(column.path))
            for path in (REWARD, EPISODE, STEP, *_FLAGS):
                if path in chunk.columns:
                    chunk.columns[path] = chunk.columns[path].reshape(-1)
            self._check_complete(chunk, start)
            for flag in _FLAGS:
                chunk.columns[flag] = self._flags(chunk, flag, start)
                chunk.present.pop(flag, None)
            start += len(chunk)
            yield from chunk.split(CHUNK_BYTES // 4)  # each later stage holds a copy

    def _check_complete(self, chunk: Chunk, start: int) -> None:
        parts = {"observation": (EARLIER, "obs"), "next observation": ("obs",), "action": ("action",)}
        if self._source.next_may_hide_ends:
            del parts["next observation"]  # it is missing at the ends
        for name, root in (parts | {"reward": REWARD, "episode": EPISODE, "step": STEP}).items():
            flags = [chunk.has(path) for path in chunk.columns if path[: len(root)] == root]
            if flags and not (complete := np.logical_or.reduce(flags)).all():
                raise self._bad_row(start + int(complete.argmin()), f"has no {name}")

    def _flags(self, chunk: Chunk, path: FieldPath, start: int) -> Array:
        """An empty cell is false, unless the column has another way to say that."""
        values = np.where(chunk.has(path), chunk.columns.get(path, False), False)
        flags: Array = values.astype(bool)
        if (odd := np.flatnonzero(values != flags)).size:
            raise self._bad_row(
                start + int(odd[0]), f"has {values[odd[0]]} for whether it is {_FLAGS[path]}, not 0 or 1"
            )
        if path in chunk.present and not flags[chunk.present[path]].all():
            raise self._bad_row(start + int(chunk.present[path].argmin()), f"does not say whether it is {_FLAGS[path]}")
        return flags

    def _bad_row(self, row: int, problem: str) -> InvalidInput:
        return InvalidInput(f"{self._source.label}: {self._source.locate(row)} {problem}; correct it or remove it.")

    def _marked(self, chunk: Chunk, count: int) -> Chunk:
        """The first `count` rows, with the two flags for all of the file's marks, and any next observation."""
        steps, roles, columns = chunk.take(slice(count)), self._roles, chunk.columns
        below = np.minimum(np.arange(1, count + 1), len(chunk) - 1)
        is_last = below == np.arange(count)
        terminated, truncated, done = (steps.columns[flag] for flag in (TERMINATED, TRUNCATED, _DONE))
        grouped = bool(self._source.episode_column)  # in robomimic, `dones` stays true once the task is solved
        ends = steps.columns[_END] | (columns[_START][below] & ~is_last) | (done & (not grouped))
        if EPISODE in columns and (grouped or self._ends or not self._has_next or self._source.next_may_hide_ends):
            changes = steps.columns[EPISODE] != columns[EPISODE][below]
            self._check_together(steps.columns[EPISODE], changes & ~(terminated | truncated | ends))
            ends |= changes
        if STEP in columns and not self._has_next:
            advance = columns[STEP][below].astype(np.int64) - steps.columns[STEP].astype(np.int64)
            ends |= (advance <= 0) & ~is_last
            if (jumps := np.flatnonzero((advance > 1) & ~(ends | terminated | truncated))).size:
                raise self._bad_row(self._seen + int(jumps[0]) + 1, "has a step that does not follow the one above")
        says_kind = bool(roles.keys() & {"terminated", "truncated", "done"})
        ends |= is_last & (grouped or not says_kind)
        if "terminated" not in roles:
            terminal = done if "done" in roles else says_kind or self._ends == "terminated"
            terminated = ends & terminal & ~truncated & (self._ends != "truncated")
        steps.columns[TERMINATED], steps.columns[TRUNCATED] = terminated, truncated | (ends & ~terminated)
        if self._has_next:
            steps.columns[_KNOWN] = np.logical_or.reduce([steps.has(path) for path in self.observed])
        else:
            steps.columns[_KNOWN] = ~(terminated | steps.columns[TRUNCATED] | is_last)
            for path in self.observed:
                steps.put(path, columns[EARLIER, *path][below], chunk.has((EARLIER, *path))[below])
        self._seen += count
        return steps

    def _check_together(self, episodes: Array, left: Array) -> None:
        """Each row is compared with the one below, which needs an episode's rows to lie together."""
        for row in sorted({0, *(np.flatnonzero(episodes[1:] != episodes[:-1]) + 1), *np.flatnonzero(left)}):
            if row < len(episodes) and episodes[row] in self._left:
                raise InvalidInput(
                    f"{self._source.label}: {self._source.locate(self._seen + int(row))} goes back to an earlier "
                    "episode. Sort the rows by episode, or give each its next observation and 'terminated'."
                )
            if row < len(episodes) and left[row]:
                self._left.add(episodes[row])

    def _completed(self, chunk: Chunk, count: int) -> Chunk:
        """Those of the first `count` rows whose next observation is known or, after a terminal state, unused."""
        known, terminated, truncated = (chunk.columns[flag] for flag in (_KNOWN, TERMINATED, TRUNCATED))
        if known.all():
            return chunk.take(slice(count))
        rows = np.flatnonzero((known | terminated)[:count])
        steps, own = chunk.take(rows), ~known[rows]
        steps.columns[TRUNCATED] |= np.append(truncated & ~known & ~terminated, False)[rows + 1] & ~terminated[rows]
        for path in self.observed:
            values, present = steps.columns[path], steps.has(path)
            values[own], present[own] = steps.columns[EARLIER, *path][own], steps.has((EARLIER, *path))[own]
            steps.present.pop(path, None)
            steps.put(path, values, present)
        self._lost, self._repeated = self._lost + count - len(rows), self._repeated + int(own.sum())
        return steps


def _looking_ahead(chunks: Iterator[Chunk], finish: Callable[[Chunk, int], Chunk]) -> Iterator[Chunk]:
    """`finish` gets a chunk, and how many rows to deal with: all but the last, until that is the file's last."""
    last: list[Chunk] = []
    for chunk in filter(len, chunks):
        chunk = joined([*last, chunk])
        last = [chunk.take(np.array([len(chunk) - 1]))]
        yield finish(chunk, len(chunk) - 1)
    for chunk in last:
        yield finish(chunk, 1)
