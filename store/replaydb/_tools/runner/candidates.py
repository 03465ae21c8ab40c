"""Reading candidates: one JSON value a line."""

import io
import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from replaydb._core.actions import canonical
from replaydb._core.errors import InvalidInput
from replaydb._files.chunk import shown
from replaydb._files.encoding import detect_encoding
from replaydb._files.source import file_errors

Candidates = dict[bytes, bytes]  # from each action string to the candidate as it was first written


def read_candidates(file: str) -> Candidates:
    """The distinct candidates of a file, or of standard input for "-". A .json file may hold one array of them."""
    path, name = Path(file), "standard input" if file == "-" else Path(file).name
    try:
        with file_errors(path):
            if file == "-":
                text = sys.stdin.buffer.read().decode("utf-8-sig")
            else:  # a pipe can be read only once
                text = path.read_bytes().decode(detect_encoding(path, None, []) if path.is_file() else "utf-8-sig")
        return _candidates(_array_items(text) if path.suffix.lower() == ".json" else _lines(text))
    except UnicodeDecodeError:
        raise InvalidInput(f"{name} is not UTF-8 text.") from None
    except InvalidInput as error:
        raise InvalidInput(f"{name}: {error}") from None


def _lines(text: str) -> Iterable[tuple[str, str]]:
    lines = enumerate(io.StringIO(text, newline=None), 1)
    return ((f"line {number}", line.strip()) for number, line in lines if line.strip())


def _array_items(text: str) -> Iterable[tuple[str, str]]:
    try:
        items = json.loads(text, object_pairs_hook=_object)
    except (ValueError, RecursionError):
        return _lines(text)
    items = items if isinstance(items, list) else [items]
    return ((f"item {number}", json.dumps(item, ensure_ascii=False)) for number, item in enumerate(items, 1))


def _candidates(texts: Iterable[tuple[str, str]]) -> Candidates:
    candidates: Candidates = {}
    for place, text in texts:
        try:
            candidates.setdefault(canonical(json.loads(text, object_pairs_hook=_object)), text.encode())
        except InvalidInput as error:
            raise InvalidInput(f"{place}: {error}") from None
        except (ValueError, RecursionError):
            raise InvalidInput(
                f"{place} is not JSON: {shown(text)}. Write one value a line, with text in double quotes."
            ) from None
    if not candidates:
        raise InvalidInput("there are no candidates. Write one JSON value a line.")
    return candidates


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        raise InvalidInput("An object has the same key twice. Remove one.")
    return members
