"""A child process that calls the vendors' libraries, so that one which hangs or crashes can be ended."""

from __future__ import annotations

import json
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from gpuce.devices.vendor import NoDriver, Vendor, load_vendors
from gpuce.model.attempt import DevicesSection
from gpuce.model.device import Device
from gpuce.system.interpreter import python_command

# Python has to start, and OpenCL's drivers are each tried in a process of their own.
_START_SECONDS = 20.0
_LINGER_SECONDS = 5.0
# The child writes these around a driver's start. To JSON they are blanks before the reply.
_STARTING, _STARTED = b" ", b"\t"
PERSISTENCE = "`nvidia-smi -pm 1`, as root, keeps it loaded"
_RELOAD = "if that lasts, reload the driver or reboot"
# What any pipe holds, so that writing it cannot block.
_PIPE_BYTES = 4096


class Unanswered(Exception):
    """The library hung or crashed. The next call gets a new process."""


class Reader:
    """Its process answers one call at a time, in order."""

    def __init__(self, environ: Mapping[str, str], settings: DevicesSection) -> None:
        # About how long the latest start of a driver took.
        self.start_seconds = 0.0
        self._environ = environ
        self._settings = settings
        self._child: subprocess.Popen[bytes] | None = None
        self._started: set[str] = set()
        # The requests whose replies have not been collected, and what has come of those replies.
        self._sent: list[bytes] = []
        self._received = b""

    @property
    def ahead(self) -> bool:
        """Whether calls that were sent ahead are still to be made."""
        return bool(self._sent)

    @property
    def driver_starting(self) -> bool:
        return self._received.endswith(_STARTING) and not self._received.rpartition(b"\n")[2].strip()

    def start(self) -> int:
        """Starts its process if there is none, without waiting for it. Returns its pid."""
        if self._child is not None and self._child.poll() is not None:
            self.close()
        child = self._child = self._child or self._spawn()
        return child.pid

    def call(self, vendor: str, method: str, *arguments: object) -> Any:
        """Calls a method of a `Vendor`. Devices are sent as they are, and come back as dictionaries."""
        if not self.ahead:
            self.start()
        timeout = self._settings.get("timeout", 10.0)
        if vendor not in self._started:
            # A call that does nothing yet, so that the process's own start has time of its own.
            self._exchange(_encode(vendor, "let_go"), timeout + _START_SECONDS)
            if method == "count":
                timeout += _START_SECONDS
            self._started.add(vendor)
        return self._exchange(_encode(vendor, method, *arguments), timeout)

    def let_go(self) -> None:
        """Closes the cards now, until the next call."""
        for vendor in list(self._started):
            try:
                self.call(vendor, "let_go")
            except Unanswered:
                return  # The process has been ended, which does as well.

    def send_ahead(self, calls: Sequence[tuple[str, str, Device]]) -> int | None:
        """Sends what `call` is about to be given, and returns the descriptor on which the replies come.

        Never blocks, so it sends nothing and returns None if a process or a driver has yet to start.
        """
        requests = [_encode(*call) for call in calls]
        data, child = b"".join(requests), self._child
        if child is None or len(data) > _PIPE_BYTES or not self._started >= {call[0] for call in calls}:
            return None
        assert child.stdin and child.stdout and not self._sent
        try:
            child.stdin.write(data)
        except BrokenPipeError:
            return None
        self._sent = requests
        return child.stdout.fileno()

    def receive(self) -> bool:
        """For when that descriptor is readable. Returns whether every call has its reply."""
        assert self._child and self._child.stdout
        if not (data := os.read(self._child.stdout.fileno(), 1 << 16)):
            raise BrokenPipeError
        self._received += data
        return self._received.count(b"\n") == len(self._sent)

    def close(self) -> None:
        child, self._child = self._child, None
        self._started, self._sent, self._received = set(), [], b""
        if child is not None and child.stdin and child.stdout:
            if child.returncode is None:
                # Its whole group, since a vendor may have started a probe.
                with suppress(ProcessLookupError):  # It died, and a shepherd reaps all its children.
                    os.killpg(child.pid, signal.SIGKILL)
            child.stdin.close()
            child.stdout.close()
            with suppress(
                subprocess.TimeoutExpired
            ):  # Stuck in the driver. The subprocess module reaps it if it ever returns.
                child.wait(0.5)

    def _exchange(self, request: bytes, timeout: float) -> Any:
        assert self._sent[:1] in ([], [request]), "a call that was sent ahead has been left out"
        child = self._child = self._child or self._spawn()
        assert child.stdin and child.stdout
        asked_at = time.monotonic()
        try:
            if not self._sent:
                self._sent = [request]
                child.stdin.write(request)
            while b"\n" not in self._received:
                answer = select.poll()
                answer.register(child.stdout, select.POLLIN)
                patience = self._settings.get("start_timeout", 120.0) if self.driver_starting else timeout
                if not answer.poll(patience * 1000):
                    raise Unanswered(
                        f"its driver has not started within {patience:g} s (devices.start_timeout); {PERSISTENCE}"
                        if self.driver_starting
                        else f"its driver hangs: no answer within {patience:g} s (devices.timeout); {_RELOAD}"
                    )
                self.receive()
        except BrokenPipeError:
            self.close()
            raise Unanswered(f"its driver's library crashed; {_RELOAD}") from None
        except Unanswered:
            self.close()
            raise
        line, _, self._received = self._received.partition(b"\n")
        del self._sent[0]
        if line.startswith(_STARTING):
            self.start_seconds = time.monotonic() - asked_at
        reply = json.loads(line)
        if "no_driver" in reply:
            raise NoDriver(*reply["no_driver"])
        if "failure" in reply:
            raise Unanswered(reply["failure"])
        return reply["result"]

    def _spawn(self) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            [*python_command(__name__, "serve"), json.dumps(dict(self._settings))],
            env=self._environ,
            cwd="/",
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )


