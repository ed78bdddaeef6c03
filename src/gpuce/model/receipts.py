"""Receipts are written by their jobs' owners, so none is believed before its shape is checked."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import msgspec

from gpuce.model.attempt import Receipt

_TIMES = "started_at", "ended_at", "seconds"


def checked(document: Any) -> Receipt | None:
    try:
        receipt = msgspec.convert(document, Receipt)
    except (msgspec.ValidationError, UnicodeError):
        return None
    plausible = _bounded(receipt.values(), 1e18) and _bounded(map(receipt.get, _TIMES), 1e10)
    return receipt if plausible else None


def _bounded(values: Iterable[Any], most: float) -> bool:
    """False for NaN too."""
    for value in values:
        kind = type(value)
        if kind is float or kind is int:
            if not -most < value < most:
                return False
        elif (kind is list or kind is dict) and not _bounded(value.values() if kind is dict else value, most):
            return False
    return True
