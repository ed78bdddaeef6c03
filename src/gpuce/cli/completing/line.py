"""Where a half-typed command line has got to, and so what may come next."""

from __future__ import annotations

import argparse
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib import import_module
from typing import Literal, NamedTuple, NoReturn

from gpuce.api.options import OPTIONS, RESUMABLE, flag
from gpuce.cli import command_names, commands, load_command
from gpuce.cli.completing.lookups import Lookups
from gpuce.cli.parsing import Parser
from gpuce.model.parsers import OneOf
from gpuce.model.states import FINAL, UNFINISHED, VERBS, State
from gpuce.model.tokens import SCOPES

_BEFORE_COMMAND = {
    "--pretend": "use N pretend GPUs",
    "--server": "use the queue at this URL",
    "--version": "print the version",
    "--help": "list the commands",
}
_VARIABLES = {"--pretend": "GPUCE_PRETEND", "--server": "GPUCE_SERVER"}
# The jobs that are offered to a command. Any other gets them all.
_STATES = {
    **VERBS,
    "attach": {State.RUNNING, State.SUSPENDED},
    "forward": UNFINISHED,
    "wait": UNFINISHED,
    "output": FINAL,
    "logs": set(State) - {State.WAITING, State.HELD},
}
_ONE_JOB_ONLY = {"show", "output", "attach", "forward"}
# The values of options whose parsers do not list them.
_FIXED = {
    "state": list(State),
    "scope": SCOPES,
    "resume_on": RESUMABLE,
    "unset": [flag(name)[2:] for name, option in OPTIONS.items() if option.change != "never"],
}
_IDS = re.compile(r"(sweep:)?[0-9][0-9,-]*")
# Only such a word is offered, since it needs no quotes in any shell.
_PLAIN = re.compile(r"[\w.,:/@+-][\w.,:/@+=-]*")


class TabOffer(NamedTuple):
    """Words with their remarks, or else what the shell is to find by itself."""

    kind: Literal["words", "files", "folders", "programs"] = "words"
    words: Mapping[str, str] = {}


class _ArgumentsKnown(Exception):
    pass


class _UnusedParser(Parser):
    """It stops a command as soon as that has declared its arguments."""

    def parse_known_args(self, *args: object, **kwargs: object) -> NoReturn:
        raise _ArgumentsKnown


def complete(words: list[str]) -> TabOffer:
    """`words` follow `gpuce`. The last is the one being typed, and may be empty."""
    *before, typed = words
    offer = _offer(before, typed)
    fitting = (word for word in offer.words if word.startswith(typed) and _PLAIN.fullmatch(word))
    return offer._replace(words={word: offer.words[word] for word in fitting})


def _offer(before: list[str], typed: str) -> TabOffer:
    environ = dict(os.environ)
    while before and before[0].partition("=")[0] in _VARIABLES:
        name, equals, value = before.pop(0).partition("=")
        if not (equals or before):
            hosts = Lookups(environ).hosts() if name == "--server" else {}
            return TabOffer(words={f"ssh://{host}": remark for host, remark in hosts.items()})
        environ[_VARIABLES[name]] = value if equals else before.pop(0)
    if not before and typed.startswith("-"):
        return TabOffer(words=_BEFORE_COMMAND)
    if before in ([], ["help"]):
        names = [name for name in command_names() if name.startswith(typed)]
        return TabOffer(words={name: load_command(name).summary for name in names})
    name, *given = before
    if name not in command_names():
        return TabOffer()
    function = load_command(name).function
    subcommands = getattr(import_module(f"{commands.__name__}.{name}"), "SUBCOMMANDS", {})
    if given and given[0] in subcommands:
        function = subcommands[given.pop(0)][0]
    elif subcommands and not given and not typed.startswith("-"):
        return TabOffer(words={word: summary for word, (_, summary) in subcommands.items()})
    return _TypedCommand(name, function, given, Lookups(environ)).offer(typed)


