"""Which arrays and bytes are pictures, and their `data:` addresses."""

import base64
import re
import struct
import zlib
from typing import NamedTuple

import numpy as np

from replaydb._core.arrays import Array

_MOST_PLANES = 16
# No SVG, which is markup.
_SIGNATURES = {"png": rb"\x89PNG\r\n", "jpeg": rb"\xff\xd8\xff", "gif": rb"GIF8[79]a", "webp": rb"RIFF....WEBP"}


class Picture(NamedTuple):
    address: str
    planes: int = 1  # that lie side by side


def of_file(data: bytes) -> Picture | None:
    kind = next((kind for kind, start in _SIGNATURES.items() if re.match(start, data, re.DOTALL)), None)
    return Picture(_address(kind, data)) if kind else None


def of_array(array: Array, longest: int) -> Picture | None:
    """A picture with at most `longest` pixels a side in each plane, if the array is shaped like one."""
    if (planes := _planes(array)) is None:
        return None
    stride = -(-max(planes.shape[1:3]) // longest)
    pixels = np.concatenate(list(planes[:_MOST_PLANES, ::stride, ::stride]), axis=1)
    return Picture(_address("png", _png(_as_bytes(pixels))), min(len(planes), _MOST_PLANES))


def _planes(array: Array) -> Array | None:
    """As (planes, height, width, 1 or 3 channels)."""
    shape, is_bytes = array.shape, array.dtype == np.uint8
    least = 7 if is_bytes or array.ndim > 2 else 16  # smaller matrices of numbers are better read as numbers
    if array.ndim not in (2, 3, 4) or not array.size:
        return None
    if array.ndim == 2:
        planes = array[None, :, :, None]
    elif array.ndim == 4:
        planes = array if shape[3] in (1, 3) else np.moveaxis(array, 1, -1)
    elif shape[2] == 3 or (shape[2] == 4 and is_bytes and (array[..., 3] == 255).all()):
        planes = array[None, :, :, :3]
    elif shape[2] < min(shape[:2]):
        planes = np.moveaxis(array, -1, 0)[..., None]
    elif shape[0] % 3 == 0:  # one colour frame, or a stack of them
        planes = np.moveaxis(array.reshape(-1, 3, *shape[1:]), 1, -1)
    else:
        planes = array[..., None]
    return planes if min(planes.shape[1:3]) >= least and planes.shape[3] in (1, 3) else None


def _as_bytes(pixels: Array) -> Array:
    """Values that are not brightnesses already, such as a grid's classes, are stretched from black to white."""
    if pixels.dtype == np.uint8 and pixels.max() >= 16:
        return pixels
    values = np.nan_to_num(pixels.astype(np.float64), posinf=0, neginf=0) / 2
    low, high = values.min(), values.max()
    if pixels.dtype.kind == "f" and low >= 0 and 0.125 < high <= 0.5:
        low, high = 0, 0.5
    stretched: Array = ((values - low) / (high - low or 1) * 255).round().astype(np.uint8)
    return stretched


def _png(pixels: Array) -> bytes:
    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    height, width, channels = pixels.shape
    header = struct.pack(">IIBBBBB", width, height, 8, 2 if channels == 3 else 0, 0, 0, 0)
    lines = np.pad(pixels.reshape(height, -1), ((0, 0), (1, 0)))  # each starts with its filter, 0 for none
    data = zlib.compress(lines.tobytes(), 1)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", data) + chunk(b"IEND", b"")


def _address(kind: str, data: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"
