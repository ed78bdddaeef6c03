"""Options' values as a person would type them. Each reads back as exactly the same value."""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from typing import Any

from gpuce.model.units import format_duration, format_size, parse_duration, parse_size


def as_typed(name: str, value: Any) -> Any:
    """From the job model's value to a job file's."""
    if name in ("gpu_mem", "mem"):
        short = format_size(value)
        return short if parse_size(short) == value else _decimal(value / 1024) + "K"
    if name in ("time", "grace"):
        short = format_duration(value)
        return short if parse_duration(short) == value else _decimal(value) + "s"
    if name == "signal":
        return f"{value[0].removeprefix('SIG')}@{as_typed('time', value[1])}"
    if name == "resume_on":
        return ",".join(value)
    return list(value) if isinstance(value, tuple) else value


def as_flags(options: Mapping[str, Any]) -> str:
    """For a shell. None takes an option away, as `retry` and `update` do."""
    words = []
    for name, value in options.items():
        spelt = name.replace("_", "-")
        if value is None:
            words += ["--unset", spelt]
        elif value is True:
            words.append(f"--{spelt}")
        else:
            for one in map(str, value if isinstance(value, list) else [value]):
                words += [f"--{spelt}={one}"] if one.startswith("-") else [f"--{spelt}", one]
    return shlex.join(words)


def _decimal(number: float) -> str:
    return f"{number:.9f}".rstrip("0").removesuffix(".")
