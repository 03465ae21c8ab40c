"""Reads the arrays of an HDF5 file a run of rows at a time, whether they lie flat or in a group for each episode."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np
from msgspec.structs import replace

from replaydb._core.arrays import Array, objects
from replaydb._core.errors import InvalidInput
from replaydb._core.extras import needs_extra
from replaydb._core.rows.fields import NUMERIC, Spec
from replaydb._files.arrays import ArrayTable, Reader, StoredArray, cannot_hold, run_lengths
from replaydb._files.chunk import Chunk, blank, distinct, joined, listed
from replaydb._files.limits import MAX_DEPTH, TOO_DEEP
from replaydb._files.source import Source
from replaydb._files.steps.names import role_of

with needs_extra("hdf5", "h5py", user="Reading an HDF5 file"):
    import h5py

_IN_GROUP = re.compile(r"(?P<group>(?:[^/]*/)??[^/]*?\d+)/(?P<array>.+)")  # robomimic's data/demo_0/actions
_NUMBERED = re.compile(r"(?P<array>[a-z]+)_(?P<group>\d+)")  # d3rlpy 2's actions_0
# What these layouts say of the whole file or of the policy, and not of the steps.
_D3RLPY_METADATA = {"version", "discrete_action", "create_mask", "mask_size", "columns", "num_episodes"}


class _Dataset(StoredArray):
    """It goes by name, since a file may have more arrays than should be open at once."""

    def __init__(self, file: Any, name: str, item: Any) -> None:
        self._file, self.name = file, name
        self.columns, self.rows, self.row_bytes = [], None, 0
        if item is None or item.external or item.is_virtual:
            self.flaw = "its data is in another file, or nowhere"
            return
        shape = item.shape
        is_text = h5py.check_string_dtype(item.dtype) and item.ndim <= 1
        if shape is None or (not is_text and (item.dtype.name not in NUMERIC or 0 in shape[1:])):
            self.flaw = f"no field can hold {item.dtype} of shape {shape}"
            return
        self.columns = [Spec(tuple(name.split("/")), "text" if is_text else item.dtype.name, shape[1:])]
        self.rows = shape[0] if shape else None
        self.row_bytes = len(item[()]) if is_text and not shape else item.dtype.itemsize

    def called(self, name: str) -> "_Dataset":
        self.columns = [replace(column, path=tuple(name.split("/"))) for column in self.columns]
        return self

    def open(self, resources: ExitStack) -> Reader:
        (column,), array, position = self.columns, self._file[self.name], 0

        def read(count: int) -> Chunk:
            nonlocal position
            rows = () if self.rows is None else slice(position, position := position + count)
            if column.numeric:
                return Chunk({column.path: np.ascontiguousarray(array[rows], column.dtype)})
            try:
                texts = array.asstr("utf-8")[rows]
            except UnicodeDecodeError:
                raise cannot_hold(self.name, "its text is not UTF-8") from None
            return Chunk({column.path: objects([texts] if self.rows is None else texts.tolist())})

        return read


class Hdf5Source(Source):
    """Groups become nested columns, unless each is an episode. Nothing is read from another file."""

    format = "hdf5"
    _damage = (OSError, KeyError, RuntimeError, TypeError, ValueError)

    def _survey(self) -> None:
        file = self._resources.enter_context(h5py.File(self.path, "r"))
        if "episode_0/rewards" in file and "episode_0/terminations" in file:
            raise InvalidInput(f"it is part of a Minari dataset; import the folder {self.path.parent} instead")
        arrays = {name: _Dataset(file, name, item) for name, item in self._walk(file, "", ())}
        self._constants: dict[str, dict[Spec, Any]] = defaultdict(dict)  # by group
        groups = self._episode_groups(arrays, "num_episodes" in file)
        roots = {name.partition("/")[0] for name in next(iter(groups.values()), arrays)}
        is_d4rl = roots >= {"observations", "actions", "rewards"} and bool(roots & {"terminals", "episode_terminals"})
        self.holds_episodes = set(map(role_of, roots)) >= {"obs", "action", "reward"} if groups else is_d4rl
        if self.holds_episodes or groups:
            self._drop_metadata(arrays)
        if groups:
            self._tables = self._grouped_tables(groups, arrays)
        else:
            self._tables = {"": ArrayTable(arrays)}
            self.next_may_hide_ends = self._tables[""].may_hide_ends
        self.rows = sum(table.rows for table in self._tables.values())
        self.notes += dict.fromkeys(note for table in self._tables.values() for note in table.notes())
        self.columns = self._common_columns()

    def _walk(self, group: Any, prefix: str, above: tuple[Any, ...]) -> Iterator[tuple[str, Any]]:
        """Each array under every name that it has, with None for a link out of the file."""
        if len(above) > MAX_DEPTH:
            raise InvalidInput(f"{prefix!r} {TOO_DEEP}")
        for key in group:
            if self._skips(name := prefix + key):
                continue
            link = group.get(key, getlink=True)
            item = group[key] if isinstance(link, h5py.HardLink) or _stays_inside(group, link) else None
            if isinstance(item, h5py.Group):
                if item not in (*above, group):
                    yield from self._walk(item, f"{name}/", (*above, group))
            elif not isinstance(item, h5py.Datatype):
                yield name, item

    def _episode_groups(self, arrays: dict[str, _Dataset], is_d3rlpy: bool) -> dict[str, dict[str, _Dataset]]:
        """If numbered groups each have actions, take their arrays out of `arrays`, in the groups' order."""
        matches = list(filter(None, map((_NUMBERED if is_d3rlpy else _IN_GROUP).fullmatch, arrays)))
        acting = {match["group"] for match in matches if role_of(match["array"].partition("/")[0]) == "action"}
        if any(re.search(r"(agent|player|robot|arm)_?\d+$", group) for group in acting):
            return {}  # these act side by side
        groups: dict[str, dict[str, _Dataset]] = {name: {} for name in sorted(acting, key=_naturally)}
        for match in matches:
            if match["group"] in groups:
                array = arrays.pop(match.string).called(match["array"])
                if self._skips(match["array"]):
                    continue
                if is_d3rlpy and match["array"] == "terminated":  # one flag, for the episode's last step
                    self._constants[match["group"]][Spec(("terminated",), "bool")] = bool(_whole(array)[0])
                else:
                    groups[match["group"]][match["array"]] = array
        return groups

    def _drop_metadata(self, arrays: dict[str, _Dataset]) -> None:
        if names := [name for name in arrays if name.startswith("metadata/") or name in _D3RLPY_METADATA]:
            self.notes.append(f"left out {listed(names, 5)}: it describes the file or the policy, not the steps")
        for name in names:
            del arrays[name]

    def _grouped_tables(
        self, groups: dict[str, dict[str, _Dataset]], rest: dict[str, _Dataset]
    ) -> dict[str, ArrayTable]:
        """The rows get their group's name, and whether robomimic's masks list it."""
        (label,) = distinct(["episode_id"], {name for arrays in groups.values() for name in arrays})
        self.episode_column = (label,)
        for name, array in list(rest.items()):
            if name.startswith("mask/") and not array.flaw:
                members, column = set(_whole(rest.pop(name)).tolist()), Spec(tuple(name.split("/")), "bool")
                for group in groups:
                    self._constants[group][column] = group.rpartition("/")[2] in members
            elif array.rows is not None or array.flaw:
                raise cannot_hold(name, array.flaw or f"it lies outside the episodes, such as {next(iter(groups))!r}")
        for group in groups:
            self._constants[group][Spec((label,), "text")] = group.removeprefix("data/")
        return {group: ArrayTable(rest | arrays, f"{group}/") for group, arrays in groups.items()}

    def _common_columns(self) -> list[Spec]:
        columns: dict[tuple[str, ...], Spec] = {}
        for group, table in self._tables.items():
            for column in [*table.columns, *self._constants[group]] if table.rows or not self.rows else ():
                known = columns.setdefault(column.path, column)
                if (known.shape, known.numeric) != (column.shape, column.numeric):
                    reason = f"it is {column.describe()} in {group!r}, and {known.describe()} before"
                    raise cannot_hold("/".join(column.path), reason)
                if known != column:
                    columns[column.path] = replace(known, dtype=np.result_type(known.dtype, column.dtype).name)
        return list(columns.values())

    def _read(self) -> Iterator[Chunk]:
        step, held, count = self._rows_per_chunk(), list[Chunk](), 0
        for group, table in self._tables.items():
            left = table.rows
            for chunk in table.chunks(run_lengths(table.rows, step)):
                left, count = left - len(chunk), count + len(chunk)
                held.append(self._completed(chunk, self._constants[group], left))
                if 2 * count >= step:  # short episodes are gathered
                    yield joined(held)
                    held, count = [], 0
        if held:
            yield joined(held)

    def _completed(self, chunk: Chunk, constants: dict[Spec, Any], rows_left: int) -> Chunk:
        """With every column of the file, in its common type."""
        count = len(chunk)
        for column in self._surveyed:
            dtype = column.dtype if column.numeric else object
            if column.path in chunk.columns:
                chunk.columns[column.path] = chunk.columns[column.path].astype(dtype, copy=False)
                continue
            values = np.full((count, *column.fixed_shape), constants.get(column, blank(column)), dtype)
            if column.path == ("terminated",):
                values[: count - (not rows_left)] = False
            chunk.put(column.path, values, np.full(count, column in constants))
        return chunk


def _stays_inside(group: Any, link: Any) -> bool:
    """Whether it is a soft link whose whole way is of hard links."""
    if not isinstance(link, h5py.SoftLink):
        return False
    place = group.file if link.path.startswith("/") else group
    for key in filter(None, link.path.split("/")):
        if not isinstance(place, h5py.Group) or not isinstance(place.get(key, getlink=True), h5py.HardLink):
            return False
        place = place[key]
    return True


def _whole(array: _Dataset) -> Array:
    with ExitStack() as resources:
        (values,) = array.open(resources)(array.rows or 0).columns.values()
    return values


def _naturally(name: str) -> list[int | str]:
    return [int(part) if number % 2 else part for number, part in enumerate(re.split(r"([0-9]+)", name))]
