"""`gpuce why`."""

from __future__ import annotations

from gpuce.api import calls
from gpuce.cli.jobtext import state_in_words
from gpuce.cli.output import print_json, printable
from gpuce.cli.parsing import Parser, command
from gpuce.connections.opening import open_connection


@command("jobs", "say why a job waits, or why it ended", remote=True)
def main(parser: Parser, arguments: list[str]) -> int:
    parser.examples("gpuce why 12")
    parser.add_argument("id", metavar="ID")
    parser.add_json()
    parsed = parser.parse(arguments)
    job = open_connection().call(calls.WHY, {"job": parsed.id})
    if parsed.json:
        print_json(job)
    else:
        print("\n  ".join(map(printable, [state_in_words(job), *job["details"]])))
    return 0
