"""The JSON objects that hold parameters and attributes. Python's json reads them, since they may hold NaN."""

import json
from json.encoder import encode_basestring
from typing import Any

from replaydb._core.errors import InvalidInput
from replaydb._features.studies.exact_json import encode
from replaydb._features.studies.messages import EXACT, AttrScope


def parsed(text: str) -> Any:
    """It refuses what DuckDB could not read, since one such value would break the view of a whole study."""
    try:
        value = json.loads(text)
        if "\\u" in text:
            encode(value).encode()  # half of a surrogate pair
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"A study holds only JSON values: {error}") from None
    return value


class Document:
    """A JSON object whose values stay text, so that setting one does not encode the others again."""

    __slots__ = ("members",)

    def __init__(self, text: str = "{}") -> None:
        decoded = {} if text == "{}" else parsed(text)
        if not isinstance(decoded, dict):
            raise InvalidInput("Parameters and attributes must be given as a JSON object.")
        self.members: dict[str, str] = {key: encode(value) for key, value in decoded.items()}

    def text(self) -> str:
        if not self.members:
            return "{}"
        return "{" + ",".join([f"{encode_basestring(key)}:{value}" for key, value in self.members.items()]) + "}"


def assignments(
    system: Document, scope: AttrScope, key: str, value: str, exact: str | None
) -> list[tuple[AttrScope, str, str]]:
    """What to set so that an attribute has this value, and no exact form but this one."""
    made = [(scope, key, value)]
    if (beside := f"{EXACT}{scope}:{key}") in system.members or exact is not None:
        made.append(("system", beside, exact or "null"))
    for _, _, text in made:
        parsed(text)
    return made
