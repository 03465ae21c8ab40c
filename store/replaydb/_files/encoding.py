"""Asks chardet how a text file is encoded, and proves that all of it decodes."""

import codecs
import io
import re
from functools import partial
from pathlib import Path

from replaydb._core.errors import InvalidInput
from replaydb._files.chunk import shown
from replaydb._files.limits import CHUNK_BYTES

_BLOCK = 2**16
# The encodings that the manual promises. A table has too few words to tell code pages apart.
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
# What Cyrillic, Greek, East Asian or UTF-8 text looks like in Windows-1252, and its own languages do not.
_GARBLED = re.compile(r"[À-ÿ]{3}|[^\0-\x7f]{4}|[ÂÃ][\x80-\xbf]")


def detect_encoding(path: Path, given: str | None, notes: list[str]) -> str:
    """The codec to read the file with."""
    import chardet  # only imports of text pay for loading it

    encoding = given
    if encoding is None:
        with path.open("rb") as file:
            found = chardet.detect(file.read(CHUNK_BYTES + 1), max_bytes=CHUNK_BYTES, include_encodings=_ENCODINGS)
        encoding = found["encoding"] or "utf-8"  # it has no name for text with control characters
    codec = _codec(encoding)
    _decode_all(path, codec, suspect=given is None and codec == "cp1252")
    if given is None and codec != "utf-8-sig":
        notes.append(f"read as {'Windows-1252' if codec == 'cp1252' else codec.upper()}")
    return codec


def _codec(name: str) -> str:
    try:
        codec = codecs.lookup(io.TextIOWrapper(io.BytesIO(), name).encoding).name
    except (LookupError, ValueError):
        raise InvalidInput(f"{name!r} is not a text encoding; try utf-8, utf-16 or cp1252") from None
    return "utf-8-sig" if codec in ("ascii", "utf-8") else codec


def _decode_all(path: Path, codec: str, suspect: bool) -> None:
    """Refuse a file that does not decode or, if the codec is `suspect`, that decodes to nonsense."""
    decoder, line = codecs.getincrementaldecoder(codec)(), 1
    try:
        with path.open("rb") as file:
            for block in iter(partial(file.read, _BLOCK), b""):
                text = decoder.decode(block)
                if suspect and (garbled := _GARBLED.search(text)):
                    above = text.count("\n", 0, garbled.start())
                    words = text.split("\n")[above].strip()
                    raise InvalidInput(
                        f"it is not UTF-8, and as Windows-1252 line {line + above} would be {shown(words)}; "
                        "save the file as UTF-8, or name its encoding with --encoding, such as cp1251, gbk or cp1252"
                    )
                line += text.count("\n")
        decoder.decode(b"", final=True)
        return
    except UnicodeDecodeError as error:
        line += error.object[: error.start].count(b"\n")
        problem = f"line {line} has the byte 0x{error.object[error.start]:02X}"
    except UnicodeError:
        problem = f"line {line} has no byte-order mark"
    raise InvalidInput(
        f"{problem}, which is not valid {codec.removesuffix('-sig').upper()}; "
        "save the file as UTF-8, or name its encoding with --encoding"
    )
