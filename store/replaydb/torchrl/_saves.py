"""Saving a buffer's rows, and loading those that any release saved.

A save is a dict of totals and a series of parts. Each part is some megabytes of rows, encoded as `db.state` encodes.
In place of the parts it may name a checkpoint. Release 0.2 saved only where the rows were.
"""

import ast
import dataclasses
import json
import os
import re
import secrets
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from itertools import zip_longest
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from replaydb._core.arrays import objects
from replaydb._core.errors import BadFile, FileMissing, InvalidInput
from replaydb._core.rows.fields import nest
from replaydb._core.sql_text import view_name
from replaydb._core.state_codec import decode_value, encode_value
from replaydb._features.buffers.handle import Buffer
from replaydb._store import opening, saves
from replaydb._store.handle import Store
from replaydb._transport import process_hooks
from replaydb._transport.interface import Address
from replaydb.torchrl._links import Relinker
from replaydb.torchrl._tensordicts import LINK

Parts = Callable[[], Iterable[bytes]]  # they are read twice

_PART_BYTES = 8 * 2**20
_ABOUT = "about.json"
_PLACE = re.compile(r"<Buffer ('.*?'|\".*?\") in (.*)>", re.DOTALL)
_COPY = re.compile(r"-copy-[0-9a-f]{8}$")


def _about(rows: Buffer) -> dict[str, Any]:
    rows.flush()
    stats, alpha = rows.stats(), rows._encoder.current().settings.alpha
    return {
        "rows": stats.rows,
        "bytes": stats.bytes,
        "capacity": stats.capacity,
        "budget": stats.budget,
        "alpha": alpha,
    }


