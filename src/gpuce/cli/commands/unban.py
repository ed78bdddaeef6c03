"""`gpuce unban`."""

from __future__ import annotations

from gpuce.api import calls
from gpuce.cli.output import print_json, printable
from gpuce.cli.parsing import Parser, command
from gpuce.connections.local import SocketConnection


@command("site", "let a banned subject or user in again")
def main(parser: Parser, arguments: list[str]) -> int:
    parser.examples("gpuce unban dteam007")
    parser.add_argument("who", metavar="SUBJECT|USER", help="as `gpuce ban` lists them")
    parser.add_json()
    parsed = parser.parse(arguments)
    SocketConnection().call(calls.UNBAN, {"who": parsed.who})
    print_json({"unbanned": parsed.who}) if parsed.json else print(f"unbanned {printable(parsed.who)}")
    return 0
