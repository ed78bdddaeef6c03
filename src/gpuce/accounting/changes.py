"""What `gpuce usage correct --set` can change in a run."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any

from gpuce.model.errors import Refused, suggestion
from gpuce.model.units import parse_duration, parse_size
from gpuce.model.usage import HeldDevices, RunUsage
from gpuce.store.usage import storable

Change = Callable[[RunUsage], RunUsage]


def _name(text: str) -> str:
    if len(text) > 255 or not text.isprintable():
        raise ValueError("write up to 255 printable characters")
    return str(storable(text))


def _moment(text: str) -> float:
    try:
        return datetime.fromisoformat(text.upper()).timestamp()
    except (ValueError, OverflowError):
        raise ValueError(f"{text[:60]!r} is not a time; write it as 2027-01-15T10:00:00Z") from None


def _amount(text: str) -> float:
    if not text.replace(".", "", 1).isdecimal() or len(text) > 12:
        raise ValueError(f"{text[:60]!r} is not a number of up to 12 digits")
    return float(text)


def _count(text: str) -> int:
    if _amount(text) % 1:
        raise ValueError(f"{text!r} is not a whole number")
    return int(float(text))


def _nothing(text: str) -> None:
    raise ValueError("they can only be removed, with `readings=`")


# Each key's field of the run, if it is simply one; how it is read; and whether it may be empty, for unknown.
KEYS: dict[str, tuple[str | None, Callable[[str], object], bool]] = {
    "user": ("user", _name, False),
    "vo": ("vo", _name, True),
    "subject": ("subject", _name, True),
    "queue": ("queue", _name, True),
    "started": ("started_at", _moment, False),
    "ended": ("ended_at", _moment, False),
    "time": (None, parse_duration, False),
    "gpus": (None, _amount, False),
    "model": (None, _name, True),
    "readings": (None, _nothing, True),
    "cpus": ("cpus", _count, True),
    "nodes": ("nodes", _count, True),
    "cpu_time": ("cpu_seconds", parse_duration, True),
    "memory": ("host_memory_bytes", parse_size, True),
}


def parse_change(typed: Mapping[str, str]) -> Change:
    values = {key: _parse(key, text.strip()) for key, text in typed.items()}
    if {"started", "ended", "time"} <= values.keys():
        raise Refused("--set: give two of started, ended and time at most")
    return lambda run: _changed(run, values)


def _parse(key: str, text: str) -> Any:
    if key not in KEYS:
        close = suggestion(key, KEYS) or f"; choose from {', '.join(KEYS)}"
        raise Refused(f"--set: unknown key {key[:60]!r}{close}")
    _, parse, may_be_unknown = KEYS[key]
    if not (text or may_be_unknown):
        raise Refused(f"--set {key}: it needs a value")
    try:
        return parse(text) if text else None
    except ValueError as error:
        raise Refused(f"--set {key}: {error}") from None


def _changed(run: RunUsage, values: Mapping[str, Any]) -> RunUsage:
    run = run._replace(**{field: value for key, value in values.items() if (field := KEYS[key][0])})
    if "subject" in values:
        run = run._replace(verified=run.subject is not None)
    if "time" in values and "ended" in values:
        run = run._replace(started_at=run.ended_at - values["time"])
    elif "time" in values and _are_numbers(run.started_at):
        run = run._replace(ended_at=run.started_at + values["time"])
    return run._replace(holdings=tuple(_within_time(held, run) for held in _holdings(run, values)))


def _holdings(run: RunUsage, values: Mapping[str, Any]) -> list[HeldDevices]:
    holdings = list(run.holdings)
    if "gpus" in values:
        if len(holdings) > 1 and "model" not in values:
            raise Refused("--set gpus: the run held several models, so set model too")
        # Readings of one model would not describe devices that took the place of several.
        holdings = [(holdings[0] if len(holdings) == 1 else HeldDevices())._replace(devices=values["gpus"])]
    if "model" in values:
        holdings = [held._replace(model=values["model"]) for held in holdings]
    if "readings" in values:
        holdings = [HeldDevices(held.model, held.devices, held.kind) for held in holdings]
    return holdings


def _within_time(held: HeldDevices, run: RunUsage) -> HeldDevices:
    """If the devices were held for less time than was measured, the readings shrink in proportion."""
    energy = held.energy_joules
    if not _are_numbers(run.started_at, run.ended_at, held.devices, *held[3:5], energy or 0):
        return held
    seconds = held.devices * (run.ended_at - run.started_at)
    if not 0 <= seconds < held.measured_seconds - 1:
        return held
    part = seconds / held.measured_seconds
    return held._replace(
        measured_seconds=seconds,
        used_seconds=held.used_seconds * part,
        energy_joules=energy and energy * part,
    )


def _are_numbers(*values: object) -> bool:
    """A faulty run's figures need not be."""
    return all(isinstance(value, int | float) and abs(value) < 1e300 for value in values)
