"""What a machine's drivers answer, written down so that it can be replayed elsewhere.

A recording is for a public bug report, so it has no name of a user, host or program, and no card's own id.
"""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from contextlib import closing
from typing import Any

from gpuce import __version__
from gpuce.devices.idle import Thresholds, judge
from gpuce.devices.machine import Machine
from gpuce.devices.reader import Unanswered
from gpuce.devices.vendor import NoDriver, Vendor

FORMAT = 1
# A hive is a set of linked cards, and its id is as much the machine's own as theirs.
_UNIQUE_ID = re.compile(r"(?:(?<=unique_id )|(?<=hive_id ))[1-9]\d*")


def record(environ: Mapping[str, str]) -> dict[str, Any]:
    with closing(Machine(environ, {})) as machine:
        devices = [
            {
                "vendor": device.vendor,
                "index": device.index,
                "model": device.model,
                "memory_bytes": device.memory_bytes,
                "held_back": device.on_request,
                "state": judge(machine.read(device), Thresholds()).state,
            }
            for device in machine.discover()
        ]
        vendors = {name: _of_vendor(machine, name) for name in machine.vendors}
    files: dict[str, Any] = {}
    for recorded in vendors.values():
        files.update(recorded.pop("sysfs", {}))
    return {
        "format": FORMAT,
        "gpuce": __version__,
        "processor": os.uname().machine,
        "devices": devices,
        "vendors": {name: recorded for name, recorded in vendors.items() if recorded},
        "sysfs": _without_ids(files),
    }


def _of_vendor(machine: Machine, name: str) -> dict[str, Any]:
    """Card by card, so that one which hangs costs only its own part."""
    if name in machine.missing and not machine.missing[name].installed:
        return {}
    recorded = _part(machine, name, None)
    if cards := [_part(machine, name, index) for index in range(recorded.get("count", 0))]:
        recorded["cards"] = cards
    return recorded


def _part(machine: Machine, name: str, index: int | None) -> dict[str, Any]:
    try:
        return machine.reader.call(name, Vendor.record, index)
    except (NoDriver, Unanswered) as error:
        return {"unanswered": str(error)}


def _without_ids(files: dict[str, Any]) -> dict[str, Any]:
    """AMD's ids become small numbers. Those that were equal, as a card's partitions' are, stay so."""
    numbers: dict[int, int] = {}

    def number(unique: int) -> int:
        return numbers.setdefault(unique, len(numbers) + 1)

    def cleaned(path: str, content: Any) -> Any:
        if not isinstance(content, str):
            return content
        if path.endswith("/unique_id") and re.fullmatch("[0-9a-f]+", content):
            return f"{number(int(content, 16)):x}"
        return _UNIQUE_ID.sub(lambda found: str(number(int(found[0]))), content)

    return {path: cleaned(path, files[path]) for path in sorted(files)}
