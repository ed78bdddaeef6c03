"""Checks of single values as people type them. Each returns the value, or raises ValueError."""

from __future__ import annotations

from collections.abc import Callable


def text(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{value!r} is not text; put it in quotes")
    if "\0" in value:
        raise ValueError("text cannot hold a NUL character")
    return value


def word(value: object) -> str:
    """Text that may reach a scheduler's command line, where a control character could split it."""
    stripped = text(value).strip()
    if not stripped or not stripped.isprintable() or len(stripped) > 4096:
        raise ValueError(f"{stripped[:60]!r} is empty, too long or holds a control character")
    return stripped


def switch(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"{value!r} is neither true nor false")
    return value


def whole(least: int, most: int = 1_000_000) -> Callable[[object], int]:
    def parse(value: object) -> int:
        try:
            number = int(str(value))
        except ValueError:
            raise ValueError(f"{value!r} is not a whole number") from None
        if not least <= number <= most:
            raise ValueError(f"{number} is not between {least} and {most}")
        return number

    return parse


class OneOf:
    def __init__(self, *allowed: str) -> None:
        self.allowed = allowed

    def __call__(self, value: object) -> str:
        if (choice := text(value).strip().lower().replace("-", "_")) not in self.allowed:
            raise ValueError(f"{value!r} is not one of {', '.join(self.allowed)}")
        return choice


def positive(parse: Callable[[object], float]) -> Callable[[object], float]:
    def parse_positive(value: object) -> float:
        if not (amount := parse(value)):
            raise ValueError(f"{value!r} is zero; leave it out for no limit")
        return amount

    return parse_positive


def variable(value: object) -> tuple[str, str | None]:
    """`K=V`, or `K` to copy the submitter's value."""
    name, equals, content = text(value).partition("=")
    if not name or name.split() != [name]:
        raise ValueError(f"{name!r} is not a variable's name; write NAME=VALUE")
    return name, content if equals else None


def target_names(value: object) -> list[str]:
    """From `a,b` or a list."""
    words = value if isinstance(value, (list, tuple)) else text(value).split(",")
    return list(dict.fromkeys(word(one) for one in words if str(one).strip())) or [word(value)]
