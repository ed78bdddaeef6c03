"""`gpuce output` and `gpuce blahp`."""

from __future__ import annotations

import os
import sys

from gpuce.cli import main
from gpuce.cli.output import note, print_json, printable
from gpuce.cli.parsing import Parser
from gpuce.connections.opening import open_connection
from gpuce.connections.outputs import fetch_outputs


def output(parser: Parser, arguments: list[str]) -> int:
    parser.examples("gpuce output 12", "gpuce wait 12; gpuce output 12 --dir results")
    parser.add_argument("id", metavar="ID")
    parser.add_argument("--dir", metavar="D", help="the folder to put them in (default: job-ID)")
    parser.add_json()
    parsed = parser.parse(arguments)
    connection = open_connection()
    job = connection.show(parsed.id)
    paths = fetch_outputs(connection, job, os.path.expanduser(parsed.dir or f"job-{job['id']}"))
    for warning in job["warnings"]:
        note(f"warning: {warning}")
    if parsed.json:
        print_json(paths)
    elif paths:
        print("\n".join(map(printable, paths)))
    else:
        note(f"job {job['id']} has no output files; it ran in {job['cwd']}")
    return 0


def blahp(parser: Parser, arguments: list[str]) -> int:
    from gpuce.grid.requests import BlahCommands
    from gpuce.grid.server import BlahServer

    parser.examples("printf 'COMMANDS\\nQUIT\\n' | gpuce blahp")
    parser.parse(arguments)
    BlahServer(BlahCommands(os.environ), sys.stdout.buffer).serve(sys.stdin.buffer)
    return 0


def blahp_main() -> int:
    """`gpuce-blahp`, for clients that take a bare path."""
    return main(["blahp", *sys.argv[1:]])
