"""What can be kept of a result that was paid for and then refused."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

from replaydb._core.rows import packing
from replaydb._core.rows.fields import nest
from replaydb._core.rows.packing import Values
from replaydb._errors import InvalidInput
from replaydb._handles.results import Fields, Result, encoded_state
from replaydb._handles.search.recorder import Recorder


class Remainder(NamedTuple):
    result: Result
    lost: list[str]  # what was left out, in words for the user


def remainders(result: Result, recorder: Recorder) -> Iterator[Remainder]:
    """Ever smaller parts of the result, to be tried in turn. Raises InvalidType if it has no score.

    Fields are kept one by one. State is kept whole or not at all, since its entries may depend on each other.
    """
    score, lost = result.score, []
    if recorder.objectives and isinstance(score, Mapping) and score.keys() > set(recorder.objectives):
        lost = [f"the key {key!r}" for key in score if key not in recorder.objectives]
        score = {name: score[name] for name in recorder.objectives}
    score, state = recorder.score(score), result.state
    try:
        encoded_state(state)
    except InvalidInput:
        state, lost = None, [*lost, "its state, which was not saved"]
    with suppress(InvalidInput):  # the fields may not even be a dict
        fields, refused = _fields_that_fit(result.fields, recorder)
        yield Remainder(Result(score, fields, state), refused + lost)
    yield Remainder(Result(score, None, state), ["its fields", *lost])


def _fields_that_fit(fields: Fields, recorder: Recorder) -> tuple[Fields, list[str]]:
    kept: Values = {}
    refused = []
    recorder.encoder.refresh()
    values = packing.values_of("fields", fields if fields is not None else {}, recorder.encoder.json_paths)
    for path, given in values.items():
        # A program's output, decoded with surrogateescape, holds lone surrogates.
        value = given.encode(errors="backslashreplace").decode() if isinstance(given, str) else given
        try:
            recorder.encoder.check_row(recorder.fields(nest([(path, value)])))
        except InvalidInput:
            refused.append(f"the field {'.'.join(map(str, path))!r}")
        else:
            kept[path] = value
    return nest(kept.items()), refused
