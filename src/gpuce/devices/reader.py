"""A child process that calls the vendors' libraries, so that one which hangs or crashes can be ended."""

from __future__ import annotations

import json
import os
import select
import signal
import socket
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from gpuce.devices.vendor import NoDriver, Vendor, load_vendors
from gpuce.model.attempt import DevicesSection
from gpuce.model.device import Device, Reading
from gpuce.system.interpreter import python_command

if TYPE_CHECKING:
    from typing import Concatenate, ParamSpec

    P = ParamSpec("P")
T = TypeVar("T")

# Python has to start, and OpenCL's drivers are each tried in a process of their own.
_START_SECONDS = 20.0
_LINGER_SECONDS = 5.0
# The child writes these when it is up, and around a driver's start. To JSON they are blanks before a reply.
_UP, _STARTING, _STARTED = b"\r", b" ", b"\t"
PERSISTENCE = "`nvidia-smi -pm 1`, as root, keeps it loaded"
_RELOAD = "if that lasts, reload the driver or reboot"
# The results that are more than JSON, by the method's name.
_DECODERS: dict[str, Callable[[Any], object]] = {
    Vendor.read.__name__: Reading.from_json,
    Vendor.describe.__name__: lambda found: [Device(**fields) for fields in found],
}


class Unanswered(Exception):
    """The library failed, hung or crashed. After the last two, the next call gets a new process."""


class ReaderCall(Generic[T]):
    """One call of a `Vendor`'s method, from when it is sent."""

    _result: T

    def __init__(self, vendor: str, method: str) -> None:
        self.vendor, self.method = vendor, method
        self.done = False
        # How long the library took, without any start of its driver.
        self.seconds = 0.0
        self._error: Exception | None = None

    def result(self) -> T:
        """Raises NoDriver or Unanswered."""
        if self._error:
            raise self._error
        return self._result

    def settle(self, reply: Mapping[str, Any]) -> None:
        self.done, self.seconds = True, reply["seconds"]
        if "no_driver" in reply:
            self._error = NoDriver(*reply["no_driver"])
        elif "failure" in reply:
            self._error = Unanswered(reply["failure"])
        else:
            decode: Callable[[Any], Any] = _DECODERS.get(self.method, lambda result: result)
            self._result = decode(reply["result"])


