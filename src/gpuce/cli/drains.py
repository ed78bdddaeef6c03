"""What `gpuce drain` and `gpuce undrain` share."""

from __future__ import annotations

from gpuce.api import calls
from gpuce.cli.output import print_json
from gpuce.cli.parsing import Parser
from gpuce.connections.opening import open_connection


def set_drain(parser: Parser, arguments: list[str], now: str) -> int:
    parser.add_argument(
        "what", nargs="+", metavar="DEVICE|TARGET", help="an index, a UUID or a target's name"
    )
    parser.add_json()
    parsed = parser.parse(arguments)
    connection = open_connection()
    names = [
        name
        for what in parsed.what
        for name in connection.call(calls.DRAIN, {"what": what, "reason": parsed.reason})
    ]
    print_json(names) if parsed.json else print("\n".join(f"{name} is {now}" for name in names))
    return 0
