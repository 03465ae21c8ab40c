"""Reads JSON and JSON Lines.

DuckDB's reader is not used: it rounds large integers, rewrites text that looks like a date, and holds
an object of objects in memory whole.
"""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from replaydb._core.arrays import objects
from replaydb._core.errors import InvalidInput
from replaydb._core.rows.fields import Spec
from replaydb._files.chunk import Chunk, FieldPath, distinct, listed, shown
from replaydb._files.encoding import detect_encoding
from replaydb._files.json.scanner import Scanner
from replaydb._files.json.types import ValueProfile, fill
from replaydb._files.limits import MAX_COLUMNS, TEXT_BATCH_BYTES, TOO_MANY_COLUMNS
from replaydb._files.source import Reading, Source
from replaydb._files.spool import TemporaryChunks

# A row's place in the file, its value, and the length of its text.
Record = tuple[str, Any, int]

_PAGE_BYTES = 2**13
_QUOTED_NUMBER = re.compile(r" has '-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?'$")


class JsonSource(Source):
    def __init__(self, path: Path, format: str, reading: Reading) -> None:
        self.format = format
        self._key_column: str | None = None
        self._records: Callable[[], Iterator[Record]] = self._listed_records
        super().__init__(path, reading)

    def _survey(self) -> None:
        self._encoding = detect_encoding(self.path, self.reading.encoding, self.notes)
        with self._scan() as scanner:
            if self.format == "json" and scanner.peek() == "{":
                self._choose_layout(scanner)
        profile = ValueProfile()
        for place, record, _ in self._records():
            if not isinstance(record, dict):
                raise InvalidInput(
                    f'{place} has {shown(record)}, but a row must be an object, such as {{"name": value}}'
                )
            profile.add(record, place)
            self.rows += 1
        if self.rows and not profile.children:
            raise InvalidInput("every object in the file is empty")
        for leaf in profile.leaves():
            self._add_column(leaf)

    def _add_column(self, leaf: ValueProfile) -> None:
        column, reason = leaf.column(), leaf.non_number()
        if column is None:
            column = Spec(leaf.path, "text")
            self.json_paths.add(leaf.path)
            self.notes.append(f"column {column.name!r} is kept as JSON text: {reason}")
        elif column.dtype != "text" and "missing" in leaf.kinds:
            self.notes.append(f"column {column.name!r}: {leaf.kinds['missing']}, read as no value")
        if reason and column.dtype == "text" and _QUOTED_NUMBER.search(reason):
            reason += " in quotes"
            if leaf.path not in self.json_paths and leaf.path != (self._key_column,):
                self.notes.append(f"column {column.name!r} is text: {reason}")
        if reason:
            self.non_numbers[leaf.path] = reason
        self.columns.append(column)

    def _read(self) -> Iterator[Chunk]:
        most_rows = self._rows_per_chunk()
        batch, held = [], 0
        for _, record, size in self._records():
            batch.append(record)
            held += size
            if held >= TEXT_BATCH_BYTES or len(batch) >= most_rows:
                yield self._chunk(batch)
                batch, held = [], 0
        if batch:
            yield self._chunk(batch)

    def _chunk(self, records: list[Any]) -> Chunk:
        chunk = Chunk({})
        for column in self._surveyed:
            values, present = fill(column, _values_at(records, column.path), column.path in self.json_paths)
            chunk.put(column.path, values, present)
            if column.path in self.wanted_as_written and column.dtype == "float64":
                chunk.written[column.path] = objects(_values_at(records, column.path))
            if not present.all():
                parents = zip(_values_at(records, column.path[:-1]), present, strict=True)
                words = ["" if has or parent is None else parent.get(column.path[-1], "") for parent, has in parents]
                chunk.words[column.path] = objects(words)
        return chunk

    def locate(self, row: int) -> str:
        return next(islice(self._records(), row, None))[0]

    @contextmanager
    def _scan(self) -> Iterator[Scanner]:
        with self.path.open(encoding=self._encoding) as file:
            yield Scanner(file)

    def _listed_records(self) -> Iterator[Record]:
        """Objects one after another, or in arrays: the extension is often the wrong one of the two."""
        with self._scan() as scanner:
            if not scanner.peek() and self.format == "json":
                raise InvalidInput("the file is empty")
            while mark := scanner.peek():
                if mark == "[":
                    yield from _array_records(scanner)
                else:
                    yield _record(scanner)
                scanner.accept(",")

    def _keyed_records(self) -> Iterator[Record]:
        with self._scan() as scanner:
            for key in scanner.members():
                if self._skips(key):
                    _pass_over(scanner)
                    continue
                place, record, size = _record(scanner)
                yield f"{place} (key {shown(key)})", {self._key_column: key, **record}, size + len(key)

    def _wrapped_records(self, member: str) -> Iterator[Record]:
        with self._scan() as scanner:
            for key in scanner.members():
                if key == member:
                    yield from _array_records(scanner)
                    return
                _pass_over(scanner)

    def _choose_layout(self, scanner: Scanner) -> None:
        """Work out where the rows are in a file that starts with an object."""
        outline = _Outline(self._resources.enter_context(closing(TemporaryChunks())), scanner, self._skips)
        if scanner.peek():
            return  # JSON Lines under another name
        lengths, tables = outline.lengths, outline.tables
        if outline.objects == outline.members and outline.row_labels:
            self.notes.append("read as a pandas table with an object for each column")
            outline.keep_row_labels()
            self._records = outline.records
        elif outline.objects == outline.members:
            (self._key_column,) = distinct(["key"], outline.keylike_names)
            self._records = self._keyed_records
        elif lengths.keys() >= {"columns", "data"} and not tables:
            raise InvalidInput('this is pandas\' "split" layout; save it with orient="records"')
        elif len(lengths) == outline.members > len(tables) and len(set(lengths.values())) == 1:
            self._records = outline.records
        elif len(tables) == 1:
            beside = [key for key, length in lengths.items() if length == lengths[tables[0]] > 1]  # one for each row
            if others := [key for key in dict.fromkeys(outline.with_rows + beside) if key != tables[0]]:
                raise InvalidInput(
                    f"its rows are under {tables[0]!r}, but there is more data under {listed(others, 5)}; "
                    f"to go on without that, pass --skip {','.join(others)!r}"
                )
            if about := [key for key in outline.keys if key != tables[0]]:
                self.notes.append(f"the rows are under {tables[0]!r}; left out {listed(about, 5)}, which has no rows")
            self._records = lambda: self._wrapped_records(tables[0])
        elif len(lengths) == outline.members and not tables:
            short, long = min(lengths, key=lengths.__getitem__), max(lengths, key=lengths.__getitem__)
            raise InvalidInput(
                f"column {short!r} has {lengths[short]:,} values but {long!r} has {lengths[long]:,}; "
                "give every column one value for each row"
            )
        else:
            found = f"several lists of rows, {listed(tables)}" if tables else outline.first_other
            raise InvalidInput(
                f"the file is one object with {found}, so its rows are unclear; save an array of objects, "
                "leave members out with --skip, or pass --format jsonl if the object is a single row"
            )


