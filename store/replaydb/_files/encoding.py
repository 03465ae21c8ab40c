"""Finds how a text file is encoded, and proves that all of it decodes."""

import codecs
import io
import re
from collections.abc import Iterator
from pathlib import Path

from replaydb._errors import InvalidInput

_BLOCK = 2**20
_MARKS = (  # UTF-32's little-endian mark starts with UTF-16's
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
# Western words have a few accented letters. Other scripts' code pages give runs of high bytes.
_OTHER_SCRIPT = re.compile(rb"[\x80-\xff]{4}|(?:[\x80-\x9f][\x40-\xff]){3}")
_UTF8_LETTER = re.compile(rb"[\xc2-\xc5][\x80-\xbf]|[\xe2-\xef][\x80-\xbf]{2}")
_FIX = "save the file as UTF-8, or name its encoding with --encoding"


def detect_encoding(path: Path, given: str | None, notes: list[str]) -> str:
    with path.open("rb") as file:
        head = file.read(4096)
    declared = _codec(given) if given else _declared(head)
    encoding = declared or "utf-8-sig"
    problem = _first_undecodable(path, encoding)
    if problem is None:
        return encoding
    if declared is None and _is_western(path) and _first_undecodable(path, "cp1252") is None:
        notes.append("read as Windows-1252, since it is not UTF-8; --encoding names another encoding")
        return "cp1252"
    raise InvalidInput(f"{problem}, which is not valid {encoding.removesuffix('-sig').upper()}; {_FIX}")


def _codec(name: str) -> str:
    try:
        codec = io.TextIOWrapper(io.BytesIO(), name).encoding
    except (LookupError, ValueError):
        raise InvalidInput(f"{name!r} is not a text encoding; try utf-8, utf-16 or cp1252") from None
    return "utf-8-sig" if codecs.lookup(codec).name == "utf-8" else codec


def _declared(head: bytes) -> str | None:
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 4 and min(even, odd) < len(head) / 16:
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def _blocks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while block := file.read(_BLOCK):
            yield block
    yield b""


def _first_undecodable(path: Path, encoding: str) -> str | None:
    decoder = codecs.getincrementaldecoder(encoding)()
    line = 1
    for block in _blocks(path):
        try:
            line += decoder.decode(block, final=not block).count("\n")
        except UnicodeDecodeError as error:
            line += error.object[: error.start].count(b"\n")
            return f"line {line} has the byte 0x{error.object[error.start]:02X}"
        except UnicodeError:
            return f"line {line} has no byte-order mark"
    return None


def _is_western(path: Path) -> bool:
    return not any(_OTHER_SCRIPT.search(block) or _UTF8_LETTER.search(block) for block in _blocks(path))
