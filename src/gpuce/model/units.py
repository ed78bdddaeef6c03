"""Sizes and durations as people write them. A unit is always required."""

from __future__ import annotations

import re

_SIZE_UNITS = {"K": 1 << 10, "M": 1 << 20, "G": 1 << 30, "T": 1 << 40}
_TIME_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_NUMBER = r"\d{1,15}(?:\.\d{1,9})?"
MAX_SECONDS = 3650 * 86400
MAX_BYTES = 1 << 60


def parse_size(value: object) -> int:
    """`24G`, `1.5 GiB` or `512mb` in bytes. Every prefix is binary."""
    match = re.fullmatch(rf"({_NUMBER})\s*([KMGT])(?:I?B)?", str(value).strip().upper())
    if not match:
        raise ValueError(f"{value!r} is not a size; write a number and a unit, such as 512M or 24G")
    size = round(float(match[1]) * _SIZE_UNITS[match[2]])
    if size > MAX_BYTES:
        raise ValueError(f"{value!r} is more than any machine has")
    return size


def parse_duration(value: object) -> float:
    """`90s`, `1h30m`, `02:00:00` or `2-00:00:00` in seconds."""
    text = str(value).strip().lower()
    part = rf"({_NUMBER})\s*(d(?:ays?)?|h(?:ours?|rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?)\s*"
    seconds: float
    if clock := re.fullmatch(r"(?:(\d{1,9})-)?(\d{1,9}):([0-5]\d):([0-5]\d)", text):
        seconds = sum(int(clock[n + 1] or 0) * unit for n, unit in enumerate(_TIME_UNITS.values()))
    elif re.fullmatch(rf"(?:{part}){{1,4}}", text):
        seconds = sum(float(number) * _TIME_UNITS[unit[0]] for number, unit in re.findall(part, text))
    elif re.fullmatch(r"\d+:\d+", text):
        raise ValueError(f"{value!r} could be hours or minutes; write it with a unit, or as HH:MM:SS")
    else:
        raise ValueError(f"{value!r} is not a duration; write it with a unit, such as 90s, 30m, 2h or 2d")
    if seconds > MAX_SECONDS:
        raise ValueError(f"{value!r} is longer than the limit of ten years")
    return seconds


def format_size(size: float) -> str:
    unit = next((unit for unit in "TGM" if size >= _SIZE_UNITS[unit]), "K")
    return f"{size / _SIZE_UNITS[unit]:.1f}".removesuffix(".0") + unit


def format_duration(seconds: float) -> str:
    """The two largest units, as in `1h05m`."""
    if seconds < 10:
        return f"{seconds:.1f}".removesuffix(".0") + "s"
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    for large, unit, small, subunit in (days, "d", hours, "h"), (hours, "h", minutes, "m"):
        if large:
            return f"{large}{unit}{small:02}{subunit}" if small else f"{large}{unit}"
    if minutes:
        return f"{minutes}m{seconds:02}s" if seconds else f"{minutes}m"
    return f"{seconds}s"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")
