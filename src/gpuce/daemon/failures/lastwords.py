"""What the end of an attempt's logs says of its failure. Pure."""

from __future__ import annotations

import re
from enum import IntEnum
from typing import NamedTuple

from gpuce.daemon.failures.shortage import ON_A_GPU, ON_THE_HOST, GpuShortage, gpu_shortage
from gpuce.formats.logtext import plain_lines

# Of each log: the lines that are read, those that may hold the cause, and those that are shown.
_READ, _SEARCHED, _SHOWN, _SHOWN_OF_THE_OTHER = 300, 80, 20, 5
_MOST_CHARACTERS, _LONGEST_CAUSE = 4000, 300

_RANK = re.compile(r"\s*(?:\[(?:rank|default)\d+\]: ?)*\s*")
_NODE = re.compile(r"^\[(?!rank|default|error|fatal)[a-z][\w.-]*\] ")
_EXCEPTION = re.compile(r"[\w.]*(?:Error|Exception|Interrupt)(?::|$)")
_COMPLAINT = re.compile(r"error|fatal|fail|abort|killed|fault|denied|not found|no such|cannot|panic", re.I)
# What a launcher or another rank says once a worker has died.
_AFTERMATH = re.compile(
    r"ChildFailedError|CalledProcessError|SignalException|Process(?:Raised|Exited)Exception"
    r"|Connection (?:closed|reset) by peer|ncclRemoteError|remote process exited"
)
_CHAINED = re.compile("During handling of the above exception|The above exception was the direct cause")
_AGENT_STOPS_WORKERS = re.compile(r"elastic.multiprocessing.api.*(?:Sending process|Unable to shutdown)")


class _Evidence(IntEnum):
    NONE = 0
    LAST_LINE = 1
    COMPLAINT = 2
    EXCEPTION = 3
    NO_GPU_MEMORY = 4


class _LogEnd(NamedTuple):
    evidence: _Evidence
    cause: str
    lines: list[str]


class LastWords(NamedTuple):
    tail: str
    # The line that best tells why it failed.
    cause: str | None = None
    gpu_shortage: GpuShortage | None = None
    lacked_host_memory: bool = False


def last_words(stdout: bytes, stderr: bytes, each_node: bool = False) -> LastWords:
    """The log that tells more comes last. A few lines of the other show how far the job had got."""
    other, telling = sorted(
        (_log_end(log, each_node) for log in (stdout, stderr)), key=lambda end: end.evidence
    )
    lines = other.lines[-_SHOWN_OF_THE_OTHER:] + telling.lines
    while sum(len(line) + 1 for line in lines) > _MOST_CHARACTERS:
        del lines[0]
    cause, on_a_gpu = telling.cause, telling.evidence is _Evidence.NO_GPU_MEMORY
    return LastWords(
        "\n".join(lines),
        cause[:_LONGEST_CAUSE] + "..." * (len(cause) > _LONGEST_CAUSE) or None,
        gpu_shortage(cause) if on_a_gpu else None,
        not on_a_gpu and bool(ON_THE_HOST.search(cause)),
    )


def _log_end(data: bytes, each_node: bool) -> _LogEnd:
    last = plain_lines(b"\n".join(data.rsplit(b"\n", _READ)[-_READ:]))
    if each_node:
        # Another node's lines begin with its name, which the job's reason has too.
        last = [_NODE.sub("", line) for line in last]
    lines = _without_torchruns_report([line for line in last if line])[-_SEARCHED:]
    if not lines:
        return _LogEnd(_Evidence.NONE, "", [])
    bare = [_RANK.sub("", line, count=1) for line in lines]
    evidence, place = _cause(bare)
    # A long aftermath must not push the cause out of sight.
    end = len(lines) if len(lines) - place <= _SHOWN else place + _SHOWN // 4
    return _LogEnd(evidence, bare[place], lines[:end][-_SHOWN:])


def _cause(lines: list[str]) -> tuple[_Evidence, int]:
    def last(pattern: re.Pattern[str], among: int = _SEARCHED) -> int | None:
        search = pattern.match if pattern is _EXCEPTION else pattern.search
        places = reversed(range(len(lines))[-among:])
        return next((n for n in places if search(lines[n]) and not _AFTERMATH.search(lines[n])), None)

    raised = last(_EXCEPTION)
    # A program may catch the lack of memory and go on, so that must be its last trouble, or have led to the last.
    short = last(ON_A_GPU, _SHOWN if raised is None else _SEARCHED)
    if short is not None and (short >= (raised or 0) or any(map(_CHAINED.search, lines[short:raised]))):
        return _Evidence.NO_GPU_MEMORY, short
    if raised is not None:
        return _Evidence.EXCEPTION, raised
    if (complained := last(_COMPLAINT, _SHOWN // 4)) is not None:
        return _Evidence.COMPLAINT, complained
    return _Evidence.LAST_LINE, len(lines) - 1


def _without_torchruns_report(lines: list[str]) -> list[str]:
    """Its own traceback and its table say only that a worker failed, unless the worker used `@record`."""
    end = next((n for n in reversed(range(len(lines))) if "errors.ChildFailedError" in lines[n]), None)
    if end is None or any("traceback : Traceback" in line for line in lines[end:]):
        return lines
    start = next((n for n in reversed(range(end)) if lines[n].startswith("Traceback (most")), end)
    return [line for line in lines[:start] if not _AGENT_STOPS_WORKERS.search(line)] or lines
