"""How large a submission may be, and how much of the store one user may take. docs/limits.md has the table."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from json.encoder import encode_basestring_ascii
from statistics import fmean
from typing import NamedTuple

from gpuce.api.options import flag
from gpuce.api.requests import JobRequest
from gpuce.daemon.request import Request
from gpuce.formats.sweep import by_name
from gpuce.home import Home
from gpuce.model.context import Context
from gpuce.model.errors import GpuceError, Refused, TooLarge
from gpuce.model.job import JobSpec, Principal
from gpuce.model.names import name_template
from gpuce.model.placeholders import uses_in
from gpuce.model.units import format_size
from gpuce.settings import Settings
from gpuce.settings.limits import Limits
from gpuce.store.footprints import Footprint
from gpuce.store.submissions import LARGE_BYTES
from gpuce.system import context as contexts

MOST_AWAITED = 2_000_000
_MOST_ARGUMENTS = 250_000
_MOST_PARAMETERS = 1000
_MOST_PLACEHOLDERS = 10_000
_MOST_WARNINGS = 100
_LONGEST_NAME = 16 << 10
_LONGEST_IDENTITY = 1024
_LONGEST_OPTION_LIST = 64 << 10
_LONGEST_PARAMETERS = 128 << 10
# Linux's limits on one argument or variable, and on all of them.
_LONGEST_WORD, _LONGEST_WORDS = 128 << 10, 6 << 20
_MOST_CPUS = 1 << 16
# So much of a user's `stored_size` may go to large submissions.
_LARGE_PART = 8
# A job's row and its places in the indexes, and what the store's log may take meanwhile.
_BYTES_OF_A_ROW, _BYTES_TO_SPARE = 200, 8 << 20


class StoreQuota(NamedTuple):
    """The fields of `[limits]`, with their defaults under the system daemon. A private queue has none."""

    stored_jobs: float = 5_000_000
    stored_submissions: float = 1_000_000
    stored_size: float = 2 << 30
    input_size: float = 100 << 30

    @classmethod
    def of(cls, owner: Principal, limits: Limits, shared: bool) -> StoreQuota:
        own, defaults = limits.of_user(owner), cls() if shared else cls(*[float("inf")] * len(cls._fields))
        given = {name: getattr(own, name) for name in cls._fields}
        return defaults._replace(**{name: value for name, value in given.items() if value is not None})

    def check(self, new: Footprint, others: Iterable[Footprint]) -> None:
        """`others` are what the user has stored, and what they are about to."""
        total = Footprint(*map(sum, zip(new, *others, strict=True)))
        if not new.large_size:
            total = total._replace(large_size=0)
        large = f"of submissions that are larger than {format_size(LARGE_BYTES)} each"
        for has, most, show, what, setting in (
            (total.jobs, self.stored_jobs, "{:,}".format, "jobs", "stored_jobs"),
            (total.submissions, self.stored_submissions, "{:,}".format, "submissions", "stored_submissions"),
            (total.size, self.stored_size, format_size, "of commands, names and parameters", "stored_size"),
            (total.large_size, self.stored_size / _LARGE_PART, format_size, large, "stored_size"),
        ):
            if has > most:
                raise TooLarge(
                    f"the queue stores up to {show(int(most))} {what} for you, and this would make {show(has)}; "
                    f"`gpuce purge` deletes ended jobs, or an administrator can raise {setting} under [limits]"
                )


def bounded_request(params: JobRequest, settings: Settings, target: str) -> Request:
    """It blocks."""
    _at_most(len(params["command"]), _MOST_ARGUMENTS, "arguments")
    _at_most(len(by_name(params["params"])), _MOST_PARAMETERS, "parameters")
    for name, claimed in params["identity"].items():
        _no_longer(len(str(claimed)), _LONGEST_IDENTITY, f"its {name}")
    check_context(params["context"])
    request = Request(params, settings, target)
    _at_most(len(request.values), _MOST_PARAMETERS, "parameters")

    spec, longest = request.spec, _longest_values(request)
    _no_longer(sum(len(name) + size for name, size in longest.items()), _LONGEST_PARAMETERS, "its parameters")
    _check_filled_in([*spec.command, *request.context["named"].values()], longest)
    for line in (request.lines or ()) if longest else ():
        _check_filled_in([line], longest)
    if spec.stdout or spec.stderr:
        longest["name"] = max(
            longest.get("name", 0), *(_filled_in(name, longest) for name in _names(request))
        )
    check_options(spec, longest)
    return request


def check_context(context: Context) -> None:
    if not _is_possible(context):
        raise Refused("the job's variables, umask, niceness, CPUs or limits are none that a process can have")


def check_options(spec: JobSpec, longest: Mapping[str, int]) -> None:
    """`longest` has the length of each parameter's longest value."""
    for name in "mount", "native":
        _no_longer(_stored_size(getattr(spec, name)), _LONGEST_OPTION_LIST, f"all its --{name} together")
    for name in "name", "cwd", "entrypoint", "stdout", "stderr", "notify_command":
        _no_longer(_filled_in(getattr(spec, name) or "", longest), _LONGEST_NAME, f"its {flag(name)}")