class Reader:
    """Its process answers calls in order. `call` blocks; an event loop uses `send`, `receive` and `expire`."""

    def __init__(self, environ: Mapping[str, str], settings: DevicesSection) -> None:
        # About how long the latest start of a driver took.
        self.start_seconds = 0.0
        # The calls that have no reply yet. The process has been at the first since `busy_since`.
        self.calls: deque[ReaderCall[Any]] = deque()
        self.busy_since = 0.0
        self._environ = environ
        self._settings = settings
        self._child: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._up = False
        # The vendors whose drivers it has used.
        self.vendors: set[str] = set()
        self._received = b""

    def another(self) -> Reader:
        return Reader(self._environ, self._settings)

    @property
    def driver_starting(self) -> bool:
        return self._received.endswith(_STARTING) and not self._received.strip()

    @property
    def starting(self) -> bool:
        """Whether the first call waits for the process or for a driver, and not for its card."""
        return not self._up or self.driver_starting

    @property
    def deadline(self) -> float:
        """When to `expire` the first call, unless more has been received by then."""
        return self.busy_since + self._patience()

    def start(self) -> int:
        """Starts its process if there is none, without waiting for it. Returns its pid."""
        if self._child is not None and not self.calls and self._child[0].poll() is not None:
            self.close()
        child = self._child = self._child or self._spawn()
        return child[0].pid

    @property
    def connection(self) -> socket.socket | None:
        """Where replies come, while it has a process."""
        child = self._child
        return child and child[1]

    def call(
        self, vendor: str, method: Callable[Concatenate[Vendor, P], T], *arguments: P.args, **named: P.kwargs
    ) -> T:
        return self.wait(self.send(vendor, method, *arguments, **named)).result()

    def send(
        self, vendor: str, method: Callable[Concatenate[Vendor, P], T], *arguments: P.args, **named: P.kwargs
    ) -> ReaderCall[T]:
        """Never blocks, provided that no more than a few dozen calls are open."""
        assert not named
        request = json.dumps([vendor, method.__name__, _to_json(list(arguments))]).encode() + b"\n"
        call: ReaderCall[T] = ReaderCall(vendor, method.__name__)
        self.start()
        if not self.calls:
            self.busy_since = time.monotonic()
        self.calls.append(call)
        if connection := self.connection:
            with suppress(OSError):  # It has died, which `receive` will find.
                connection.sendall(request, socket.MSG_NOSIGNAL)
        return call

    def wait(self, call: ReaderCall[T]) -> ReaderCall[T]:
        while not call.done:
            if (connection := self.connection) is None:
                call.settle({"failure": "its reader was closed", "seconds": 0})
                break
            answer = select.poll()
            answer.register(connection, select.POLLIN)
            if answer.poll(max(self.deadline - time.monotonic(), 0) * 1000):
                self.receive()
            else:
                self.expire()
        return call

    def receive(self) -> None:
        """For when `connection` is readable. If the process has died, the first call fails and the rest go."""
        data, connection = b"", self.connection
        with suppress(OSError):
            data = connection.recv(1 << 16) if connection else b""
        if not data:
            self._fail(f"its driver's library crashed; {_RELOAD}")
            return
        if self.driver_starting:
            self.start_seconds = time.monotonic() - self.busy_since
        self._up, self.busy_since = True, time.monotonic()
        *lines, self._received = (self._received + data).split(b"\n")
        for line in lines:
            call = self.calls.popleft()
            call.settle(json.loads(line))
            self.vendors.add(call.vendor)

    def expire(self) -> None:
        """Ends the process. The first call fails, and the rest are dropped."""
        patience = self._patience()
        self._fail(
            f"its driver has not started within {patience:g} s (devices.start_timeout); {PERSISTENCE}"
            if self.driver_starting
            else f"its driver hangs: no answer within {patience:g} s (devices.timeout); {_RELOAD}"
        )

    def let_go(self) -> None:
        """Closes the cards now, until the next call."""
        with suppress(Unanswered):  # The process has been ended, which does as well.
            for vendor in list(self.vendors):
                self.call(vendor, Vendor.let_go)

    def close(self, patience: float = 0.5) -> None:
        """Waits this long for the process to go. The subprocess module reaps one that takes longer."""
        child, self._child = self._child, None
        self._up, self.vendors, self.calls, self._received = False, set(), deque(), b""
        if child is not None:
            process, connection = child
            if process.returncode is None:
                # Its whole group, since a vendor may have started a probe.
                with suppress(ProcessLookupError):  # It died, and a shepherd reaps all its children.
                    os.killpg(process.pid, signal.SIGKILL)
            connection.close()
            with suppress(subprocess.TimeoutExpired):
                process.wait(patience)

    def _patience(self) -> float:
        if self.driver_starting:
            return self._settings.get("start_timeout", 120.0)
        probing = any(
            one.method == "count" and one.vendor not in self.vendors for one in list(self.calls)[:1]
        )
        return self._settings.get("timeout", 10.0) + (_START_SECONDS if probing or not self._up else 0)

    def _fail(self, why: str) -> None:
        for call in list(self.calls)[:1]:
            call.settle({"failure": why, "seconds": time.monotonic() - self.busy_since})
        # It may be stuck in the driver, and an event loop cannot wait for that.
        self.close(0.01)

    def _spawn(self) -> tuple[subprocess.Popen[bytes], socket.socket]:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            process = subprocess.Popen(
                [*python_command(__name__, "serve"), json.dumps(self._settings)],
                env=self._environ,
                cwd="/",
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                start_new_session=True,
            )
            return process, socket.socket(fileno=ours.detach())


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
        except ConnectionError:
            os._exit(0)

    vendors = load_vendors(os.environ, json.loads(sys.argv[1]))
    send(_UP)
    for line in _requests(vendors.values()):
        name, method, arguments = json.loads(line)
        vendor, began = vendors[name], time.monotonic()
        arguments = [Device(**value) if isinstance(value, dict) else value for value in arguments]
        try:
            if method != "let_go" and not vendor.started:
                send(_STARTING)
                vendor.start()
                send(_STARTED)
                began = time.monotonic()
            reply = {"result": _to_json(getattr(vendor, method)(*arguments))}
        except NoDriver as error:
            reply = {"no_driver": [str(error), error.installed]}
        except Exception as error:
            reply = {"failure": f"its driver's library failed: {error!r}; {_RELOAD}"}
        send(json.dumps({**reply, "seconds": time.monotonic() - began}).encode() + b"\n")


def _requests(vendors: Iterable[Vendor]) -> Iterator[bytes]:
    """The lines of the input. When none comes for a while, the cards are let go."""
    rest = b""
    while True:
        if not select.select([0], [], [], _LINGER_SECONDS)[0]:
            for vendor in vendors:
                vendor.let_go()
        try:
            data = os.read(0, 1 << 16)
        except ConnectionResetError:
            return
        if not data:
            return
        *lines, rest = (rest + data).split(b"\n")
        yield from lines


def _to_json(value: Any) -> Any:
    if isinstance(value, list):
        return [_to_json(item) for item in value]
    return value._asdict() if hasattr(value, "_asdict") else value
