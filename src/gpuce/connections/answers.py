"""Checking what another machine answers, since nothing that it sends is trusted."""

from __future__ import annotations

from typing import cast

import msgspec

from gpuce.api.calls import Call, Params, Result
from gpuce.model.errors import Unreachable


def checked_result(call: Call[Params, Result], result: object, place: str) -> Result:
    """Keys that only a later release knows are left out."""
    try:
        return cast(Result, msgspec.convert(result, call.result))
    except (msgspec.ValidationError, UnicodeError, RecursionError) as error:
        raise Unreachable(
            f"{place} answers `{call.name}` in a way that this gpuce does not know ({plain(str(error), 200)}); "
            "use the same release at both ends"
        ) from None


def plain(text: str, most: int = 2000) -> str:
    """Its words, in a form that cannot drive a terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else "?" for c in text[:most])
