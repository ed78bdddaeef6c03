"""`gpuce logs`."""

from __future__ import annotations

import sys

from gpuce.cli.following import Tail
from gpuce.cli.jobtext import state_in_words
from gpuce.cli.output import note
from gpuce.cli.parsing import Parser, command
from gpuce.connections.opening import open_connection


@command("jobs", "print a job's output", remote=True)
def main(parser: Parser, arguments: list[str]) -> int:
    parser.examples("gpuce logs 12", "gpuce logs -f 12")
    parser.add_argument("id", metavar="ID")
    parser.add_argument("-f", "--follow", action="store_true", help="go on until the job has ended")
    parsed = parser.parse(arguments)
    connection = open_connection()
    job = connection.show(parsed.id)
    # Another user's job shows no paths. The daemon is left to refuse its logs, so that the audit log has that.
    if job["cwd"] is not None and job["stdout_path"] is None and job["stderr_path"] is None:
        note(f"job {job['id']} wrote to the terminal of `gpuce run`, so it has no logs")
    tail = Tail(connection, job)
    tail.copy()
    done = not parsed.follow
    while not done:
        done = connection.wait([str(job["id"])], timeout=0.2)["done"]
        tail.copy()
    if not tail.printed and job["reason"] and not parsed.follow and sys.stderr.isatty():
        note(f"no output; {state_in_words(job)}")
    return 0
