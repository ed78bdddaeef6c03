"""`gpuce leases`."""

from __future__ import annotations

from gpuce.api import calls
from gpuce.cli.output import local_time, print_json, print_table, printable
from gpuce.cli.parsing import Parser, command
from gpuce.connections.local import SocketConnection
from gpuce.model.errors import Refused


@command("site", "show who holds each pool account, or free one")
def main(parser: Parser, arguments: list[str]) -> int:
    parser.examples("gpuce leases", "gpuce leases end dteam007")
    parser.add_argument("action", nargs="?", choices=["end"], help="purge the accounts' jobs, and free them")
    parser.add_argument("ids", nargs="*", metavar="ACCOUNT")
    parser.add_json()
    parsed = parser.parse(arguments)
    connection = SocketConnection()
    if parsed.action == "end":
        if not parsed.ids:
            raise Refused("which accounts? `gpuce leases` lists them")
        for account in parsed.ids:
            connection.call(calls.END_LEASE, {"account": account})
            if not parsed.json:
                print(f"ended the lease of {printable(account)}")
        if parsed.json:
            print_json({"ended": parsed.ids})
    elif parsed.json:
        print_json(connection.call(calls.LEASES, {}))
    else:
        rows = [
            [
                one["account"],
                one["state"],
                one["vo"],
                one["leased_at"] and local_time(one["leased_at"]),
                one["subject"],
            ]
            for one in connection.call(calls.LEASES, {})
        ]
        header = ["ACCOUNT", "STATE", "VO", "SINCE", "SUBJECT"]
        print_table(header, rows, state_column=1) if rows else print("no issuer maps to any account")
    return 0
