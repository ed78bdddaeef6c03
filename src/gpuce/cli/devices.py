"""`gpuce gpus`, `drain` and `undrain`."""

from __future__ import annotations

from collections import Counter

from gpuce.cli.output import print_json, print_table, tally
from gpuce.cli.parsing import Parser
from gpuce.model.units import format_size
from gpuce.shepherd.context import outside_job
from gpuce.transport import Daemon


def gpus(parser: Parser, arguments: list[str]) -> int:
    parser.examples("gpuce gpus", "gpuce gpus --json")
    parser.add_target()
    parser.add_json()
    parsed = parser.parse(arguments)
    daemon = Daemon()
    environ = outside_job(daemon.environ)
    devices = daemon.call("gpus", target=parsed.on or environ.get("GPUCE_TARGET"), environ=environ)
    if parsed.json:
        print_json(devices)
        return 0
    header = ["NODE", "GPU", "MODEL", "MEMORY", "STATE", "REASON"]
    rows = [
        [
            *(device["node"], device["index"], device["model"]),
            device["memory_bytes"] and format_size(device["memory_bytes"]),
            *(device["state"], device["reason"] or ""),
        ]
        for device in devices
    ]
    skip = all(device["target"] == "local" for device in devices)
    if rows:
        print_table(header[skip:], [row[skip:] for row in rows], state_column=-2)
    print(tally(Counter(device["state"] for device in devices)) or "no devices that you may use")
    return 0


def drain(parser: Parser, arguments: list[str]) -> int:
    parser.description = "Start no more of your jobs on a device or a target. Running jobs go on."
    parser.examples('gpuce drain 3 --reason "fan is failing"', "gpuce drain local")
    parser.add_argument(
        "--reason", metavar="TEXT", default="no reason was given", help="shown by gpus and why"
    )
    return _set_drain(parser, arguments, "drained")


def undrain(parser: Parser, arguments: list[str]) -> int:
    parser.description = "Put a drained device or target back into service."
    parser.examples("gpuce undrain 3")
    parser.set_defaults(reason=None)
    return _set_drain(parser, arguments, "back in service")


def _set_drain(parser: Parser, arguments: list[str], now: str) -> int:
    parser.add_argument(
        "what", nargs="+", metavar="DEVICE|TARGET", help="an index, a UUID or a target's name"
    )
    parser.add_json()
    parsed = parser.parse(arguments)
    daemon = Daemon()
    names = [name for what in parsed.what for name in daemon.call("drain", what=what, reason=parsed.reason)]
    print_json(names) if parsed.json else print("\n".join(f"{name} is {now}" for name in names))
    return 0
