"""The job options as flags, for `run` and `submit`."""

from __future__ import annotations

import argparse
from typing import Any

from gpuce.cli.parsing import Parser
from gpuce.model.errors import Refused
from gpuce.model.options import ALIASES, GROUPS, OPTIONS, Option, flag, text

# The submitter turns these into a sandbox, so the daemon never sees them as options.
_FILES = [
    Option("input", text, "PATH", "copy these files or folders into a sandbox, and run there", many=True),
    Option("output", text, "PATTERN", "keep these files of the sandbox for `gpuce output`", many=True),
]
_NAMES = [*OPTIONS, *(option.name for option in _FILES)]


def parse_job(parser: Parser, arguments: list[str]) -> tuple[argparse.Namespace, list[str], dict[str, Any]]:
    """The command's own arguments, the job's command, and the job options that were given."""
    split = arguments.index("--") if "--" in arguments else len(arguments)
    ours, command = arguments[:split], arguments[split + 1 :]
    # Declaring a flag takes longer than the daemon takes over a submission, so only those in use are.
    typed = {word.partition("=")[0] for word in ours if word.startswith("-")}
    flags = {name: _flags(name) for name in _NAMES}
    everything = not typed <= {*parser._option_string_actions, *(f for fs in flags.values() for f in fs)} - {
        "-h",
        "--help",
    }
    for title, options in {**GROUPS, "a folder of its own": _FILES}.items():
        wanted = [option for option in options if everything or typed.intersection(flags[option.name])]
        group = parser.add_argument_group(title) if wanted else parser
        for option in wanted:
            how: dict[str, Any] = {"action": "append" if option.many else "store", "metavar": option.metavar}
            how = how if option.metavar else {"action": "store_true"}
            group.add_argument(*flags[option.name], dest=option.name, default=None, help=option.help, **how)

    parser.add_argument("words", nargs="*", help=argparse.SUPPRESS)
    words = parser.parse_known_args(ours)[0].words if everything else []
    if words and split == len(arguments) and not is_job_file(words[0]):
        raise needs_dashes(parser, words)
    parsed = parser.parse(ours)
    given = {name: value for name in _NAMES if (value := getattr(parsed, name, None)) is not None}
    return parsed, command, given


def is_job_file(word: str) -> bool:
    return word.lower().endswith((".toml", ".jdl"))


def needs_dashes(parser: Parser, words: list[str]) -> Refused:
    return Refused(f"put -- before the command, as in `{parser.prog} [options] -- {words[0]} ...`")


def _flags(name: str) -> list[str]:
    return list(dict.fromkeys([flag(name), *(flag(alias) for alias, own in ALIASES.items() if own == name)]))
