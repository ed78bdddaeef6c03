"""CREAM's endpoints, CE ids, job ids and files of job ids."""

from __future__ import annotations

import re
from typing import NamedTuple

from gpuce.api.options import Options
from gpuce.formats.text import split_lines
from gpuce.model.errors import Refused
from gpuce.textfile import read_text

HEADER = "##CREAMJOBS##"
_ENDPOINT = r"(?P<host>[A-Za-z0-9][A-Za-z0-9._-]*|\[[0-9A-Fa-f:]+\])(?::(?P<port>[0-9]{1,5}))?"
_MAX_FILE_BYTES = 64 << 20


class JobId(NamedTuple):
    endpoint: str
    number: int

    def __str__(self) -> str:
        return f"https://{self.endpoint}/CREAM{self.number:09}"

    @property
    def folder(self) -> str:
        return f"{self.endpoint.replace(':', '_')}_CREAM{self.number:09}"


def parse_endpoint(text: str) -> str:
    """As `host:port`."""
    return _endpoint(_match(f"(?:https://)?{_ENDPOINT}/?", text, "an endpoint", "HOST[:PORT]"))


def parse_job_id(text: str) -> JobId:
    pattern = f"https://{_ENDPOINT}/CREAM(?P<number>[0-9]{{1,18}})"
    match = _match(pattern, text, "a job id", "https://HOST:PORT/CREAM123456789")
    return JobId(_endpoint(match), int(match["number"]))


def parse_ce_id(text: str) -> tuple[str, Options]:
    """The endpoint, and the job options that choose the queue."""
    pattern = rf"(?:https://)?{_ENDPOINT}/cream-(?P<batch>\w+)-(?P<queue>\S+)"
    match = _match(pattern, text, "a CE id", "HOST[:PORT]/cream-BATCH-QUEUE")
    target = match["batch"]
    # A machine has one queue, but a CE id must name one.
    return _endpoint(match), {"target": target} if target == "local" else {
        "target": target,
        "queue": match["queue"],
    }


def id_lines(path: str) -> list[str]:
    return [line.strip() for line in split_lines(read_text(path, _MAX_FILE_BYTES)) if line.strip()]


def read_ids(path: str) -> list[JobId]:
    header, *lines = id_lines(path) or [""]
    if header != HEADER:
        raise Refused(f"{path} is not a file of job ids; its first line must be {HEADER}")
    return [parse_job_id(line) for line in lines if line != HEADER]


def _match(pattern: str, text: str, what: str, form: str) -> re.Match[str]:
    if match := re.fullmatch(pattern, text.strip()):
        return match
    raise Refused(f"{text[:100]!r} is not {what}; write {form}")


def _endpoint(match: re.Match[str]) -> str:
    return f"{match['host']}:{match['port'] or 8443}"
