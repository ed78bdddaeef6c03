"""What the commands from `cancel` to `purge` share."""

from __future__ import annotations

from typing import Any

from gpuce.api.calls import JobFilter, Verb
from gpuce.cli.output import note, print_json, warn
from gpuce.cli.parsing import Parser, selection
from gpuce.connections.base import Connection
from gpuce.connections.local import SocketConnection
from gpuce.connections.opening import open_connection
from gpuce.model.units import counted

# Most programs end at once, and then the next command shows them as cancelled.
_CANCEL_SECONDS = 2.0


def control_jobs(parser: Parser, arguments: list[str], verb: Verb, done: str, usual_state: str) -> int:
    parser.examples(
        f"gpuce {verb} 12 15-20",
        f"gpuce {verb} sweep:12 --state {usual_state}",
        f"gpuce {verb} --name train",
        *["gpuce purge --older-than 30d"] * (verb == "purge"),
    )
    parser.add_selection("all your jobs that this applies to")
    parser.add_json()
    parsed = parser.parse(arguments)
    return carry_out(open_connection(), verb, selection(parsed), done, parsed.json)


def carry_out(
    connection: Connection,
    verb: Verb,
    wanted: JobFilter,
    done: str,
    as_json: bool,
    options: dict[str, Any] | None = None,
) -> int:
    result = connection.control(verb, wanted, options)
    if (
        verb == "cancel"
        and not connection.wait(result["changed"], timeout=_CANCEL_SECONDS, strict=False)["done"]
    ):
        done = "stopping"
    if as_json:
        print_json(result)
    elif result["count"]:
        listed = ", ".join(result["changed"][:10]) + (", ..." if len(result["changed"]) > 10 else "")
        print(
            f"{done} job {listed}"
            if result["count"] == 1
            else f"{done} {counted(result['count'], 'job')}: {listed}"
        )
    elif not result["problems"]:
        shared = isinstance(connection, SocketConnection) and connection.home.system
        own = " among your own jobs; an administrator can name others' with --user"
        note(
            f"there was nothing to {verb}"
            + own * (shared and wanted["ids"] is None and wanted["user"] is None)
        )
    warn(result["warnings"])
    for problem in result["problems"]:
        note(problem)
    return 2 if result["problems"] else 0
