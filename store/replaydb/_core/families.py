"""Fields that hold any subclass of a tagged struct, so that a feature adds one without a list being kept anywhere."""

from typing import Any, TypeVar

import msgspec

T = TypeVar("T")


class _Family(type):
    """msgspec hands `_member` the values of a type that it does not know, and then checks them against that type."""

    bases: tuple[type, ...]
    by_tag: dict[str, type]

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, cls.bases)


def any_of(*bases: type) -> Any:
    """The type of a field that holds one of these plain types, or a subclass of one of these structs."""
    return _Family(bases[0].__name__, (), {"bases": bases, "by_tag": {}})


def decoder(kind: type[T]) -> msgspec.msgpack.Decoder[T]:
    return msgspec.msgpack.Decoder(kind, dec_hook=_member)


def _member(family: Any, value: Any) -> Any:
    if type(value) is not list:
        return value
    if not value or type(tag := value[0]) is not str:
        raise ValueError(f"A {family.__name__} starts with its tag.")
    if tag not in family.by_tag:  # its module may have been imported since the last look
        structs = [base for base in family.bases if issubclass(base, msgspec.Struct)]
        for struct in structs:
            structs += struct.__subclasses__()
        family.by_tag = {struct.__name__: struct for struct in structs}
    if tag not in family.by_tag:
        raise ValueError(f"There is no {family.__name__} with that tag.")
    return msgspec.convert(value, family.by_tag[tag], builtin_types=(bytes,), dec_hook=_member)