class _Outline:
    """One pass over a top-level object, which also spools the members that may be columns."""

    def __init__(self, spool: TemporaryChunks, scanner: Scanner, skips: Callable[[str], bool]) -> None:
        self.members = self.objects = 0
        self.keys: list[str] = []  # the first few
        self.with_rows: list[str] = []  # those of the first few that hold rows, in a list or by key
        self.lengths: dict[str, int] = {}
        self.tables: list[str] = []
        self.keylike_names: set[str] = set()
        self.first_other = "both lists and objects"
        # pandas writes {"column": {"0": value, "1": value}} by default, which is not an object of rows.
        self.row_labels: list[str] = []
        self._spool = spool
        self._spooled: list[str] = []
        for key in scanner.members():
            if skips(key):
                _pass_over(scanner)
                continue
            self.members += 1
            if scanner.peek() == "[":
                has_rows = self._add_array(key, scanner)
            else:
                place, value, _ = _record(scanner)
                self._add_value(key, place, value)
                has_rows = _has_rows(value)
            if len(self.keys) < MAX_COLUMNS:
                self.keys.append(key)
                self.with_rows += [key] * has_rows

    def _add_array(self, key: str, scanner: Scanner) -> bool:
        """Returns whether any item could be a row."""
        if key in self.lengths:
            raise InvalidInput(f"line {scanner.line} has the key {shown(key)} a second time; remove one")
        is_table, has_rows = True, False

        def values() -> Iterator[Any]:
            nonlocal is_table, has_rows
            for _ in scanner.items():
                value = scanner.value()
                is_table = is_table and isinstance(value, dict)
                has_rows = has_rows or isinstance(value, dict | list)
                yield value

        self.lengths[key] = self._store(key, values())
        if is_table and self.lengths[key]:
            self.tables.append(key)
        return has_rows

    def _add_value(self, key: str, place: str, value: Any) -> None:
        if not isinstance(value, dict):
            if self.members == self.objects + len(self.lengths) + 1:
                self.first_other = f"{shown(key)}: {shown(value)} on {place}"
            return
        self.objects += 1
        self.keylike_names.update(name for name in value if name.startswith("key"))
        if self.members == 1 and all(label.isdecimal() for label in value):
            self.row_labels = list(value)
        if self.row_labels and list(value) == self.row_labels and not key.isdecimal():
            self._store(key, iter(value.values()))
        else:
            self.row_labels = []

    def keep_row_labels(self) -> None:
        """As a column, unless they only count the rows."""
        if self.row_labels != list(map(str, range(len(self.row_labels)))):
            labels = (int(label) if str(int(label)) == label else label for label in self.row_labels)
            self._store(distinct(["index"], self._spooled)[0], labels)

    def _store(self, key: str, values: Iterator[Any]) -> int:
        self._spooled.append(key)
        if len(self._spooled) > MAX_COLUMNS:
            raise InvalidInput(f"the file {TOO_MANY_COLUMNS}")
        page, count = bytearray(), 0
        for value in values:
            count += 1
            page += json.dumps(value).encode() + b"\n"
            if len(page) >= _PAGE_BYTES:
                self._spool.append(key, bytes(page))
                page.clear()
        self._spool.append(key, bytes(page))
        return count

    def records(self) -> Iterator[Record]:
        def texts(key: str) -> Iterator[bytes]:
            for page in self._spool.pieces(key):
                yield from page.splitlines()

        for number, row in enumerate(zip(*map(texts, self._spooled), strict=True), 1):
            values = json.loads(b"[" + b",".join(row) + b"]")
            yield f"row {number}", dict(zip(self._spooled, values, strict=True)), sum(map(len, row))


def _record(scanner: Scanner) -> Record:
    scanner.peek()
    line, start = scanner.line, scanner.consumed
    return f"line {line}", scanner.value(), scanner.consumed - start


def _pass_over(scanner: Scanner) -> None:
    for _ in scanner.items() if scanner.peek() == "[" else [None]:
        scanner.value()


def _has_rows(value: Any) -> bool:
    """Whether it is an object of rows, or has a list of them somewhere inside."""
    members = list(value.values()) if isinstance(value, dict) else []
    if len(members) > 1 and all(isinstance(m, dict) and m and m.keys() == members[0].keys() for m in members):
        return True
    return any(dict in map(type, m) if isinstance(m, list) else _has_rows(m) for m in members)


def _array_records(scanner: Scanner) -> Iterator[Record]:
    for number, _ in enumerate(scanner.items(), 1):
        place, record, size = _record(scanner)
        yield f"{place} (item {number})", record, size


def _values_at(values: list[Any], path: FieldPath) -> list[Any]:
    for key in path:
        values = [None if value is None else value.get(key) for value in values]
    return values
