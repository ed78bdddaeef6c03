"""`gpuce output`."""

from __future__ import annotations

import os

from gpuce.cli.output import note, print_json, printable, warn
from gpuce.cli.parsing import Parser, command
from gpuce.connections.opening import open_connection
from gpuce.connections.outputs import fetch_outputs


@command("jobs", "fetch the output files of a job's sandbox", remote=True)
def main(parser: Parser, arguments: list[str]) -> int:
    parser.examples("gpuce output 12", "gpuce wait 12; gpuce output 12 --dir results")
    parser.add_argument("id", metavar="ID")
    parser.add_argument("--dir", metavar="D", help="the folder to put them in (default: job-ID)")
    parser.add_json()
    parsed = parser.parse(arguments)
    connection = open_connection()
    job = connection.show(parsed.id)
    paths = fetch_outputs(connection, job, os.path.expanduser(parsed.dir or f"job-{job['id']}"))
    warn(job["warnings"])
    if parsed.json:
        print_json(paths)
    elif paths:
        print("\n".join(map(printable, paths)))
    else:
        note(f"job {job['id']} has no output files; it ran in {job['cwd']}")
    return 0