def _parts(rows: Buffer) -> Iterator[bytes]:
    """Rows that another process evicts meanwhile are left out."""
    held = Store(rows._connection).sql(f"SELECT _id, _priority FROM {view_name(rows.sql_name)} ORDER BY _id")
    known, priorities, stats = held["_id"].to_numpy(), held["_priority"].to_numpy(), rows.stats()
    ids = rows.ids()
    size = max(1, _PART_BYTES * stats.rows // max(stats.bytes, 1))
    for batch in rows._in_batches(ids[np.isin(ids, known)], size):
        columns = []
        for path, column in batch._raw.items():
            if (present := ~batch._absent(path)).any():
                values = column[present]
                columns.append([path, present, values.tolist() if values.dtype == object else values])
        yield encode_value({"columns": columns, "priorities": priorities[known.searchsorted(batch.ids)]})


def marked(rows: Buffer, keep: int | None) -> dict[str, Any] | None:
    """A save that is a checkpoint, if the store takes one."""
    if (checkpoint := saves.mark(Store(rows._connection), rows.name, keep)) is None:
        return None
    return {"checkpoint": checkpoint, "name": rows.name, "store": rows._connection.address.location}


def _with_parts(state: dict[str, Any], near: Store | None) -> dict[str, Any]:
    """The rows of a save that is a checkpoint. Its store may have moved, and be the one `near` at hand."""
    with ExitStack() as stack:
        if near is None or not saves.is_marked(near, state["checkpoint"]):
            if not os.path.isfile(state["store"]):
                raise FileMissing(f"That save is a checkpoint in {state['store']}. Open this buffer on that store.")
            if near is None or near._connection.address.location != state["store"]:
                near = stack.enter_context(opening.open(state["store"], readonly=True))
        return state_of(stack.enter_context(saves.branch(near, state["checkpoint"])).buffer(state["name"]))


def state_of(rows: Buffer) -> dict[str, Any]:
    """Parts are tensors, which `torch.save` writes well and `torch.load` reads with `weights_only`."""
    return _about(rows) | {"parts": [torch.frombuffer(bytearray(part), dtype=torch.uint8) for part in _parts(rows)]}


def dump(rows: Buffer, path: Path, checkpoint: dict[str, Any] | None) -> None:
    """An earlier save stays until this one is whole."""
    if path.is_dir():
        raise InvalidInput(f"{path.parent} holds a stock buffer's save. Give another folder.")
    partial = path.with_name(f"{path.name}.partial")
    try:
        with partial.open("wb") as file:
            if checkpoint:
                file.write(json.dumps(checkpoint).encode())
            else:
                _write_archive(rows, file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _write_archive(rows: Buffer, file: IO[bytes]) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(_ABOUT, json.dumps(_about(rows)))
        for number, part in enumerate(_parts(rows)):
            archive.writestr(str(number), part)


def load_file(rows: Buffer, path: Path) -> None:
    if not path.exists():
        raise FileMissing(f"{path.parent} holds no saved buffer. Give the folder that `dumps` wrote.")
    try:
        if not zipfile.is_zipfile(path):
            return load_state(rows, {} if path.is_dir() else json.loads(path.read_bytes()))
        with zipfile.ZipFile(path) as archive:
            names = [name for name in archive.namelist() if name != _ABOUT]
            _replace_rows(rows, json.loads(archive.read(_ABOUT)), lambda: map(archive.read, names))
    except (zipfile.BadZipFile, json.JSONDecodeError, UnicodeDecodeError) as error:
        raise BadFile(f"{path} is damaged, so nothing was loaded: {error}. Load another save.") from error


def load_state(rows: Buffer, state: dict[str, Any]) -> None:
    if "checkpoint" in state:
        store = Store(rows._connection)
        if state["name"] == rows.name and saves.is_marked(store, state["checkpoint"]):
            saves.go_back(store, rows.name, state["checkpoint"])
        else:
            load_state(rows, _with_parts(state, store))
    elif "parts" in state:
        _replace_rows(rows, state, lambda: _bytes_of(state))
    elif "place" not in state:
        raise InvalidInput("That is a stock buffer's state. Load it into one, and call buffer.extend(stock[:]).")
    elif state["rows"] and not len(rows) and state["place"] != repr(rows):
        _copy_from(state["place"], rows)


def _bytes_of(state: dict[str, Any]) -> Iterator[bytes]:
    return (part.numpy(force=True).tobytes() for part in state["parts"])


def _copy_from(place: str, rows: Buffer) -> None:
    """A save of release 0.2 leaves a buffer its own rows. An empty one gets those that the save points to."""
    if (match := _PLACE.fullmatch(place)) and os.path.isfile(match[2]):
        same = match[2] == rows._connection.address.location
        store = Store(rows._connection) if same else opening.open(match[2])
        try:
            if (name := ast.literal_eval(match[1])) in store:
                source = store.buffer(name)
                return _replace_rows(rows, _about(source), lambda: _parts(source))
        finally:
            if not same:
                store.close()
    raise FileMissing(f"That save holds no rows, and only points to {place}. Open this buffer on that store.")


def _replace_rows(rows: Buffer, about: dict[str, Any], parts: Parts) -> None:
    """Nothing goes until every part is known to be whole, and to fit."""
    stats = rows.stats()
    for limit, unit in (("capacity", "rows"), ("budget", "bytes")):
        if about[unit] > (getattr(stats, limit) or about[unit]):
            raise InvalidInput(
                f"The save holds {about[unit]:,} {unit}, and this buffer has {limit}={getattr(stats, limit):,}. "
                "Raise that, and load it again."
            )
    for part in parts():
        rows._rows(_columns(decode_value(part)))
    rows.clear()
    Store(rows._connection).buffer(rows.name, alpha=about["alpha"])
    relinker = Relinker()
    for part in map(decode_value, parts()):
        columns = _columns(part)
        tails = relinker.relink(columns[LINK]) if LINK in columns else {}
        made = rows._rows(columns)
        relinker.remember(tails, made.ids)
        packed = made.pack()  # it goes past a rate limit, since these rows have been admitted once
        priorities = part["priorities"].astype(np.float64).tobytes()
        rows._connection.stage(rows.name, packed.layout, packed.ids, packed.records, packed.blobs, None, priorities)
    rows.flush()


def _columns(part: dict[str, Any]) -> dict[str, Any]:
    columns = []
    for path, present, values in part["columns"]:
        if isinstance(values, list):
            column = np.full(len(present), None, object)
            column[present] = objects(values)
        elif present.all():
            column = values.copy()
        else:
            column = np.ma.MaskedArray(np.zeros((len(present), *values.shape[1:]), values.dtype), mask=True)
            column[present] = values
        columns.append((path, column))
    return nest(columns)


def unpickled(address: Address, name: str, state: dict[str, Any], in_use: bool) -> tuple[Store, Buffer]:
    """A buffer with the saved rows. It is the one that they came from only if that loses and shares nothing."""
    path = getattr(address, "path", None)
    if "checkpoint" in state:
        state = _with_parts(state, None if path and not path.exists() else Store(process_hooks.connection_for(address)))
    if path and not path.exists():
        path = path if path.parent.is_dir() else Path(path.name).resolve()
        address = dataclasses.replace(address, path=path, readonly=False)  # type: ignore[call-arg]
        opening.open_address(address).close()
    store = Store(process_hooks.connection_for(address))
    if name in store:
        if not in_use and all(a == b for a, b in zip_longest(_parts(store.buffer(name)), _bytes_of(state))):
            return store, store.buffer(name)
        name = f"{_COPY.sub('', name)}-copy-{secrets.token_hex(4)}"
    rows = store.buffer(name, capacity=state["capacity"], budget=state["budget"], evict="fifo")
    load_state(rows, state)
    return store, rows
