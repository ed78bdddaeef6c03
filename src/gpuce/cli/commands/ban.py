"""`gpuce ban`."""

from __future__ import annotations

from gpuce.api import calls
from gpuce.cli.output import local_time, print_json, print_table, printable
from gpuce.cli.parsing import Parser, command
from gpuce.connections.local import SocketConnection
from gpuce.model.errors import Refused


@command("site", "shut a subject or user out and cancel their jobs, or list the bans")
def main(parser: Parser, arguments: list[str]) -> int:
    parser.examples(
        "gpuce ban https://iam.example.org/,a1b2c3 --reason 'stolen token'", "gpuce ban dteam007", "gpuce ban"
    )
    parser.add_argument("who", nargs="?", metavar="SUBJECT|USER", help="a subject is written ISSUER,SUB")
    parser.add_argument("--reason", default="", help="a note, which only administrators see")
    parser.add_json()
    parsed = parser.parse(arguments)
    connection = SocketConnection()
    if parsed.who is not None:
        count = connection.call(calls.BAN, {"who": parsed.who, "reason": parsed.reason})
        said = f"banned {printable(parsed.who)}, and cancelled {count:,} job{'s' * (count != 1)}"
        print_json({"banned": parsed.who, "cancelled": count}) if parsed.json else print(said)
    elif parsed.reason:
        raise Refused("whom? Give a subject or a user")
    elif parsed.json:
        print_json(connection.call(calls.BANS, {}))
    else:
        rows = [
            [
                local_time(ban["banned_at"]),
                ban["banned_by"],
                ban["reason"] or None,
                ban["user"] or ban["subject"],
            ]
            for ban in connection.call(calls.BANS, {})
        ]
        print_table(["SINCE", "BY", "REASON", "WHO"], rows) if rows else print("nobody is banned")
    return 0
