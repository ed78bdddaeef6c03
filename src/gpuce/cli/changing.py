"""What `update` and `retry` share."""

from __future__ import annotations

from typing import Literal

from gpuce.cli.controls import carry_out
from gpuce.cli.jobflags import add_job_options, given_options
from gpuce.cli.parsing import Parser, selection
from gpuce.connections.opening import open_connection
from gpuce.submitting.changes import changes


def change_jobs(parser: Parser, arguments: list[str], verb: Literal["update", "retry"], done: str) -> int:
    parser.usage = "%(prog)s ID... [job options]"
    parser.add_selection("all your jobs that this applies to", by_name=False)
    parser.add_argument("--unset", action="append", default=[], metavar="OPTION", help="take an option away")
    parser.add_json()
    add_job_options(parser, to_change=True)
    parsed = parser.parse(arguments)
    options = given_options(parsed)
    # As in every other command, --name chooses jobs, unless ids have done so.
    if parsed.ids:
        parsed.name = None
    else:
        options.pop("name", None)
    connection = open_connection()
    asked = changes(options, (name.lstrip("-") for name in parsed.unset), connection.environ)
    return carry_out(connection, verb, selection(parsed), done, parsed.json, asked)
