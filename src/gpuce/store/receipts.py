"""Receipts are written by their jobs' owners, so none is believed before its shape is checked."""

from __future__ import annotations

from typing import Any

import msgspec

from gpuce.model.attempt import Receipt

_TIMES = "started_at", "ended_at", "seconds"


def checked(document: Any) -> Receipt | None:
    try:
        receipt = msgspec.convert(document, Receipt)
    except (msgspec.ValidationError, UnicodeError):
        return None
    return (
        receipt if _bounded(receipt, 1e18) and _bounded([document.get(key) for key in _TIMES], 1e10) else None
    )


def _bounded(value: Any, most: float) -> bool:
    """False for NaN too."""
    if isinstance(value, dict | list):
        return all(_bounded(item, most) for item in (value.values() if isinstance(value, dict) else value))
    return not isinstance(value, int | float) or -most < value < most
