"""Receipts are written by their jobs' owners, so none is believed before its shape is checked.

On a shared queue the readings are bounded too, by the time and the devices that the target vouches for.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any, TypeVar, cast

import msgspec

from gpuce.model.attempt import DeviceUse, Receipt
from gpuce.model.results import UnusableResult, as_result
from gpuce.model.usage import READINGS

_Number = TypeVar("_Number", int, float)

_TIMES = "started_at", "ended_at", "seconds"
# More than any node or card has.
_MOST_CPUS, MOST_DEVICES, _MOST_WATTS, _MOST_BYTES = 4096, 1024, 3000.0, 1 << 46
_MOST_POINTS, _MOST_WARNINGS = 120, 20
_LONGEST_NAME, _LONGEST_TEXT = 120, 2000


def checked(document: Any) -> Receipt | None:
    if isinstance(document, dict) and "result" in document:
        return _checked_with_result(document)
    try:
        receipt = msgspec.convert(document, Receipt)
    except (msgspec.ValidationError, UnicodeError):
        return None
    plausible = _bounded(receipt.values(), 1e18) and _bounded(map(receipt.get, _TIMES), 1e10)
    return receipt if plausible else None


def _checked_with_result(document: dict[str, Any]) -> Receipt | None:
    """A result has limits of its own, and a bad one does not spoil the rest."""
    receipt = checked({key: value for key, value in document.items() if key != "result"})
    if receipt is not None:
        try:
            receipt["result"] = as_result(document["result"])
        except UnusableResult as fault:
            receipt["warnings"] = [str(fault), *receipt.get("warnings", ())]
    return receipt


def unaccounted(receipt: Receipt) -> Receipt:
    """How it ended and what it answered, with nothing that would count as use."""
    kept = "exit_code", "signal", "cause", "message", "result", "warned", "done"
    return cast(Receipt, {key: value for key, value in receipt.items() if key in kept})


def within_holdings(receipt: Receipt) -> Receipt:
    """A checked receipt, with no reading beyond what its `seconds`, `cpus` and `devices` allow."""
    seconds = max(receipt.get("seconds") or 0.0, 0.0)
    cause, code, signal = receipt.get("cause"), receipt.get("exit_code"), receipt.get("signal")
    bounded: Receipt = {
        **receipt,
        "node": _cut(receipt.get("node"), _LONGEST_NAME),
        "exit_code": _at_most(code, 255) if code is None or code >= 0 else 255,
        "signal": _at_most(signal, 64),
        # Every user may see a job's reason code.
        "cause": cause if cause is None or re.fullmatch("[a-z_]{1,30}", cause) else "lost",
        "message": _cut(receipt.get("message"), _LONGEST_TEXT),
        "cpu_seconds": _at_most(receipt.get("cpu_seconds"), seconds * (receipt.get("cpus") or _MOST_CPUS)),
        "host_memory_bytes": _at_most(receipt.get("host_memory_bytes"), _MOST_BYTES),
        "warnings": [text[:_LONGEST_TEXT] for text in receipt.get("warnings", [])[:_MOST_WARNINGS]],
    }
    if "failed_on" in receipt:
        bounded["failed_on"] = _cut(receipt["failed_on"], _LONGEST_NAME)
    if "folder" in receipt:
        bounded["folder"] = receipt["folder"][:_LONGEST_TEXT]
    if "devices" in receipt:
        bounded["devices"] = [_within(use, seconds) for use in receipt["devices"][:MOST_DEVICES]]
    return bounded


def _within(use: DeviceUse, seconds: float) -> DeviceUse:
    bounded: DeviceUse = {
        **use,
        "uuid": _cut(use.get("uuid"), _LONGEST_NAME),
        "model": _cut(use.get("model"), _LONGEST_NAME),
        "vendor": _cut(use.get("vendor"), _LONGEST_NAME),
        "kind": "mic" if use.get("kind") == "mic" else "gpu",
        "measured_seconds": _at_most(use.get("measured_seconds"), seconds) or 0,
        "mean_utilization": _at_most(use.get("mean_utilization"), 1.0),
        "peak_utilization": _at_most(use.get("peak_utilization"), 1.0),
        "peak_memory_bytes": _at_most(use.get("peak_memory_bytes"), _MOST_BYTES),
        "energy_joules": _at_most(use.get("energy_joules"), seconds * _MOST_WATTS),
        "idle_seconds": _at_most(use.get("idle_seconds"), seconds),
    }
    if "node" in use:
        bounded["node"] = _cut(use["node"], _LONGEST_NAME)
    if "share" in use:
        bounded["share"] = _at_most(use["share"], 1.0) or 1
    if "series" in use:
        bounded["series"] = [_at_most(point, 100) for point in use["series"][:_MOST_POINTS]]
    if "unknown" in use:
        bounded["unknown"] = {
            key: why[:_LONGEST_NAME] for key, why in use["unknown"].items() if key in READINGS
        }
    return bounded


def _at_most(value: _Number | None, most: _Number) -> _Number | None:
    return None if value is None else max(min(value, most), 0)


def _cut(text: str | None, length: int) -> str | None:
    return text and text[:length]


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
