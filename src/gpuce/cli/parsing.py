"""What the commands' argument parsers share."""

import argparse
import os
from collections.abc import Callable
from itertools import takewhile
from typing import Literal, NamedTuple, NoReturn

from gpuce.api.calls import JobFilter, job_filter
from gpuce.model.errors import Refused
from gpuce.model.units import parse_duration
from gpuce.system.localtext import for_daemon

BEFORE_COMMAND = {"--pretend": "N", "--server": "URL"}


def _formatter(prog: str) -> argparse.HelpFormatter:
    # Without a width, argparse imports shutil, and with it three compression libraries.
    width = (os.isatty(1) and os.get_terminal_size(1).columns) or 100
    return argparse.RawDescriptionHelpFormatter(prog, max_help_position=26, width=min(width, 100))


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, does: str) -> None:
        description = does[0].upper() + does[1:] + "."
        super().__init__(
            f"gpuce {command}", description=description, formatter_class=_formatter, allow_abbrev=False
        )

    def examples(self, *lines: str) -> None:
        self.epilog = "examples:\n" + "\n".join(f"  {line}" for line in lines)

    def add_json(self) -> None:
        self.add_argument("--json", action="store_true", help="print JSON")

    def add_target(self) -> None:
        self.add_argument("--on", metavar="TARGET", help="default: local, or $GPUCE_TARGET")

    def add_period(self) -> None:
        self.add_argument(
            "--since", metavar="WHEN", help="2027-01, 2027-01-15, 2027-01-15T10:00, or an age: 30d"
        )
        self.add_argument("--until", metavar="WHEN", help="a month or a day is included to its end")
        self.add_argument("--month", metavar="YYYY-MM", help="that month only")

    def add_selection(self, all_means: str, by_name: bool = True) -> None:
        self.add_argument("ids", nargs="*", metavar="ID", help="an id, a range such as 12-40, or sweep:12")
        if by_name:
            self.add_argument("--name", help="only jobs with this name")
        self.add_argument("--state", action="append", default=[], metavar="S", help="only jobs in this state")
        self.add_argument("--older-than", metavar="TIME", help="only jobs that ended longer ago, such as 30d")
        self.add_argument("--user", metavar="U", help="only this user's jobs")
        self.add_argument("--all", "-a", action="store_true", help=all_means)

    def flags(self) -> list[str]:
        return [flag for action in self._actions for flag in action.option_strings]

    def parse(self, arguments: list[str]) -> argparse.Namespace:
        parsed, unknown = self.parse_known_args(arguments)
        # argparse would read `-gpus` as `-g pus`.
        flags = self.flags()
        for word in takewhile("--".__ne__, arguments):
            if word[:2] in flags and (meant := "-" + word.partition("=")[0]) in flags:
                raise Refused(f"unknown argument {meant[1:]}; did you mean {meant}?")
        # argparse stops collecting ids at the first option.
        if hasattr(parsed, "ids") and not any(word.startswith("-") for word in unknown):
            parsed.ids += unknown
        elif unknown:
            self._refuse(next((word for word in unknown if word.startswith("-")), unknown[0]))
        return parsed

    def _refuse(self, unknown: str) -> NoReturn:
        from gpuce.cli.foreignwords import instead_of_option

        word = unknown.partition("=")[0]
        if word in BEFORE_COMMAND:
            example = self.prog.replace(" ", f" {word} {BEFORE_COMMAND[word]} ", 1)
            raise Refused(f"{word} goes straight after gpuce, as in `{example} ...`")
        advice = instead_of_option(word, self.flags()) or f"; see `{self.prog} --help`"
        raise Refused(f"unknown argument {word}{advice}")

    def error(self, message: str) -> NoReturn:
        if message.endswith(": expected one argument"):
            flag = message.split()[1].rstrip(":").split("/")[0]
            message += f" (write {flag}=VALUE if the value starts with a dash)"
        raise Refused(f"{message}; see `{self.prog} --help`")


Section = Literal["jobs", "controls", "machine", "site"]


class CliCommand(NamedTuple):
    """`function` takes a parser and the arguments, and returns the exit status."""

    function: Callable[[Parser, list[str]], int]
    # Where `gpuce --help` lists it, and what it says there.
    section: Section
    summary: str
    # Whether it works with --server.
    remote: bool

    def run(self, name: str, arguments: list[str]) -> int:
        return self.function(Parser(name, self.summary), arguments)


def command(
    section: Section, summary: str, remote: bool = False
) -> Callable[[Callable[[Parser, list[str]], int]], CliCommand]:
    return lambda function: CliCommand(function, section, summary, remote)


def selection(parsed: argparse.Namespace, required: bool = True) -> JobFilter:
    """The arguments of `add_selection`, as the daemon takes them."""
    narrowed = {parsed.name, parsed.older_than, parsed.user} != {None}
    if required and not (parsed.ids or parsed.all or parsed.state or narrowed):
        raise Refused("which jobs? Give their ids, or --name, --state, --older-than, --user or --all")
    ids = [part for word in parsed.ids for part in word.replace(",", " ").split() or [word]]
    states = [state.strip().lower() for word in parsed.state for state in word.split(",")]
    if parsed.older_than is not None:
        duration("--older-than", parsed.older_than)
    return job_filter(
        ids or None, for_daemon(parsed.name), states, parsed.older_than, for_daemon(parsed.user)
    )


def duration(flag: str, text: str) -> float:
    try:
        return parse_duration(text)
    except ValueError as error:
        raise Refused(f"{flag}: {error}") from None
