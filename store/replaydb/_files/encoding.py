"""Asks charset-normalizer how a text file is encoded, and proves that all of it decodes."""

import codecs
import io
import math
from functools import partial
from pathlib import Path

from replaydb._errors import InvalidInput
from replaydb._files.chunk import shown

_BLOCK = 2**16
# The encodings that the manual promises, as the library and as people name them.
_NAMES = {"utf_8": "UTF-8", "utf_16": "UTF-16", "utf_32": "UTF-32", "cp1252": "Windows-1252"}
_UNMARKED_NAMES = {"utf_16_le": "UTF-16", "utf_16_be": "UTF-16"}


def detect_encoding(path: Path, given: str | None, notes: list[str]) -> str:
    """The codec to read the file with. Any but UTF-8 is noted, with a line that shows whether it is right."""
    encoding = given or _likeliest(_sample(path))
    codec = _codec(encoding)
    example = _decode_all(path, codec)
    if not given and encoding != "utf_8":
        name = (_NAMES | _UNMARKED_NAMES)[encoding]
        notes.append(f"read as {name}{example and f', in which {example}'}; --encoding names another encoding")
    return codec


def _likeliest(sample: bytes) -> str:
    from charset_normalizer import from_bytes  # only imports of text pay for loading it

    # The library ranks by likeness to prose, which tables lack. Left alone, it takes "±,°" for UTF-16 although
    # a table in UTF-16 is full of NULs, and a column of "✓" in UTF-8 for Windows-1252.
    allowed = _NAMES | _UNMARKED_NAMES if b"\0" in sample else _NAMES
    matches = from_bytes(sample, cp_isolation=list(allowed), threshold=math.inf, preemptive_behaviour=False)
    ranked = [match.encoding for match in matches]
    if "utf_8" in ranked and "cp1252" in ranked:
        ranked.remove("cp1252")
    return ranked[0] if ranked else "utf_8"


def _sample(path: Path) -> bytes:
    """The first block with more than ASCII in it, or else the first. The library needs all that it judges in memory."""
    with path.open("rb") as file:
        first = block = file.read(_BLOCK)
        while block and block.isascii():
            block = file.read(_BLOCK)
        while not block[-2:].isascii() and len(block) < 4 * _BLOCK and (more := file.read(4)):
            block += more  # so as not to end inside a character
    return block or first


def _codec(name: str) -> str:
    try:
        codec = io.TextIOWrapper(io.BytesIO(), name).encoding
    except (LookupError, ValueError):
        raise InvalidInput(f"{name!r} is not a text encoding; try utf-8, utf-16 or cp1252") from None
    return "utf-8-sig" if codecs.lookup(codec).name == "utf-8" else codecs.lookup(codec).name


def _decode_all(path: Path, codec: str) -> str:
    """Refuse a file that does not decode. Returns the place and text of its first letter beyond ASCII, or ""."""
    decoder = codecs.getincrementaldecoder(codec)()
    line, example = 1, ""
    try:
        with path.open("rb") as file:
            for block in iter(partial(file.read, _BLOCK), b""):
                text = decoder.decode(block)
                if not example and not text.isascii():
                    lines = enumerate(text.split("\n"), line)
                    example = next(f"line {n} has {shown(words.strip())}" for n, words in lines if not words.isascii())
                line += text.count("\n")
        decoder.decode(b"", final=True)
        return example
    except UnicodeDecodeError as error:
        line += error.object[: error.start].count(b"\n")
        problem = f"line {line} has the byte 0x{error.object[error.start]:02X}"
    except UnicodeError:
        problem = f"line {line} has no byte-order mark"
    raise InvalidInput(
        f"{problem}, which is not valid {codec.removesuffix('-sig').upper()}; "
        "save the file as UTF-8, or name its encoding with --encoding"
    )