def serve() -> None:
    """The child's side. It ends with its input."""
    with open("/proc/self/comm", "w") as name:
        name.write("gpuce-reader")
    # Libraries print warnings, which must not mix with the replies.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)

    def send(data: bytes) -> None:
        try:
            replies.write(data)
            replies.flush()
        except BrokenPipeError:
            os._exit(0)

    vendors = load_vendors(os.environ, json.loads(sys.argv[1]))
    for line in _requests(vendors.values()):
        name, method, arguments = json.loads(line)
        vendor = vendors[name]
        arguments = [Device(**value) if isinstance(value, dict) else value for value in arguments]
        try:
            if method != "let_go" and not vendor.started:
                send(_STARTING)
                vendor.start()
                send(_STARTED)
            reply = {"result": _to_json(getattr(vendor, method)(*arguments))}
        except NoDriver as error:
            reply = {"no_driver": [str(error), error.installed]}
        except Exception as error:
            reply = {"failure": f"its driver's library failed: {error!r}; {_RELOAD}"}
        send(json.dumps(reply).encode() + b"\n")


def _requests(vendors: Iterable[Vendor]) -> Iterator[bytes]:
    """The lines of the input. When none comes for a while, the cards are let go."""
    rest = b""
    while True:
        if not select.select([0], [], [], _LINGER_SECONDS)[0]:
            for vendor in vendors:
                vendor.let_go()
        if not (data := os.read(0, 1 << 16)):
            return
        *lines, rest = (rest + data).split(b"\n")
        yield from lines


def _encode(vendor: str, method: str, *arguments: object) -> bytes:
    return json.dumps([vendor, method, [_to_json(argument) for argument in arguments]]).encode() + b"\n"


def _to_json(value: Any) -> Any:
    if isinstance(value, list):
        return [_to_json(item) for item in value]
    return value._asdict() if hasattr(value, "_asdict") else value
