"""What targets share whose jobs run with no shepherd, from a description in JSON."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from typing import Literal

from gpuce.model.attempt import Order
from gpuce.model.errors import Refused

Stream = Literal["stdout", "stderr"]
STREAMS: tuple[Stream, ...] = "stdout", "stderr"


def require_utf8(texts: Iterable[str], system: str) -> None:
    """The text itself is left out of the message, since it may be a secret."""
    try:
        "".join(texts).encode()
    except UnicodeEncodeError:
        raise Refused(
            f"an argument or variable is not UTF-8, which is all that {system} carries; encode it, as in Base64"
        ) from None


def constraint_pairs(constraint: str | None) -> dict[str, str]:
    pairs = [part.partition("=") for part in constraint.split(",")] if constraint else []
    if not all(equals and re.fullmatch(r"\s*[\w./-]+\s*", key) for key, equals, _ in pairs):
        raise Refused(f"constraint: write it as KEY=VALUE,KEY=VALUE, not {constraint!r}")
    return {key.strip(): value.strip() for key, _, value in pairs}


def own_variables(order: Order, named: Mapping[str, str]) -> dict[str, str]:
    """Those of a shepherd's variables that are known before the job has a node."""
    spec = order["spec"]
    defaults = {"PYTHONUNBUFFERED": 1, "OMP_NUM_THREADS": spec.get("cpus")}
    return {
        "GPUCE_JOB_ID": str(order["job"]),
        "GPUCE_ATTEMPT": str(order["attempt"]),
        "GPUCE_GPU_COUNT": str(spec.get("gpus", 1)),
        **{name: str(value) for name, value in defaults.items() if value and name not in named},
    }


def open_logs(order: Order) -> None:
    """Before an attempt's first output is copied."""
    os.makedirs(os.path.dirname(order["files"]), exist_ok=True)
    for stream in STREAMS:
        append(order, stream, b"")
        if not order["append"] and os.path.isfile(path := order[stream] or os.devnull):
            os.truncate(path, 0)


def append(order: Order, stream: Stream, text: bytes) -> None:
    path = order[stream] or os.devnull
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "ab") as file:
        file.write(text)


def remark(order: Order, message: str) -> None:
    """Tells the log's reader that it is not whole."""
    append(order, "stderr", f"gpuce: {message}\n".encode(errors="replace"))
