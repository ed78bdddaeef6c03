"""A BLAH server: it answers each line at once, and a few threads work through the slow commands."""

from __future__ import annotations

import re
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import IO, NamedTuple

from gpuce import __version__
from gpuce.formats.blah import NoCommand
from gpuce.formats.gahp import MAX_LINE_BYTES, format_line, read_lines
from gpuce.grid.requests import BlahCommands, MalformedId
from gpuce.model.errors import GpuceError

# The version and date are the protocol's. Clients look for `new_esc_format` before they use the newer syntaxes.
BANNER = ["$GahpVersion:", "1.8.0", "Mar", 31, 2008, f"gpuce {__version__} blahpd (poly,new_esc_format)", "$"]
# Requests that have been accepted, and whose results have not been collected.
MAX_PENDING = 10_000
_THREADS = 8
_MAX_MESSAGE = 2000
_CODES: dict[type, int] = {MalformedId: 2, NoCommand: 7}


class QueuedCommand(NamedTuple):
    # A method of `BlahCommands`.
    action: Callable[..., list[object]]
    # How many follow the request's id.
    arguments: int
    # What follows the message when it fails. A client aborts on a result with the wrong number of fields.
    blanks: tuple[object, ...] = ()
    # Those that wait for a scheduler's answer have threads of their own, so that they hold up no others.
    slow: bool = False


QUEUED = {
    "BLAH_JOB_CANCEL": QueuedCommand(BlahCommands.cancel, 1),
    "BLAH_JOB_HOLD": QueuedCommand(BlahCommands.hold, 1, slow=True),
    "BLAH_JOB_REFRESH_PROXY": QueuedCommand(BlahCommands.refresh_proxy, 2),
    "BLAH_JOB_RESUME": QueuedCommand(BlahCommands.resume, 1, slow=True),
    "BLAH_JOB_STATUS": QueuedCommand(BlahCommands.status, 1, (0, "N/A")),
    "BLAH_JOB_STATUS_ALL": QueuedCommand(BlahCommands.status_all, 0, ("N/A",)),
    "BLAH_JOB_STATUS_SELECT": QueuedCommand(BlahCommands.status_select, 1, ("N/A",)),
    "BLAH_JOB_SUBMIT": QueuedCommand(BlahCommands.submit, 1, ("N/A",), slow=True),
    "BLAH_PING": QueuedCommand(BlahCommands.ping, 1),
}
IMMEDIATE = ("ASYNC_MODE_OFF", "ASYNC_MODE_ON", "COMMANDS", "QUIT", "RESULTS", "VERSION")


class BlahServer:
    def __init__(self, requests: BlahCommands, output: IO[bytes]) -> None:
        self._requests = requests
        self._output = output
        self._pools = {slow: ThreadPoolExecutor(_THREADS) for slow in (False, True)}
        # Guards the output and all that follows, so that an `R` never splits a reply.
        self._lock = threading.Lock()
        self._results: list[bytes] = []
        self._pending = 0
        self._announces = self._announced = self._quitting = False

    def serve(self, lines: IO[bytes]) -> None:
        """Returns after `QUIT` or the end of the input, once what was accepted has been done."""
        try:
            self._write(format_line(BANNER))
            for words in read_lines(lines):
                with self._lock:
                    self._write(self._answer(words))
                if self._quitting:
                    break
        finally:
            self._announces = False
            for pool in self._pools.values():
                pool.shutdown()

    def _answer(self, words: list[str] | None) -> bytes:
        if words is None:
            return format_line(["E", f"the line is longer than the limit of {MAX_LINE_BYTES >> 20} MiB"])
        name, *arguments = words or [""]
        if (name := name.upper()) not in QUEUED and name not in IMMEDIATE:
            return format_line(["E", "Unknown command"])
        if len(arguments) != (expected := QUEUED[name].arguments + 1 if name in QUEUED else 0):
            return format_line(["E", f"expected {expected} parameters, {len(arguments)} found"])
        if name == "RESULTS":
            results, self._results, self._announced = self._results, [], False
            self._pending -= len(results)
            return b"".join([format_line(["S", len(results)]), *results])
        return format_line(self._queue(QUEUED[name], *arguments) if name in QUEUED else self._obey(name))

    def _obey(self, name: str) -> list[object]:
        if name == "COMMANDS":
            return ["S", *sorted([*IMMEDIATE, *QUEUED])]
        if name == "VERSION":
            return ["S", *BANNER]
        self._announces, self._quitting = name == "ASYNC_MODE_ON", name == "QUIT"
        return [
            "S",
            "Server exiting" if self._quitting else f"Async mode {'on' if self._announces else 'off'}",
        ]

    def _queue(self, command: QueuedCommand, request: str, *arguments: str) -> list[object]:
        if not re.fullmatch(r"-?[0-9]{1,20}", request) or not int(request):
            return ["E", "a request's id is a whole number other than 0"]
        if self._pending >= MAX_PENDING:
            return ["F", f"{MAX_PENDING} requests are pending, which is the limit; collect their RESULTS"]
        self._pending += 1
        self._pools[command.slow].submit(self._work, command, request, arguments)
        return ["S"]

    def _work(self, command: QueuedCommand, request: str, arguments: tuple[str, ...]) -> None:
        try:
            fields = [0, "No error", *command.action(self._requests, *arguments)]
        except (GpuceError, OSError) as error:
            fields = [_CODES.get(type(error), 1), str(error)[:_MAX_MESSAGE], *command.blanks]
        except Exception as error:
            traceback.print_exc()
            fields = [1, f"gpuce failed: {error!r}"[:_MAX_MESSAGE], *command.blanks]
        with self._lock, suppress(BrokenPipeError):
            self._results.append(format_line([request, *fields]))
            if self._announces and not self._announced:
                self._announced = True
                self._write(format_line("R"))

    def _write(self, data: bytes) -> None:
        self._output.write(data)
        self._output.flush()
