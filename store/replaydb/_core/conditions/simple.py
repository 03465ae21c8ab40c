"""Simple conditions as numpy functions of rows, since a statement costs more than the sample that it would serve.

They give what DuckDB gives: NULL is neither true nor false, and NaN equals itself and is above every other number.
Whatever is not listed here is left to DuckDB.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from msgspec import Struct

from replaydb._core.arrays import Array
from replaydb._core.conditions import operands
from replaydb._core.conditions.operands import NeedsSql, Operand, Source, Values
from replaydb._core.rows.layout import Rows

Node = dict[str, Any]
Test = Callable[[Rows], Array | None]  # which rows meet a condition, or None if only DuckDB can judge their values

_MOST_LISTED = 64


def _equal(left: Any, right: Any) -> Any:
    same = left == right
    return same | (left != left) & (right != right) if left.dtype.kind == "f" else same


def _less(left: Any, right: Any) -> Any:
    less = left < right
    return less | (left == left) & (right != right) if left.dtype.kind == "f" else less


_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "COMPARE_EQUAL": _equal,
    "COMPARE_NOTEQUAL": lambda left, right: np.logical_not(_equal(left, right)),
    "COMPARE_LESSTHAN": _less,
    "COMPARE_GREATERTHAN": lambda left, right: _less(right, left),
    "COMPARE_LESSTHANOREQUALTO": lambda left, right: np.logical_not(_less(right, left)),
    "COMPARE_GREATERTHANOREQUALTO": lambda left, right: np.logical_not(_less(left, right)),
}


class Condition(Struct):
    """A parsed condition with all that only the engine can say about it, so that a client can test it too."""

    tree: Node
    params: dict[str, Any]
    sources: dict[str, Source]  # by `name_key`


def name_key(names: list[str]) -> str:
    return "\0".join(names)


def simple_test(condition: Condition) -> Test | None:
    """None if the condition is not simple."""
    try:
        whole = _Compiler(condition).truth(condition.tree)
    except NeedsSql:
        return None

    def test(rows: Rows) -> Array | None:
        try:
            values, null = whole.read(rows)
        except NeedsSql:
            return None
        met: Array = values & ~null
        return met if met.ndim else np.full(len(rows), met)

    return test


class _Compiler:
    def __init__(self, condition: Condition) -> None:
        self._params, self._sources = condition.params, condition.sources

    def truth(self, node: Node) -> Operand:
        if (operand := self._operand(node)).kind != "bool":
            raise NeedsSql
        return operand

    def _operand(self, node: Node) -> Operand:
        children = node.get("children", [])
        match node["type"]:
            case "VALUE_CONSTANT":
                return operands.literal(node["literal"]["kind"], node["literal"].get("text", ""))
            case "VALUE_PARAMETER":
                return operands.constant(self._params[node["identifier"]])
            case "COLUMN_REF":
                return self._column(node, None)
            case "ARRAY_EXTRACT" if children[0]["type"] == "COLUMN_REF":
                if type(element := self._operand(children[1]).constant) is int:
                    return self._column(children[0], element)
            case "CONJUNCTION_AND":
                return _all(list(map(self.truth, children)))
            case "CONJUNCTION_OR":
                return _any(list(map(self.truth, children)))
            case "OPERATOR_NOT":
                return _not(self.truth(children[0]))
            case "OPERATOR_IS_NULL":
                return _is_null(self._operand(children[0]))
            case "OPERATOR_IS_NOT_NULL":
                return _not(_is_null(self._operand(children[0])))
            case "COMPARE_BETWEEN":
                value, lower, upper = self._alike(node["input"], node["lower"], node["upper"])
                bounds = (("COMPARE_GREATERTHANOREQUALTO", lower), ("COMPARE_LESSTHANOREQUALTO", upper))
                return _all([_compared(comparison, value, bound) for comparison, bound in bounds])
            case "COMPARE_IN":
                return _among(*self._alike(*children))
            case "COMPARE_NOT_IN":
                return _not(_among(*self._alike(*children)))
            case "FUNCTION":
                return self._function(node)
            case comparison if comparison in _COMPARISONS:
                return _compared(comparison, *self._alike(node["left"], node["right"]))
        raise NeedsSql

    def _alike(self, *nodes: Node) -> list[Operand]:
        return operands.in_common_type(list(map(self._operand, nodes)))

    def _column(self, node: Node, element: int | None) -> Operand:
        if node["column_names"] == ["_id"] and element is None:
            return Operand("integer", lambda rows: (rows.ids.astype(np.int64), np.False_))
        if (source := self._sources.get(name_key(node["column_names"]))) is None:
            raise NeedsSql
        return operands.field(source, element)

    def _function(self, node: Node) -> Operand:
        arguments = [argument["expression"] for argument in node["arguments"] if not argument.get("name")]
        decorated = node.get("distinct") or node.get("filter") or node["order_bys"].get("orders")
        if decorated or node.get("export_state") or len(arguments) != len(node["arguments"]):
            raise NeedsSql
        match node["qualified_name"]["path"], arguments:
            case [("+" | "-" | "*" | "%") as name], [left, right]:
                return operands.arithmetic(name, *self._alike(left, right))
            case ["abs"], [only] if (number := self._operand(only)).kind in ("float", "double"):
                return _mapped(number, np.abs)
            case ["contains"], [{"type": "VALUE_PARAMETER", "identifier": name}, sought]:  # how `IN ?` is parsed
                value, listed = self._operand(sought), self._params[name]
                if type(listed) is list and 0 < len(listed) <= _MOST_LISTED and value.kind in ("integer", "text"):
                    candidates = list(map(operands.constant, listed))
                    if all(candidate.kind == value.kind for candidate in candidates):
                        return _among(value, *candidates)
        raise NeedsSql


def _mapped(operand: Operand, change: Callable[[Any], Any]) -> Operand:
    def read(rows: Rows) -> Values:
        values, null = operand.read(rows)
        return change(values), null

    return Operand(operand.kind, read)


def _compared(comparison: str, left: Operand, right: Operand) -> Operand:
    compare = _COMPARISONS[comparison]

    def read(rows: Rows) -> Values:
        (first, first_null), (second, second_null) = left.read(rows), right.read(rows)
        return np.asarray(compare(first, second)), first_null | second_null

    return Operand("bool", read)


def _among(value: Operand, *candidates: Operand) -> Operand:
    return _any([_compared("COMPARE_EQUAL", value, candidate) for candidate in candidates])


def _is_null(operand: Operand) -> Operand:
    return Operand("bool", lambda rows: (operand.read(rows)[1], np.False_))


def _not(truth: Operand) -> Operand:
    return _mapped(truth, np.logical_not)


def _any(truths: list[Operand]) -> Operand:
    def read(rows: Rows) -> Values:
        parts = [truth.read(rows) for truth in truths]
        true = functools.reduce(np.logical_or, [values & ~null for values, null in parts])
        return true, functools.reduce(np.logical_or, [null for _, null in parts]) & ~true

    return Operand("bool", read)


def _all(truths: list[Operand]) -> Operand:
    return _not(_any(list(map(_not, truths))))
