"""Walks a JSON text of any length one value at a time, counting lines."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, TextIO

from replaydb._core.errors import InvalidInput
from replaydb._files.chunk import shown
from replaydb._files.limits import MAX_ROW_BYTES, ROW_TOO_LARGE, TOO_DEEP

_BLOCK = 2**18
_SPACE = re.compile(r"[\s\ufeff]*")  # joined files keep their byte-order marks
# A token cut by the end of the buffer, such as -Infinity or a \u pair, is no longer than this.
_LONGEST_TOKEN = 16


class _RepeatedKey(ValueError):
    pass


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        raise _RepeatedKey(Counter(key for key, _ in pairs).most_common(1)[0][0])
    return result


# The standard decoder keeps integers of any size and reads the NaN that Python programs write.
_decode = json.JSONDecoder(object_pairs_hook=_object).raw_decode


class Scanner:
    """Between values it also accepts comment lines, code fences and a trailing comma."""

    def __init__(self, file: TextIO) -> None:
        self.line = 1
        self.consumed = 0
        self._file = file
        self._text = ""
        self._at = 0

    def peek(self) -> str:
        """The next character that matters, or "" at the end."""
        while True:
            space = _SPACE.match(self._text, self._at)
            self._advance(space.end() if space else self._at)
            if len(self._text) - self._at < 3 and self._refill():
                continue
            if not self._text.startswith(("//", "#", "```"), self._at):
                return self._text[self._at : self._at + 1]
            while (end := self._text.find("\n", self._at)) < 0 and self._refill():
                pass
            self._advance(len(self._text) if end < 0 else end)

    def accept(self, mark: str) -> bool:
        if self.peek() != mark:
            return False
        self._advance(self._at + 1)
        return True

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = _decode(self._text, self._at)
            except json.JSONDecodeError as error:
                cut = error.msg.startswith("Unterminated") or error.pos + _LONGEST_TOKEN > len(self._text)
                if cut and self._refill():
                    continue
                raise self._broken(error.pos, error.msg.removesuffix(" at")) from None
            except RecursionError:
                raise InvalidInput(f"line {self.line} {TOO_DEEP}") from None
            except _RepeatedKey as error:
                raise InvalidInput(
                    f"the object on line {self.line} has the key {shown(str(error))} twice; remove one"
                ) from None
            except ValueError:
                raise InvalidInput(f"line {self.line} has a number with too many digits; quote it") from None
            if end + _LONGEST_TOKEN <= len(self._text) or not self._refill():
                self._advance(end)
                return value

    def items(self) -> Iterator[None]:
        """Stop before each item of the array that comes next; the caller reads the item."""
        return self._between("[", "]")

    def members(self) -> Iterator[str]:
        """Yield each key of the object that comes next; the caller reads its value."""
        for _ in self._between("{", "}"):
            if self.peek() != '"':
                raise self._broken(self._at, "expecting a name in double quotes")
            key = self.value()
            self._expect(":")
            yield key

    def _between(self, opening: str, closing: str) -> Iterator[None]:
        self._expect(opening)
        while not self.accept(closing):
            self.peek()
            yield
            if self.peek() != closing:
                self._expect(",")

    def _expect(self, mark: str) -> None:
        if not self.accept(mark):
            raise self._broken(self._at, f"expecting {mark!r}")

    def _broken(self, at: int, reason: str) -> InvalidInput:
        if not self._text[at:].strip() or reason.startswith("Unterminated"):
            return InvalidInput(
                f"the file ends in the middle of the value on line {self.line}; complete it or remove it"
            )
        if self._text[at] in "]}" and self._text[max(0, at - 200) : at].rstrip().endswith(","):
            reason = "a comma follows the last item"
        line = self.line + self._text.count("\n", self._at, at)
        start = f", in the value that starts on line {self.line}" if line != self.line else ""
        near = self._text[max(self._text.rfind("\n", 0, at) + 1, at - 20) : at + 30].partition("\n")[0]
        return InvalidInput(
            f"line {line} is not valid JSON near {shown(near)}{start}: "
            f"{reason[0].lower()}{reason[1:]}; correct it or remove it"
        )

    def _advance(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self.consumed += to - self._at
        self._at = to

    def _refill(self) -> bool:
        held = len(self._text) - self._at
        if held > MAX_ROW_BYTES:
            raise InvalidInput(f"the value on line {self.line} {ROW_TOO_LARGE}")
        more = self._file.read(min(max(_BLOCK, 3 * held), MAX_ROW_BYTES + 1 - held))
        if more:
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)
