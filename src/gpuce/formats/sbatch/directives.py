"""Finding a script's directives, and splitting them into options as `sbatch` does."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from gpuce.model.errors import Refused

MAX_DIRECTIVE_CHARACTERS = 64 << 10

# sbatch's options in Slurm 22.05 to 26.05. A site's plug-ins may add others.
_WITH_VALUE = {
    "account", "acctg-freq", "array", "batch", "bb", "bbf", "begin", "chdir", "cluster", "cluster-constraint",
    "clusters", "comment", "constraint", "container", "container-id", "context", "core-spec",
    "cores-per-socket", "cpu-freq", "cpus-per-gpu", "cpus-per-task", "deadline", "delay-boot", "dependency",
    "distribution", "error", "exclude", "export", "export-file", "extra", "extra-node-info", "gid", "gpu-bind",
    "gpu-freq", "gpus", "gpus-per-node", "gpus-per-socket", "gpus-per-task", "gres", "gres-flags", "hint",
    "input", "job-name", "kill-on-invalid-dep", "licenses", "mail-type", "mail-user", "mcs-label", "mem",
    "mem-bind", "mem-per-cpu", "mem-per-gpu", "mem-update", "mincpus", "network", "nodefile", "nodelist",
    "nodes", "ntasks", "ntasks-per-core", "ntasks-per-gpu", "ntasks-per-node", "ntasks-per-socket",
    "ntasks-per-tres", "open-mode", "output", "partition", "power", "prefer", "priority", "profile", "qos",
    "reservation", "resources", "runtime", "segment", "signal", "sockets-per-node", "switches",
    "tasks-per-node", "thread-spec", "threads-per-core", "time", "time-min", "tmp", "tres-bind",
    "tres-per-task", "uid", "wait-all-nodes", "wckey", "wrap",
}  # fmt: skip
# Some of these take a value, but only after `=`.
_SWITCHES = {
    "consolidate-segments", "contiguous", "exclusive", "external", "get-user-env", "help", "hold", "ignore-pbs",
    "nice", "no-kill", "no-requeue", "oom-kill-step", "overcommit", "oversubscribe", "parsable", "propagate",
    "quiet", "reboot", "requeue", "resv-ports", "spread-job", "spread-segments", "stepmgr", "test-only",
    "usage", "use-min-nodes", "verbose", "version", "wait",
}  # fmt: skip
_SYNONYMS = {"tasks-per-node": "ntasks-per-node", "cluster": "clusters"}
_SHORT = {
    "A": "account", "a": "array", "B": "extra-node-info", "b": "begin", "C": "constraint", "c": "cpus-per-task",
    "D": "chdir", "d": "dependency", "e": "error", "F": "nodefile", "G": "gpus", "H": "hold", "h": "help",
    "i": "input", "J": "job-name", "k": "no-kill", "L": "licenses", "M": "clusters", "m": "distribution",
    "N": "nodes", "n": "ntasks", "O": "overcommit", "o": "output", "p": "partition", "Q": "quiet", "q": "qos",
    "S": "core-spec", "s": "oversubscribe", "t": "time", "V": "version", "v": "verbose", "W": "wait",
    "w": "nodelist", "x": "exclude",
}  # fmt: skip
# The variables by which sbatch lets a user or a site override a script.
_NAMED_ALIKE = (
    "account", "acctg-freq", "clusters", "constraint", "core-spec", "cpus-per-gpu", "distribution", "error",
    "export", "gpu-bind", "gpu-freq", "gpus", "gpus-per-node", "gpus-per-socket", "gpus-per-task", "gres",
    "gres-flags", "hint", "input", "job-name", "mem-bind", "mem-per-cpu", "mem-per-gpu", "network", "open-mode",
    "output", "partition", "profile", "qos", "reservation", "signal", "thread-spec", "threads-per-core",
    "tres-bind", "tres-per-task", "wckey",
)  # fmt: skip
_VARIABLES = {
    "SBATCH_ARRAY_INX": "array",
    "SBATCH_MEM_PER_NODE": "mem",
    "SBATCH_TIMELIMIT": "time",
    **{"SBATCH_" + name.upper().replace("-", "_"): name for name in _NAMED_ALIKE},
    "SLURM_CLUSTERS": "clusters",
}

_FIRST_COMMAND = re.compile(r"^[^\S\n]*[^#\s]", re.M | re.A)
# sbatch still takes the old word. Without an option it is a comment here, as in most scripts that have it.
_DIRECTIVE = re.compile(r"^(?:#SBATCH|#SLURM(?=[ \t]+-))(.*)", re.M)
_WORD = re.compile(r"""\s*((?:\\.?|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|[^\s"'#\\])+)""", re.A)
_QUOTING = re.compile(r"""\\(.?)|"((?:\\.|[^"\\])*)"|'((?:\\.|[^'\\])*)'""")
_MISPLACED = re.compile(r"^[ \t]*#SBATCH[ \t]+-", re.M)
# What web pages and word processors make of a space, a hyphen or a quote.
_LOOK_ALIKE = re.compile("[\u00a0\u2000-\u2015\u2018-\u201f\u202f\u2212\ufeff]")
_FOREIGN = re.compile(r"^((?:#PBS|#BSUB|#\$)(?=[ \t]+-)|(?:#DW|#BB|#BB_LUA)(?=[ \t]+\w+[ =].*=))", re.M)


class Directive(NamedTuple):
    # sbatch's long option, without its dashes.
    name: str
    value: str | None
    # Such as `job.sbatch, line 3`.
    where: str

    @property
    def word(self) -> str:
        """As one argument of sbatch."""
        return f"--{self.name}" if self.value is None else f"--{self.name}={self.value}"

    def __str__(self) -> str:
        return f"{self.word[:80]} ({self.where})"

    def refusal(self, why: object) -> Refused:
        return Refused(f"{self.where}: {self.word[:80]}: {_look_alike(self.word) or why}")


def has_directives(text: str) -> bool:
    return any(match[1].strip() for match in _DIRECTIVE.finditer(_header(text)))


def read_directives(text: str, source: str) -> list[Directive]:
    """In their order. Only those before the first command count."""
    return list(parse_words(_words(_header(text), source)))


def from_variables(environ: Mapping[str, str]) -> list[Directive]:
    return [Directive(name, environ[one], f"${one}") for one, name in _VARIABLES.items() if environ.get(one)]


def unread_warnings(text: str, source: str) -> list[str]:
    """For lines that look like directives, and have no effect."""
    header = _header(text)
    warnings = [
        f"{source}: its {word} lines are not read; give those options to gpuce, or as #SBATCH lines"
        for word in dict.fromkeys(_FOREIGN.findall(header))
    ]
    # After a here-document has begun, they may be those of a script that this one writes.
    for match in _MISPLACED.finditer(text[: len(header)] + text[len(header) :].partition("<<")[0]):
        if not _DIRECTIVE.match(match[0]) or match.start() >= len(header):
            line = text.count("\n", 0, match.start()) + 1
            rule = "it must start its line, and come before the first command"
            return [
                *warnings,
                f"{source}, line {line}: this #SBATCH is not read, as sbatch would not: {rule}",
            ]
    return warnings


def parse_words(words: Iterable[tuple[str, str]]) -> Iterator[Directive]:
    """Each word comes with its place. As for sbatch, a value may be on the line after its option."""
    rest = list(words)[::-1]
    while rest:
        word, where = rest.pop()
        if fault := _look_alike(word.partition("=")[0] if word.startswith("--") else word[:2]):
            raise Refused(f"{where}: {word[:60]!r} is not an option; {fault}")
        if word.startswith("--") and word != "--":
            typed, equals, value = word[2:].partition("=")
            name = _long_name(typed, where)
            # Whether a plug-in's option takes a value can only be seen from what follows it.
            takes_next = name not in _SWITCHES and bool(rest) and not rest[-1][0].startswith("-")
            if equals:
                yield Directive(name, value, where)
            elif name in _WITH_VALUE or takes_next:
                yield Directive(name, _next_value(rest, word, where), where)
            else:
                yield Directive(name, None, where)
        elif word.startswith("-") and word.strip("-"):
            yield from _short_options(word, rest, where)
        elif word.lower() in ("hetjob", "packjob", ":"):
            raise Refused(f"{where}: gpuce cannot run a heterogeneous job ({word}); submit it with sbatch")
        else:
            advice = _look_alike(word) or "put a value with spaces in quotes, and # before a comment"
            raise Refused(f"{where}: {word[:60]!r} is not an option; {advice}")


def _look_alike(word: str) -> str | None:
    found = _LOOK_ALIKE.search(word)
    return found and f"it holds the character {unicodedata.name(found[0])}, as pasted text may; retype it"


def _header(text: str) -> str:
    command = _FIRST_COMMAND.search(text)
    return text[: command.start()] if command else text


def _words(header: str, source: str) -> Iterator[tuple[str, str]]:
    room, line, counted_to = MAX_DIRECTIVE_CHARACTERS, 1, 0
    for match in _DIRECTIVE.finditer(header):
        if (room := room - len(match[0])) < 0:
            raise Refused(
                f"{source}: its directives are past the limit of {MAX_DIRECTIVE_CHARACTERS >> 10} KiB"
            )
        line, counted_to = line + header.count("\n", counted_to, match.start()), match.start()
        where, place = f"{source}, line {line}", 0
        while found := _WORD.match(match[1], place):
            if not (word := _QUOTING.sub(_unquoted, found[1])):
                break  # sbatch takes an empty word for the end of the line.
            yield word, where
            place = found.end()
        if not found and match[1][place:].lstrip()[:1] in ("'", '"'):
            raise Refused(f"{where}: a quote is not closed")


def _unquoted(match: re.Match[str]) -> str:
    return match[1] if match[1] is not None else re.sub(r"\\(.)", r"\1", match[2] or match[3] or "")


def _long_name(typed: str, where: str) -> str:
    """An option may be cut short, as long as only one starts like that."""
    known = *_WITH_VALUE, *_SWITCHES
    meant = [typed] if typed in known else [name for name in known if name.startswith(typed)]
    names = sorted({_SYNONYMS.get(name, name) for name in meant})
    if len(names) > 1:
        raise Refused(f"{where}: --{typed} could be --{', --'.join(names[:6])}; write it in full")
    return names[0] if names else typed


def _short_options(word: str, rest: list[tuple[str, str]], where: str) -> Iterator[Directive]:
    for end, letter in enumerate(word[1:], 2):
        if (name := _SHORT.get(letter)) is None:
            raise Refused(f"{where}: sbatch has no option -{letter}")
        if name in _WITH_VALUE:
            yield Directive(name, word[end:] or _next_value(rest, word, where), where)
            return
        if name == "no-kill":
            yield Directive(name, word[end:] or None, where)
            return
        yield Directive(name, None, where)


def _next_value(rest: list[tuple[str, str]], option: str, where: str) -> str:
    if not rest:
        raise Refused(f"{where}: {option} needs a value")
    return rest.pop()[0]
