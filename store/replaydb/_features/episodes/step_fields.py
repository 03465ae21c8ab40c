"""Rules for the fields of a step, however it is written."""

from collections.abc import Container, Mapping
from typing import Any

import msgspec

from replaydb._core.rows import packing
from replaydb._core.rows.fields import Path, Spec
from replaydb._core.rows.packing import Values
from replaydb._core.settings import OWN_FIELDS, reserved_name

_TAKEN_NAMES = {"obs", "action", "reward"} | {spec.path[0] for spec in OWN_FIELDS["episodes"]}
_SMALLEST_IMAGE = 1024  # bytes; below it, a zstd frame saves too little


def extra_fields(fields: Mapping[str, Any], json_paths: Container[Path]) -> Values:
    extras = packing.values_of("fields", fields, json_paths)
    if clash := _TAKEN_NAMES.intersection(path[0] for path in extras):
        raise reserved_name(min(clash))
    return extras


def compressed_if_image(spec: Spec) -> Spec:
    is_image = spec.dtype == "uint8" and len(spec.shape) >= 2 and spec.nbytes >= _SMALLEST_IMAGE
    return msgspec.structs.replace(spec, compress=is_image)
