"""The values of ClassAd expressions. An expression with no value raises ValueError, which says why."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from gpuce.formats.classad import Node, unquote

# Counts operators within operators and references to references, which need no brackets.
MAX_DEPTH = 100
# What a function may make. Otherwise a short file could fill the memory.
_MAX_MADE_CHARACTERS = 16 << 10


@dataclass(frozen=True)
class Undefined:
    """The word `undefined`, or what comes of using a `name` that nothing defines."""

    name: str | None = None


class Record:
    """Attributes by name, in any letter case. Each is evaluated when it is first asked for."""

    def __init__(self, node: Node, outer: Record | None = None) -> None:
        attributes: list[Any] = node.children
        pairs = [attribute.children for attribute in attributes]
        # As they were spelt, and with any repeats. The last of a name counts.
        self.names = [str(name) for name, _ in pairs]
        self.nodes: dict[str, Node] = {name.lower(): value for name, value in pairs}
        self._outer = outer
        self._values: dict[str, Any] = {}

    @classmethod
    def of(cls, values: Mapping[str, object]) -> Record:
        """One that holds these values, less those that are None."""
        record = cls(Node("record", []))
        record._values = {name.lower(): value for name, value in values.items() if value is not None}
        return record

    def get(self, name: str, depth: int = 0) -> Any:
        if (key := name.lower()) not in self._values:
            if key not in self.nodes:
                return self._outer.get(name, depth) if self._outer else Undefined(name)
            self._values[key] = self.evaluate(self.nodes[key], depth)
        return self._values[key]

    def was_used(self, name: str) -> bool:
        """Whether its value has been asked for, as by another attribute's expression."""
        return name.lower() in self._values

    def evaluate(self, node: Node, depth: int = 0) -> Any:
        if depth > MAX_DEPTH:
            raise ValueError(f"it refers to itself, or goes deeper than the limit of {MAX_DEPTH} steps")

        def value(child: Node) -> Any:
            return self.evaluate(child, depth + 1)

        parts: list[Any] = node.children
        match node.data:
            case "string":
                return unquote(parts[0])
            case "number":
                return _in_range(int(parts[0][:20]) if parts[0].isdigit() else float(parts[0]))
            case "name" if parts[0].lower() in _WORDS:
                return _WORDS[parts[0].lower()]
            case "name":
                return self.get(str(parts[0]), depth + 1)
            case "list":
                return [value(part) for part in parts]
            case "record":
                return Record(node, self)
            case "member":
                return _member(value(parts[0]), str(parts[1]), depth + 1)
            case "item":
                return _strictly(_item, value(parts[0]), value(parts[1]))
            case "choice":
                return _choose(value, *parts)
            case "call" if parts[0].lower() == "ifthenelse" and len(parts) == 4:
                return _choose(value, *parts[1:])
            case "call":
                return _call(parts[0], [value(part) for part in parts[1:]])
            case "either" | "both":
                return _decide(value, parts, decisive=node.data == "either")
            case "prefixed":
                return _strictly(_PREFIXES[parts[0]], value(parts[1]))
        result = value(parts[0])
        for sign, operand in zip(parts[1::2], parts[2::2], strict=True):
            result = _operate(sign.lower(), result, value(operand))
        return result


def _strictly(function: Callable[..., Any], *operands: Any) -> Any:
    """Undefined if any operand is."""
    undefined = next((operand for operand in operands if isinstance(operand, Undefined)), None)
    return undefined or function(*operands)


def _number(value: Any) -> Any:
    if not isinstance(value, int | float):
        raise ValueError("an operator that needs a number is given something else")
    return value


def _text(value: Any) -> str:
    if not isinstance(value, str | int):
        raise ValueError("a function that needs text is given something else")
    return str(value).lower() if isinstance(value, bool) else str(value)


def _in_range(number: float) -> float:
    if not abs(number) < (1 << 63 if isinstance(number, int) else math.inf):
        raise ValueError("a number in it is too large")
    return number


def _member(record: Any, name: str, depth: int) -> Any:
    if isinstance(record, Record):
        return record.get(name, depth)
    if isinstance(record, Undefined):
        return Undefined(record.name and f"{record.name}.{name}")
    raise ValueError(f".{name} follows something that is not a record")


def _item(items: Any, index: Any) -> Any:
    if not (isinstance(items, list) and type(index) is int and 0 <= index < len(items)):
        raise ValueError("[...] picks no item of a list")
    return items[index]


def _choose(value: Callable[[Node], Any], condition: Node, yes: Node, no: Node) -> Any:
    return _strictly(lambda holds: value(yes if _number(holds) else no), value(condition))


def _decide(value: Callable[[Node], Any], operands: list[Node], decisive: bool) -> Any:
    """`||` and `&&`: one decisive operand settles it, even if another is undefined."""
    result: Any = not decisive
    for operand in map(value, operands):
        if isinstance(operand, Undefined):
            result = operand
        elif bool(_number(operand)) == decisive:
            return decisive
    return result


def _operate(sign: str, left: Any, right: Any) -> Any:
    if isinstance(left, list | Record) or isinstance(right, list | Record):
        raise ValueError(f"{sign} does not apply to a list or a record")
    if sign in ("is", "=?=", "isnt", "=!="):
        same = type(left) is type(right) and (isinstance(left, Undefined) or left == right)
        return same == (sign in ("is", "=?="))
    if sign in _COMPARISONS and isinstance(left, str) and isinstance(right, str):
        return _COMPARISONS[sign](left.lower(), right.lower())
    if sign == "+" and isinstance(left, str) and isinstance(right, str):
        return _concatenate(left, right)
    function = _COMPARISONS.get(sign) or _ARITHMETIC[sign]
    return _strictly(lambda *operands: _in_range(function(*map(_number, operands))), left, right)


def _divide(left: Any, right: Any) -> Any:
    if not right:
        raise ValueError("it divides by zero")
    if isinstance(left, float) or isinstance(right, float):
        return left / right
    return abs(left) // abs(right) * (1 if (left < 0) == (right < 0) else -1)


def _remainder(left: Any, right: Any) -> Any:
    if isinstance(left, float) or isinstance(right, float):
        raise ValueError("% needs whole numbers")
    return left - right * _divide(left, right)


def _concatenate(*values: Any) -> str:
    texts = [_text(value) for value in values]
    if sum(map(len, texts)) > _MAX_MADE_CHARACTERS:
        raise ValueError(f"it makes text longer than the limit of {_MAX_MADE_CHARACTERS >> 10} KiB")
    return "".join(texts)


def _call(name: str, arguments: list[Any]) -> Any:
    match name.lower(), arguments:
        case "strcat", _:
            return _strictly(_concatenate, *arguments)
        case "tolower", [text]:
            return _strictly(lambda text: _concatenate(text).lower(), text)
        case "toupper", [text]:
            return _strictly(lambda text: _concatenate(text).upper(), text)
        case "isundefined", [value]:
            return isinstance(value, Undefined)
        case "size", [str() | list() as sized]:
            return len(sized)
        case "member", [value, list() as items]:
            alike = [item for item in items if isinstance(item, str) == isinstance(value, str)]
            return _strictly(lambda value: any(_operate("==", value, item) is True for item in alike), value)
    raise ValueError(f"{name}() with these arguments is not a function that gpuce evaluates")


_WORDS = {"true": True, "false": False, "undefined": Undefined()}
_PREFIXES: dict[str, Callable[[Any], Any]] = {
    "-": lambda value: -_number(value),
    "+": lambda value: +_number(value),
    "!": lambda value: not _number(value),
}
_COMPARISONS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": _divide,
    "%": _remainder,
}
