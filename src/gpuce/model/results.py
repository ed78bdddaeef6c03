"""A job's result: the JSON object that it writes to `$GPUCE_RESULT`, made safe for every reader of JSON. Pure."""

from __future__ import annotations

import json
import re
import sys
from typing import Any

# Every listing carries its jobs' results, so they are for figures and not for data.
MOST_BYTES = 16 << 10
_MOST_LEVELS = 16
TOO_LARGE = f"is larger than {MOST_BYTES >> 10} KiB"
_TOO_DEEP = f"has more than {_MOST_LEVELS} levels"


class UnusableResult(Exception):
    """Its text is a warning for the job's owner."""

    def __init__(self, fault: str) -> None:
        super().__init__(f"it has no result, since $GPUCE_RESULT {fault}")


def parse_result(written: bytes) -> dict[str, Any]:
    if len(written) > MOST_BYTES:
        raise UnusableResult(TOO_LARGE)
    if not written.strip():
        raise UnusableResult("is empty")
    try:
        # Given bytes, it knows UTF-8, -16 and -32, with or without a byte-order mark.
        return as_result(json.loads(written))
    except json.JSONDecodeError as error:
        where = f"line {error.lineno}, column {error.colno}"
        raise UnusableResult(f"is not JSON ({error.msg.removesuffix(' at')} at {where})") from None
    except UnicodeError:
        raise UnusableResult("is not UTF-8") from None
    except ValueError:
        raise UnusableResult("has a number with too many digits") from None
    except RecursionError:
        raise UnusableResult(_TOO_DEEP) from None


def as_result(document: object) -> dict[str, Any]:
    if not isinstance(document, dict):
        raise UnusableResult('is not a JSON object, such as {"loss": 0.25}')
    try:
        size = len(json.dumps(document, separators=(",", ":"), ensure_ascii=False))
    except RecursionError:
        raise UnusableResult(_TOO_DEEP) from None
    if size > MOST_BYTES:
        raise UnusableResult(TOO_LARGE)
    result: dict[str, Any] = _portable(document, _MOST_LEVELS)
    return result


def _portable(value: Any, levels: int) -> Any:
    """Without what only Python takes for JSON: NaN, numbers beyond a double, and halves of characters."""
    if isinstance(value, str):
        return value if value.isascii() else re.sub("[\ud800-\udfff]", "\ufffd", value)
    if not isinstance(value, (dict, list)):
        return value if value is not None and abs(value) <= sys.float_info.max else None
    if not levels:
        raise UnusableResult(_TOO_DEEP)
    if isinstance(value, list):
        return [_portable(item, levels - 1) for item in value]
    return {_portable(key, 0): _portable(item, levels - 1) for key, item in value.items()}
