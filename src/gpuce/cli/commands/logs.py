"""`gpuce logs`."""

from __future__ import annotations

import sys

from gpuce.cli.following import Tail
from gpuce.cli.jobtext import state_in_words
from gpuce.cli.latest import is_one_job, named_or_latest
from gpuce.cli.manylogs import copy_logs
from gpuce.cli.output import note
from gpuce.cli.parsing import Parser, command
from gpuce.connections.base import Connection
from gpuce.connections.opening import open_connection
from gpuce.model.errors import Refused


@command("jobs", "print jobs' output", remote=True)
def main(parser: Parser, arguments: list[str]) -> int:
    parser.examples("gpuce logs 12", "gpuce logs -f -n 20", "gpuce logs -n 1 sweep:12")
    parser.add_argument(
        "ids", nargs="*", metavar="ID", help="a job (default: your latest), or several, as 12-15 or sweep:12"
    )
    parser.add_argument("-f", "--follow", action="store_true", help="go on until they have ended")
    parser.add_argument("-n", "--lines", type=int, metavar="N", help="only the last N lines of each log")
    parsed = parser.parse(arguments)
    if (parsed.lines or 0) < 0:
        raise Refused("-n is a number of lines, so it cannot be negative")
    connection = open_connection()
    if is_one_job(ids := named_or_latest(connection, parsed.ids)):
        _copy_one(connection, ids[0], parsed.lines, parsed.follow)
    else:
        copy_logs(connection, ids, parsed.lines, parsed.follow)
    return 0


def _copy_one(connection: Connection, word: str, lines: int | None, follow: bool) -> None:
    job = connection.show(word)
    # Another user's job shows no paths. The daemon is left to refuse its logs, so that the audit log has that.
    if job["cwd"] is not None and job["stdout_path"] is None and job["stderr_path"] is None:
        note(f"job {job['id']} wrote to the terminal of `gpuce run`, so it has no logs")
    tail = Tail(connection, job, lines, by_attempt=sys.stdout.isatty())
    tail.copy()
    done = not follow
    while not done:
        done = connection.wait([str(job["id"])], timeout=0.2)["done"]
        tail.copy()
    if not tail.printed and job["reason"] and not follow and sys.stderr.isatty():
        note(f"no output; {state_in_words(job)}")