def size_of_jobs(request: Request) -> int:
    """The bytes that their names, parameters and lines will take in the store."""
    longest = _longest_values(request)
    each = fmean(_filled_in(name, longest) * (1 if name.isascii() else 4) for name in _names(request))
    for name, values in request.values.items():
        each += _stored_size([name]) + _stored_size(values) / len(values)
    if request.lines:
        each += _stored_size(request.lines) / len(request.lines)
    return int(each * request.count)


def largest_job(request: Request) -> int:
    """Roughly how long any one job's name, command and parameters can be."""
    longest = _longest_values(request)
    line = max((_filled_in(line, longest) for line in request.lines or ()), default=0)
    texts = (
        *request.spec.command,
        request.spec.name or "",
        request.spec.stdout or "",
        request.spec.stderr or "",
    )
    return line + sum(longest.values()) + sum(_filled_in(text, longest) for text in texts)


def check_room(footprint: Footprint, home: Home) -> None:
    """A store that has filled its disk may have no room left to delete anything. It blocks."""
    needed = 2 * footprint.size + _BYTES_OF_A_ROW * footprint.jobs + _BYTES_TO_SPARE
    space = os.statvfs(home.local)
    # Some file systems do not count their blocks, and say zero.
    if space.f_blocks and (free := space.f_bavail * space.f_frsize) < needed:
        raise GpuceError(
            f"the submission needs {format_size(needed)} on the disk that holds {home.base}, which has "
            f"{format_size(free)} free. Free some space, or submit fewer jobs"
        )


def first_warnings(warnings: Sequence[str]) -> tuple[str, ...]:
    more = [f"there are {len(warnings) - _MOST_WARNINGS:,} more warnings"] * (len(warnings) > _MOST_WARNINGS)
    return *warnings[:_MOST_WARNINGS], *more


def _longest_values(request: Request) -> dict[str, int]:
    return {name: max(len(value) for value in values) for name, values in request.values.items()}


def _names(request: Request) -> Iterable[str]:
    """What its jobs are named after."""
    lines = request.lines if request.lines and not request.spec.name else [None]
    return (name_template(request.spec, line) for line in lines)


def _check_filled_in(texts: Sequence[str], longest: Mapping[str, int]) -> None:
    """A few kilobytes of `{a}` and a long value would otherwise make gigabytes."""
    templates = [text for text in texts if "{" in text] if longest else []
    if templates:
        uses = sum(name in longest or name == "id" for text in templates for name in uses_in(text))
        _at_most(uses, _MOST_PLACEHOLDERS, "places for parameters")
        sizes = [_filled_in(text, longest) for text in templates]
        _no_longer(max(sizes), _LONGEST_WORD, "an argument or variable, with its parameters,")
        _no_longer(sum(sizes), _LONGEST_WORDS, "a command, with its parameters,")


def _filled_in(template: str, longest: Mapping[str, int]) -> int:
    """Its length with the longest values."""
    uses = uses_in(template) if "{" in template else ()
    return len(template) + sum(longest[name] - len(name) - 2 for name in uses if name in longest)


def _stored_size(texts: Iterable[str]) -> int:
    return sum(len(encode_basestring_ascii(text)) + 1 for text in texts)


def _is_possible(context: Context) -> bool:
    own, limits = contexts.capture()["limits"], context.get("limits", {})
    variables = context.get("environ")
    return (
        variables is not None
        and not any("\0" in name or "\0" in value for name, value in variables.items())
        and 0 <= context.get("umask", 0) <= 0o777
        and -20 <= context.get("nice", 0) < 20
        and all(0 <= cpu < _MOST_CPUS for cpu in context.get("affinity", ()))
        and all(name in own and len(pair) == 2 for name, pair in limits.items())
        # Python writes "unlimited" as -1, and from 3.15 as the largest unsigned number.
        and all(-(1 << 63) <= limit < 1 << 64 for pair in limits.values() for limit in pair)
    )


def _at_most(count: int, most: int, what: str) -> None:
    if count > most:
        raise TooLarge(f"a job may have {most:,} {what}, and this has {count:,}; put the data in a file")


def _no_longer(size: int, most: int, what: str) -> None:
    if size > most:
        raise TooLarge(f"the job is too large: {what} may have {most:,} characters, and would have {size:,}")
