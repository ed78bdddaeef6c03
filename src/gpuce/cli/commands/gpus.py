"""`gpuce gpus`."""

from __future__ import annotations

import sys
import time
from collections import Counter

from gpuce.api import calls
from gpuce.api.types import DeviceView
from gpuce.cli.cardtext import card_cells
from gpuce.cli.output import note, print_json, print_table, tally
from gpuce.cli.parsing import Parser, command, duration
from gpuce.cli.terminal import CLEAR_SCREEN
from gpuce.connections.opening import open_connection
from gpuce.system.context import outside_job


@command("machine", "show each device, and who or what is using it", remote=True)
def main(parser: Parser, arguments: list[str]) -> int:
    parser.examples("gpuce gpus", "gpuce gpus --watch", "gpuce gpus --on all", "gpuce gpus --json")
    parser.add_argument(
        "--on", metavar="TARGET", help="one, or a,b or all (default: local, or $GPUCE_TARGET)"
    )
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
                print(CLEAR_SCREEN + time.strftime("%H:%M:%S"))
            _print_devices(devices, several=target == "all" or "," in (target or ""))
        if pause is None:
            return 0
        sys.stdout.flush()
        time.sleep(pause)


def _print_devices(devices: list[DeviceView], several: bool) -> None:
    """With `several` places, one that is out of reach has a row with only its reason."""
    rows = [{"ON": device["target"] if several else None, **card_cells(device)} for device in devices]
    if rows:
        # A column of which nothing is known is left out.
        header = [title for title in rows[0] if any(row[title] is not None for row in rows)]
        # Scripts count on the columns in a pipe.
        header = [title for title in header if title != "QUEUES" or sys.stdout.isatty()]
        print_table(header, [[row[title] for title in header] for row in rows], state_column=-2)
    print(tally(Counter(device["state"] for device in devices)) or "no devices that you may use")
    if queues := "" if sys.stdout.isatty() else _queues(devices):
        sys.stdout.flush()
        note(f"queues: {queues}")


def _queues(devices: list[DeviceView]) -> str:
    """Such as `gpu (3 free, 5 allocated); debug (1 free)`."""
    states: dict[str, Counter[str]] = {}
    for device in devices:
        for queue in device.get("queues") or ():
            states.setdefault(queue, Counter())[device["state"]] += 1
    return "; ".join(f"{queue} ({tally(counts)})" for queue, counts in states.items())
