"""`gpuce wait`."""

from __future__ import annotations

from gpuce.api import calls
from gpuce.api.calls import job_filter
from gpuce.cli.following import wait_for
from gpuce.cli.jobtext import print_all_json
from gpuce.cli.parsing import Parser, command, selection
from gpuce.connections.opening import open_connection
from gpuce.model.errors import Refused


@command("jobs", "wait until jobs have ended", remote=True)
def main(parser: Parser, arguments: list[str]) -> int:
    parser.description = "Wait until jobs have ended. Exits 0 if all have succeeded, and otherwise 1."
    parser.examples("gpuce wait 12 13", "gpuce wait sweep:12 && python plot.py", "gpuce wait --all")
    parser.add_selection("all your jobs that are unfinished now")
    parser.add_json()
    parsed = parser.parse(arguments)
    chosen = selection(parsed)
    connection = open_connection()
    ids = chosen["ids"]
    if ids is None or chosen != job_filter(ids):
        ids = connection.call(calls.SELECT, {**chosen, "unfinished": parsed.all})
        if not ids and parsed.name is not None and not (parsed.all or parsed.state or parsed.older_than):
            raise Refused(f"no job is named {parsed.name!r}; `gpuce ls --all` lists those that there are")
    status = wait_for(connection, ids)
    if parsed.json:
        print_all_json(connection, job_filter(ids), strict=False)
    return status
