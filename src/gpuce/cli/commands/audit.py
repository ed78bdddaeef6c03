"""`gpuce audit`."""

from __future__ import annotations

from gpuce.accounting.periods import ALWAYS, parse_period
from gpuce.api import calls
from gpuce.api.identity import MOST_ENTRIES, AuditEntry
from gpuce.cli.output import local_time, print_json, print_table
from gpuce.cli.parsing import Parser, command
from gpuce.connections.local import SocketConnection
from gpuce.model.errors import Refused


@command("site", "show who did what, from where, and with which token")
def main(parser: Parser, arguments: list[str]) -> int:
    parser.examples("gpuce audit --since 1d --refused", "gpuce audit --user dteam007 -n 1000 --json")
    parser.add_argument("--user", help="only what was done as this account")
    parser.add_argument("--subject", help="only what this subject did")
    parser.add_argument("--token", metavar="ID", help="only what was done with this token")
    parser.add_argument("--refused", action="store_true", help="only what was refused")
    parser.add_period()
    parser.add_argument("-n", type=int, default=100, metavar="N", help="the latest N entries (default 100)")
    parser.add_json()
    parsed = parser.parse(arguments)
    if not 1 <= parsed.n <= MOST_ENTRIES:
        raise Refused(f"-n takes a number from 1 to {MOST_ENTRIES:,}; for earlier entries, give --until")
    period = parse_period(parsed.since, parsed.until, parsed.month, None)
    entries = SocketConnection().call(
        calls.AUDIT,
        {
            "user": parsed.user,
            "subject": parsed.subject,
            "token": parsed.token,
            "refused": parsed.refused,
            "since": max(period.since, 0),
            "until": None if period.until == ALWAYS.until else max(period.until, 0),
            "limit": parsed.n,
        },
    )
    if parsed.json:
        print_json(entries)
    elif entries:
        print_table(["TIME", "USER", "FROM", "TOKEN", "WHAT"], [_row(entry) for entry in entries])
    else:
        print("no entries")
    return 0


def _row(entry: AuditEntry) -> list[str | None]:
    words = [entry["action"], *(f"{name}={value}" for name, value in entry["details"].items())]
    words += [f"by {entry['subject']}"] if entry["subject"] else []
    words += [f"refused: {entry['refused']}"] if entry["refused"] else []
    origin = entry["address"] or f"pid {entry['peer_pid']}"
    return [local_time(entry["at"]), entry["user"], origin, entry["token"], " ".join(words)]