class _TypedCommand:
    """One command, and the words that it has been given so far."""

    def __init__(
        self, name: str, function: Callable[[Parser, list[str]], int], given: list[str], lookups: Lookups
    ) -> None:
        self._name, self._given, self._lookups = name, given, lookups
        parser = _UnusedParser(name, name)
        with suppress(_ArgumentsKnown):
            function(parser, [])
        self._flags = {word: one for one in parser._actions for word in one.option_strings}
        self._positionals = [one for one in parser._actions if not one.option_strings]

    def offer(self, typed: str) -> TabOffer:
        takes_program = any(one.nargs == argparse.REMAINDER for one in self._positionals)
        awaited, plain = None, list[str]()
        for place, word in enumerate(self._given, 1):
            if takes_program and word == "--":
                return _program(typed) if place == len(self._given) else TabOffer("files")
            if word.startswith("-"):
                awaited = one if (one := self._flags.get(word)) and one.nargs != 0 else None
            elif awaited:
                awaited = None
            elif takes_program and _IDS.fullmatch(word):
                continue  # It is one more for --after.
            elif takes_program and (plain or not word.lower().endswith((".toml", ".jdl"))):
                return TabOffer("files")
            else:
                plain.append(word)
        if awaited and not (awaited.nargs == "?" and typed.startswith("-")):
            return self._values(awaited, "", typed)
        if typed.startswith("-"):
            return self._option(typed)
        if takes_program and (self._name != "attach" or any(map(_IDS.fullmatch, self._given))):
            return TabOffer() if plain else _program(typed)
        for place, one in enumerate(self._positionals):
            if place == len(plain) or one.nargs in ("*", "+"):
                return self._values(one, "", typed)
        return TabOffer()

    def _option(self, typed: str) -> TabOffer:
        name, equals, value = typed.partition("=")
        if equals and name in self._flags:
            return self._values(self._flags[name], name + equals, value)
        shown = {word: one.help or "" for word, one in self._flags.items() if one.help != argparse.SUPPRESS}
        return TabOffer(words={word: text for word, text in shown.items() if word[1] == "-" or word == typed})

    def _values(self, argument: argparse.Action, head: str, typed: str) -> TabOffer:
        """`head` is the part of the word that comes before the value."""
        if argument.metavar in ("FILE", "PATH", "SRC[:DST][:ro]"):
            return TabOffer("files")
        if argument.metavar in ("DIR", "DIR[:DIR]"):
            return TabOffer("folders")
        earlier, comma, last = typed.rpartition(",")
        had = {*earlier.split(","), *(() if argument.option_strings else self._given)}
        found = self._words(argument, last)
        return TabOffer(words={head + earlier + comma + one: found[one] for one in found if one not in had})

    def _words(self, argument: argparse.Action, typed: str) -> dict[str, str]:
        option = OPTIONS.get(argument.dest)
        if option and isinstance(option.parse, OneOf):
            return dict.fromkeys(option.parse.allowed, "")
        if fixed := argument.choices or _FIXED.get(argument.dest):
            return dict.fromkeys(map(str, fixed), "")
        if argument.metavar in ("TARGET", "DEVICE|TARGET"):
            return self._lookups.targets() | ({"all": "every place"} if self._name == "gpus" else {})
        if self._name == "host" and argument.metavar == "NAME":
            return {} if "add" in self._given else self._lookups.hosts()
        if argument.metavar == "SWEEP":
            return self._lookups.ids(State, typed, jobs=False)
        if self._name == "token":
            return {}  # Its ids and its names are not jobs'.
        if argument.metavar == "ID":
            states = State if option else _STATES.get(self._name, State)
            return self._lookups.ids(states, typed, sweeps=self._name not in _ONE_JOB_ONLY)
        if argument.dest == "name" and any(one.dest == "ids" for one in self._positionals):
            return self._lookups.names(_STATES.get(self._name, State))
        return {}


def _program(typed: str) -> TabOffer:
    """Every program on the PATH would be thousands."""
    return TabOffer("programs" if typed else "files")
