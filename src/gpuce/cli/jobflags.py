"""The job options as flags, for `run` and `submit`."""

from __future__ import annotations

import argparse

from gpuce.api.options import ALIASES, GROUPS, OPTIONS, Option, Options, flag
from gpuce.cli.parsing import Parser
from gpuce.model.errors import Refused


def parse_job(parser: Parser, arguments: list[str]) -> tuple[argparse.Namespace, list[str], Options]:
    """The command's own arguments, the job's command, and the job options that were given."""
    split = arguments.index("--") if "--" in arguments else len(arguments)
    ours, command = arguments[:split], arguments[split + 1 :]
    for title, options in GROUPS.items():
        group = parser.add_argument_group(title)
        for option in options:
            if option.metavar is None:
                group.add_argument(
                    *_flags(option), dest=option.name, help=option.help, action="store_true", default=None
                )
            else:
                action = "append" if option.many else "store"
                group.add_argument(
                    *_flags(option), dest=option.name, help=option.help, action=action, metavar=option.metavar
                )
    parser.add_argument("words", nargs="*", help=argparse.SUPPRESS)
    if split == len(arguments):
        # The flags of a command that lacks its `--` must not be reported as unknown to us.
        words = parser.parse_known_args(ours)[0].words
        if words and not is_job_file(words[0]):
            raise needs_dashes(parser, words)
    parsed = parser.parse(ours)
    given = {option.name: getattr(parsed, option.name) for option in OPTIONS.values()}
    return parsed, command, {name: value for name, value in given.items() if value is not None}


def is_job_file(word: str) -> bool:
    return word.lower().endswith((".toml", ".jdl"))


def needs_dashes(parser: Parser, words: list[str]) -> Refused:
    return Refused(f"put -- before the command, as in `{parser.prog} [options] -- {words[0]} ...`")


def _flags(option: Option) -> list[str]:
    aliases = [alias for alias, name in ALIASES.items() if name == option.name]
    return list(dict.fromkeys(map(flag, [option.name, *aliases])))
