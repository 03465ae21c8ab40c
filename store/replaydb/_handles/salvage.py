"""What can be kept of a result that was paid for and then refused."""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from replaydb._core.rows import packing
from replaydb._core.rows.fields import nest
from replaydb._core.rows.packing import Values
from replaydb._errors import InvalidInput
from replaydb._handles.encoder import Encoder
from replaydb._handles.results import Fields, Result, encoded_state, score_of, search_fields


class Remainder(NamedTuple):
    result: Result
    lost: list[str]  # what was left out, in words for the user


def remainders(result: Result, encoder: Encoder) -> Iterator[Remainder]:
    """Ever smaller parts of the result, to be tried in turn. Raises InvalidType if it has no score.

    Fields are kept one by one. State is kept whole or not at all, since its entries may depend on each other.
    """
    score = score_of(result.score)
    state, lost_state = result.state, []
    try:
        encoded_state(state)
    except InvalidInput:
        state, lost_state = None, ["its state, which was not saved"]
    with suppress(InvalidInput):  # the fields may not even be a dict
        fields, refused = _fields_that_fit(result.fields, encoder)
        yield Remainder(Result(score, fields, state), refused + lost_state)
    yield Remainder(Result(score, None, state), ["its fields", *lost_state])


def _fields_that_fit(fields: Fields, encoder: Encoder) -> tuple[Fields, list[str]]:
    kept: Values = {}
    refused = []
    encoder.refresh()
    for path, given in packing.values_of("fields", fields if fields is not None else {}, encoder.json_paths).items():
        # A program's output, decoded with surrogateescape, holds lone surrogates.
        value = given.encode(errors="backslashreplace").decode() if isinstance(given, str) else given
        try:
            encoder.check_row(search_fields(nest([(path, value)]), encoder))
        except InvalidInput:
            refused.append(f"the field {'.'.join(map(str, path))!r}")
        else:
            kept[path] = value
    return nest(kept.items()), refused
