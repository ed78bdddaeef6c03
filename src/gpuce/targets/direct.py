"""What targets share whose nodes have no shepherd, or do not see the state folder."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, BinaryIO, Literal, TypeVar, cast

from gpuce.model.attempt import Order, Receipt
from gpuce.model.errors import Refused
from gpuce.model.results import UnusableResult, parse_result
from gpuce.shepherd import files
from gpuce.shepherd.environment import job_defaults, job_facts
from gpuce.shepherd.sharedlogs import empty_once
from gpuce.system import disk

T = TypeVar("T")
Stream = Literal["stdout", "stderr"]
STREAMS: tuple[Stream, ...] = "stdout", "stderr"


def require_utf8(texts: Iterable[str], system: str) -> None:
    """The text itself is left out of the message, since it may be a secret."""
    try:
        "".join(texts).encode()
    except UnicodeEncodeError:
        raise Refused(
            f"an argument or variable is not UTF-8, which is all that {system} carries; encode it, as in Base64"
        ) from None


def constraint_pairs(constraint: str | None) -> dict[str, str]:
    pairs = [part.partition("=") for part in constraint.split(",")] if constraint else []
    if not all(equals and re.fullmatch(r"\s*[\w./-]+\s*", key) for key, equals, _ in pairs):
        raise Refused(f"constraint: write it as KEY=VALUE,KEY=VALUE, not {constraint!r}")
    return {key.strip(): value.strip() for key, _, value in pairs}


def own_variables(order: Order, named: Mapping[str, str]) -> dict[str, str]:
    """Those of a shepherd's variables that are known before the job has a node."""
    return job_facts(order) | job_defaults(order, named)


def answer_in(written: bytes) -> Receipt:
    """The part of a receipt that follows from what a job wrote to `$GPUCE_RESULT`."""
    try:
        return {"result": parse_result(written)}
    except UnusableResult as fault:
        return {"warnings": [str(fault)]}


class CopiedLogs:
    """An attempt's logs, as they are copied from its node. It blocks.

    A file says how far each stream has got, and where in the log a write was about to begin. So a daemon
    that is killed at any point leaves the next one to neither lose nor repeat a byte.
    """

    def __init__(self, order: Order) -> None:
        self._order = order
        self._path = order["files"] + files.COPIED
        os.makedirs(os.path.dirname(self._path), exist_ok=True)
        self._streams: dict[str, dict[str, Any]] = disk.read_json(self._path) or {}
        self._bound_broken_writes()

    @property
    def begun(self) -> bool:
        return bool(self._streams)

    def position(self, stream: Stream, start: T) -> T:
        """What was last given to `add`, as JSON data."""
        return cast(T, self._streams.get(stream, {}).get("position", start))

    def add(self, stream: Stream, text: bytes, position: object) -> None:
        """`text` is all that follows the last position, up to this one."""
        if not self.begun:
            empty_once(self._order)
            for each in STREAMS:
                # A log that cannot be opened must not keep the other from being copied.
                with suppress(OSError), self._open(each) as file:
                    if not self._order["append"] and os.path.isfile(file.name):
                        file.truncate(0)
            if self._order["append"]:
                start = files.LogStart(self._order["attempt"], *map(self._size, STREAMS))
                files.write_log_start(self._order["files"], start)
        if text:
            self._write(stream, text)
        if self._streams.get(stream) != {"position": position}:
            self._streams[stream] = {"position": position}
            disk.write_json(self._path, self._streams)

    def _write(self, stream: Stream, text: bytes) -> None:
        state = self._streams.setdefault(stream, {})
        with self._open(stream) as file:
            copied = state.get("copied", 0)
            if "writing_at" in state:
                with open(file.name, "rb") as log:
                    log.seek(state["writing_at"])
                    found = log.read(state["writing"])
                # Another job may share the log, and have written there instead.
                copied += len(found) if text.startswith(found, copied) else 0
            if os.path.isfile(file.name):
                state |= {"copied": copied, "writing_at": file.tell(), "writing": len(text[copied:])}
                disk.write_json(self._path, self._streams)
            file.write(text[copied:])

    def _bound_broken_writes(self) -> None:
        """Both streams may go to one log, so what is written from now on is no part of a write that broke off."""
        for stream in STREAMS:
            if "writing_at" in (state := self._streams.get(stream, {})):
                arrived = max(self._size(stream) - state["writing_at"], 0)
                state["writing"] = min(state.get("writing", arrived), arrived)

    def _size(self, stream: Stream) -> int:
        try:
            return os.path.getsize(self._order[stream] or os.devnull)
        except OSError:
            return 0

    def remark(self, message: str) -> None:
        """Tells the logs' reader that they are not whole."""
        with suppress(OSError), self._open("stderr") as file:
            file.write(f"gpuce: {message}\n".encode(errors="replace"))

    def _open(self, stream: Stream) -> BinaryIO:
        path = self._order[stream] or os.devnull
        os.makedirs(os.path.dirname(path), exist_ok=True)
        return open(path, "ab")
