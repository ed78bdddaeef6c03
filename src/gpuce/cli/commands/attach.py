"""`gpuce attach`."""

from __future__ import annotations

import argparse

from gpuce.cli.jobtext import state_in_words
from gpuce.cli.output import note
from gpuce.cli.parsing import Parser, command
from gpuce.connections.opening import open_connection
from gpuce.model.errors import GpuceError, Refused
from gpuce.system.localtext import for_daemon

_CUT_SHORT = 125


@command("jobs", "open a shell beside a running job", remote=True)
def main(parser: Parser, arguments: list[str]) -> int:
    parser.usage = "%(prog)s [--wait] ID [-- COMMAND...]"
    parser.description = (
        "Open a shell, or run a command, beside a running job, with its devices, folder and variables. It is\n"
        "ended when the job is. Exits with the command's status, or 125 if the job or the link ended first."
    )
    parser.examples("gpuce attach 12", "gpuce attach 12 -- nvidia-smi", "gpuce attach --wait 12")
    parser.add_argument("id", metavar="ID", help="one of your jobs")
    parser.add_argument("--wait", action="store_true", help="wait for a job that is still in the queue")
    rest = parser.add_argument(
        "words", nargs=argparse.REMAINDER, metavar="COMMAND", help="default: your shell"
    )
    rest.required = False
    parsed = parser.parse(_options_first(arguments))
    words = parsed.words[parsed.words[:1] == ["--"] :]

    from gpuce.cli.attaching import Attachment
    from gpuce.cli.foreground import RELAYED
    from gpuce.cli.visiting import Visitor
    from gpuce.system.signals import HeldSignals

    visitor = Visitor(open_connection(), parsed.id)
    job = visitor.job["id"]
    with visitor.stay(patient=parsed.wait) as stay:
        if stay is None:
            raise Refused(state_in_words(visitor.job))
        try:
            with HeldSignals(RELAYED) as signals:
                ending = Attachment(stay, for_daemon(words)).until_the_end(signals)
        except GpuceError as error:
            ending = {"problem": str(error)}
    if "over" in ending:
        note(f"job {job} has ended, and so has all that ran beside it")
        return _CUT_SHORT
    if "problem" in ending:
        note(ending["problem"])
    elif "status" not in ending:
        note(state_in_words(visitor.job) if visitor.has_ended() else f"the connection to job {job} was lost")
    return ending.get("status", _CUT_SHORT)


def _options_first(arguments: list[str]) -> list[str]:
    """argparse would take an option that follows the id for the command's first word."""
    end = 1
    while end < len(arguments) and arguments[end].startswith("-") and arguments[end] != "--":
        end += 1
    return (
        arguments
        if "".join(arguments[:1]).startswith("-")
        else [*arguments[1:end], *arguments[:1], *arguments[end:]]
    )
