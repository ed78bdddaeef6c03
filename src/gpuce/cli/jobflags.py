"""The job options as flags, for `run` and `submit`."""

from __future__ import annotations

import argparse
import os

from gpuce.api.options import ALIASES, GROUPS, OPTIONS, Option, Options, flag
from gpuce.cli.output import note
from gpuce.cli.parsing import Parser
from gpuce.model.errors import Refused
from gpuce.submitting.scripts import is_script


def parse_job(parser: Parser, arguments: list[str]) -> tuple[argparse.Namespace, list[str], Options]:
    """The command's own arguments, the job's command, and the job options that were given.

    Of the first, `words` may have a job file, and `script` says whether the command starts with a script to copy.
    """
    split = arguments.index("--") if "--" in arguments else len(arguments)
    ours, command = arguments[:split], arguments[split + 1 :]
    add_job_options(parser)
    parser.add_argument("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    # What follows a script, or a command that lacks its `--`, must not be taken for options of ours.
    parsed, unknown = parser.parse_known_args(ours)
    words: list[str] = parsed.words
    before = ours[: len(ours) - len(words)]
    if words and is_job_file(words[0]):
        parsed = parser.parse(before + words[1:])
        parsed.words = [words[0], *parsed.words]
    elif unknown:
        parser.parse(before)
    parsed.script = bool(words) and not is_job_file(words[0])
    if parsed.script:
        if not is_script(words[0]):
            raise needs_dashes(parser, words)
        command, parsed.words = arguments[len(before) :], []
        _note_own_options(words)
        # Habit from sbatch would otherwise run the script in an empty sandbox.
        if parsed.output and not parsed.input and not os.environ.get("GPUCE_SERVER"):
            raise Refused(
                "gpuce's --output keeps files from a sandbox; to name the script's log, use --stdout, "
                "and for a sandbox, give its --input too"
            )
    return parsed, command, given_options(parsed)


def add_job_options(parser: Parser, to_change: bool = False) -> None:
    """Those that cannot be changed are taken even so, to be refused with a remedy, and left out of the help."""
    for title, options in GROUPS.items():
        group = parser.add_argument_group(title)
        for option in options:
            text = argparse.SUPPRESS if to_change and option.change == "never" else option.help
            if option.metavar is None:
                group.add_argument(
                    *_flags(option), dest=option.name, help=text, action="store_true", default=None
                )
            else:
                action = "append" if option.many else "store"
                group.add_argument(
                    *_flags(option), dest=option.name, help=text, action=action, metavar=option.metavar
                )


def given_options(parsed: argparse.Namespace) -> Options:
    given = {option.name: getattr(parsed, option.name) for option in OPTIONS.values()}
    return {name: value for name, value in given.items() if value is not None}


def is_job_file(word: str) -> bool:
    return word.lower().endswith((".toml", ".jdl"))


def needs_dashes(parser: Parser, words: list[str]) -> Refused:
    return Refused(f"put -- before the command, as in `{parser.prog} [options] -- {words[0]} ...`")


def _note_own_options(words: list[str]) -> None:
    own = {
        "--wait",
        "--dry-run",
        "--json",
        "--param",
        *(one for row in OPTIONS.values() for one in _flags(row)),
    }
    if found := next((word for word in words[1:] if word.partition("=")[0] in own), None):
        note(
            f"{found.partition('=')[0]} goes to {words[0]}; if it is meant for gpuce, put it before the script"
        )


def _flags(option: Option) -> list[str]:
    aliases = [alias for alias, name in ALIASES.items() if name == option.name]
    return list(dict.fromkeys(map(flag, [option.name, *aliases])))
