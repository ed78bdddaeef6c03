"""`gpuce audit`."""

from __future__ import annotations

import pwd
import sys
import time
from collections.abc import Iterator

from gpuce.accounting.periods import ALWAYS, parse_period
from gpuce.api import calls
from gpuce.api.identity import MOST_ENTRIES, AuditEntry
from gpuce.cli.output import local_time, note, print_json, print_table
from gpuce.cli.parsing import Parser, command
from gpuce.connections.local import SocketConnection
from gpuce.model.errors import Refused, suggestion

_HEADER = "TIME", "USER", "FROM", "TOKEN", "WHAT"
# A terminal shows this much of a token's id: all of one that gpuce made, and enough of a `jti` for --token.
_TOKEN_SHOWN = 10


@command("site", "show who did what, from where, and with which token")
def main(parser: Parser, arguments: list[str]) -> int:
    parser.examples("gpuce audit --since 1d --refused", "gpuce audit --user dteam007 -n 1000 --json")
    parser.add_argument("--user", help="only what was done as this account")
    parser.add_argument("--subject", help="only what this subject did")
    parser.add_argument("--token", metavar="ID", help="only what was done with a token whose id starts so")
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
        print_table(_HEADER, list(_brief_rows(entries) if sys.stdout.isatty() else map(_row, entries)))
    else:
        print("no entries")
    if parsed.user and not entries:
        _mention_if_unknown(parsed.user)
    return 0


def _mention_if_unknown(user: str) -> None:
    """It is no error, since the log outlives accounts."""
    try:
        pwd.getpwnam(user)
    except (KeyError, ValueError):
        note(f"there is no user {user[:60]!r}{suggestion(user, (one.pw_name for one in pwd.getpwall()))}")


def _brief_rows(entries: list[AuditEntry]) -> Iterator[list[str | None]]:
    """Most fit a line of 80 columns. A token's subject is given only the first time."""
    this_year, seen = time.strftime("%Y-"), set()
    for entry in entries:
        bearer = entry["token"], entry["subject"]
        details = {name: value for name, value in entry["details"].items() if (name, value) != ("count", "1")}
        what = _what({**entry, "details": details, "subject": None if bearer in seen else entry["subject"]})
        seen.add(bearer)
        at, token = local_time(entry["at"]).removeprefix(this_year), entry["token"]
        yield [at, entry["user"], entry["address"] or "local", token and token[:_TOKEN_SHOWN], what]


def _row(entry: AuditEntry) -> list[str | None]:
    origin = entry["address"] or f"pid {entry['peer_pid']}"
    return [local_time(entry["at"]), entry["user"], origin, entry["token"], _what(entry)]


def _what(entry: AuditEntry) -> str:
    words = [entry["action"], *(f"{name}={value}" for name, value in entry["details"].items())]
    words += [f"by {entry['subject']}"] if entry["subject"] else []
    words += [f"refused: {entry['refused']}"] if entry["refused"] else []
    return " ".join(words)
