"""`gpuce gpus`."""

from __future__ import annotations

import sys
import time
from collections import Counter

from gpuce.api import calls
from gpuce.api.types import DeviceView
from gpuce.cli.output import print_json, print_table, tally
from gpuce.cli.parsing import Parser, command, duration
from gpuce.connections.opening import open_connection
from gpuce.model.units import format_size
from gpuce.system.context import outside_job

_CLEAR_SCREEN = "\x1b[H\x1b[J"


@command("machine", "show each device, and who or what is using it", remote=True)
def main(parser: Parser, arguments: list[str]) -> int:
    parser.examples("gpuce gpus", "gpuce gpus --watch", "gpuce gpus --json")
    parser.add_target()
    parser.add_argument(
        "--watch",
        "-w",
        nargs="?",
        const="2s",
        metavar="TIME",
        help="refresh until Ctrl-C (default: every 2s)",
    )
    parser.add_json()
    parsed = parser.parse(arguments)
    pause = None if parsed.watch is None else max(duration("--watch", parsed.watch), 0.1)
    connection = open_connection()
    environ = outside_job(connection.environ)
    target = parsed.on or environ.get("GPUCE_TARGET")
    while True:
        devices = connection.call(calls.GPUS, {"target": target, "environ": environ, "required": True})
        if parsed.json:
            print_json(devices)
        else:
            if pause and sys.stdout.isatty():
                print(_CLEAR_SCREEN + time.strftime("%H:%M:%S"))
            _print_devices(devices)
        if pause is None:
            return 0
        sys.stdout.flush()
        time.sleep(pause)


def _print_devices(devices: list[DeviceView]) -> None:
    rows = [_row(device) for device in devices]
    if rows:
        # A column of which nothing is known is left out.
        header = [title for title in rows[0] if any(row[title] is not None for row in rows)]
        print_table(header, [[row[title] for title in header] for row in rows], state_column=-2)
    print(tally(Counter(device["state"] for device in devices)) or "no devices that you may use")


def _row(device: DeviceView) -> dict[str, object]:
    load, heat = device["utilization"], device["temperature"]
    sizes = [size for size in (device["memory_used_bytes"], device["memory_bytes"]) if size is not None]
    return {
        "NODE": None if device["target"] == "local" else device["node"],
        "GPU": _name(device),
        "MODEL": device["model"],
        "MEMORY": device["memory_bytes"] and "/".join(format_size(size) if size else "0" for size in sizes),
        "LOAD": None if load is None else f"{load:.0%}",
        "TEMP": None if heat is None else f"{heat:.0f}C",
        "STATE": device["state"],
        "REASON": device["reason"] or "",
    }


def _name(device: DeviceView) -> object:
    # A service of 0.1.1 does not say.
    if device.get("slice") and device["uuid"]:
        return f"{device['index']} {device['uuid'][:12]}"
    return f"mic{device['index']}" if device["kind"] == "mic" else device["index"]
