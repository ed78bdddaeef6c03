"""`gpuce why`."""

from __future__ import annotations

import sys

from gpuce.api import calls
from gpuce.cli.failuretext import group_lines, job_lines
from gpuce.cli.latest import is_one_job, named_or_latest
from gpuce.cli.output import note, print_json
from gpuce.cli.parsing import Parser, command
from gpuce.connections.opening import open_connection


@command("jobs", "say why jobs wait, or why they failed", remote=True)
def main(parser: Parser, arguments: list[str]) -> int:
    parser.examples("gpuce why", "gpuce why 12", "gpuce why sweep:12")
    parser.add_argument(
        "ids", nargs="*", metavar="ID", help="a job (default: your latest), or several to group, as sweep:12"
    )
    parser.add_json()
    parsed = parser.parse(arguments)
    connection = open_connection()
    ids = named_or_latest(connection, parsed.ids)
    if not is_one_job(ids):
        explained = connection.call(calls.WHY_JOBS, {"ids": ids})
        subject = ids[0] if len(ids) == 1 else "those jobs"
        print_json(explained) if parsed.json else print("\n".join(group_lines(subject, explained)))
        return 0
    job = connection.call(calls.WHY, {"job": ids[0]})
    print_json(job) if parsed.json else print("\n".join(job_lines(job)))
    if job["sweep"] and not parsed.ids and sys.stderr.isatty():
        note(f"`gpuce why sweep:{job['sweep']}` explains its whole sweep")
    return 0
