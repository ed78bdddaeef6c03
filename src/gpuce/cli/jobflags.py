"""The job options as flags, and where they end and the job's own command starts."""

from __future__ import annotations

import argparse
import os
import re
from itertools import takewhile

from gpuce.api.options import ALIASES, GROUPS, OPTIONS, Option, Options, flag
from gpuce.cli.output import note
from gpuce.cli.parsing import BEFORE_COMMAND, Parser
from gpuce.model.errors import Refused
from gpuce.submitting.scripts import is_script

_SHORT = {"gpus": "-g", "time": "-t", "queue": "-p", "name": "-J"}
_TAKE_IDS = "--after", "--after-any", "--after-each"
_IDS = r"(?:(?:sweep:)?[0-9]+(?:-[0-9]+)?(?:,|$))+"


def parse_job(parser: Parser, arguments: list[str]) -> tuple[argparse.Namespace, list[str], Options]:
    """The command's own arguments, the job's command, and the job options that were given.

    Of the first, `file` is a job file or None, and `script` says whether the command starts with a script to copy.
    """
    split = arguments.index("--") if "--" in arguments else len(arguments)
    command = arguments[split + 1 :]
    add_job_options(parser)
    parser.add_argument("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    ours, words = _leading_options(parser, arguments[:split])
    file = None
    if words and words[0].lower().endswith((".toml", ".jdl")):
        file, (more, words) = words[0], _leading_options(parser, words[1:])
        ours += more
    parsed = parser.parse(ours)
    parsed.file, parsed.script = file, bool(words) and is_script(words[0])
    if words and file:
        raise Refused(
            f"after a job file, put -- before the command, as in `{parser.prog} {file} -- {words[0]} ...`"
        )
    if words:
        command = words + arguments[split:]
        _note_own_options(parser, words)
    if words and not parsed.script and split < len(arguments) and not _is_program(words[0]):
        note(f"{words[0]} is taken for the program; if it is part of an option's value, quote that value")
    # Habit from sbatch would otherwise run the script in an empty sandbox.
    if parsed.script and parsed.output and not parsed.input and not os.environ.get("GPUCE_SERVER"):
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
                if not option.name.startswith("no_"):
                    # For one that the default settings turn on.
                    off = flag(f"no_{option.name}")
                    group.add_argument(
                        off, dest=option.name, help=argparse.SUPPRESS, action="store_false", default=None
                    )
            else:
                action = "append" if option.many else "store"
                group.add_argument(
                    *_flags(option), dest=option.name, help=text, action=action, metavar=option.metavar
                )


def given_options(parsed: argparse.Namespace) -> Options:
    given = {option.name: getattr(parsed, option.name) for option in OPTIONS.values()}
    return {name: value for name, value in given.items() if value is not None}


def _leading_options(parser: Parser, arguments: list[str]) -> tuple[list[str], list[str]]:
    """The options with their values, and all from the first word that is neither."""
    words: list[str] = parser.parse_known_args(arguments)[0].words
    ours = arguments[: len(arguments) - len(words)]
    # The shell has made several words of an unquoted `--after $ids`.
    ids = list(takewhile(lambda word: re.fullmatch(_IDS, word), words))
    if ids and _ends_in_ids(ours) and not is_script(ids[0]):
        more, words = _leading_options(parser, words[len(ids) :])
        ours = [*ours[:-1], " ".join([ours[-1], *ids]), *more]
    return ours, words


def _ends_in_ids(ours: list[str]) -> bool:
    apart = len(ours) > 1 and ours[-2] in _TAKE_IDS
    return apart or (bool(ours) and ours[-1].partition("=")[0] in _TAKE_IDS)


def _note_own_options(parser: Parser, words: list[str]) -> None:
    own = {*parser.flags(), *BEFORE_COMMAND} - {"-h", "--help"}
    for word in words[1:]:
        name = word[:2] if re.match("-[gt][0-9]", word) else word.partition("=")[0]
        if name in own:
            note(f"{name} goes to {words[0]}; if it is meant for gpuce, put it before {words[0]}")
            return


def _is_program(word: str) -> bool:
    places = [word] if "/" in word else [os.path.join(folder, word) for folder in os.get_exec_path()]
    return any(os.path.isfile(place) and os.access(place, os.X_OK) for place in places)


def _flags(option: Option) -> list[str]:
    aliases = [alias for alias, name in ALIASES.items() if name == option.name]
    short = [_SHORT[option.name]] if option.name in _SHORT else []
    return [*dict.fromkeys(map(flag, [option.name, *aliases])), *short]
