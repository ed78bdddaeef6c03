"""One run of the agent on a host, from its greeting until the channel breaks."""

from __future__ import annotations

import os
import selectors
import subprocess
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from itertools import count
from subprocess import PIPE

from gpuce.api.agent import HostSetup
from gpuce.connections import delays
from gpuce.connections.answers import plain
from gpuce.connections.ssh.failures import MOST_COMPLAINTS, SSH_FAILED, AgentMissing, last_words
from gpuce.connections.ssh.messages import (
    NO_CALL,
    AgentGreeting,
    AgentReply,
    AgentRequest,
    LaptopGreeting,
    pack,
    unpack,
)
from gpuce.connections.ssh.openssh import LAUNCHER, OpenSsh
from gpuce.connections.ssh.wire import (
    HEARTBEATS_IN_A_TIMEOUT,
    MARKER,
    Selector,
    Wire,
    WireBroken,
    WireGarbled,
    WireSilent,
)
from gpuce.model.errors import Unreachable

_MOST_BANNER = 1 << 20


class _TryAgain(Exception):
    """The master was at fault, and there may be another."""


def start_session(ssh: OpenSsh, setup: HostSetup) -> AgentSession:
    while True:
        with suppress(_TryAgain):
            return AgentSession(ssh, setup)


class AgentSession:
    """A thread of its own serves the channel, and hands each reply to the thread that waits for it."""

    def __init__(self, ssh: OpenSsh, setup: HostSetup) -> None:
        self._ssh = ssh
        self._lock = threading.Lock()
        self._numbers = count(NO_CALL + 1)
        self._waiting: dict[int, Future[bytes]] = {}
        # Why it is over.
        self.failure: Unreachable | None = None
        command = ssh.command(f"exec {LAUNCHER} stdio")
        try:
            # Away from the terminal, since a Ctrl-C may be the reason for one more call.
            self._process = subprocess.Popen(
                command, stdin=PIPE, stdout=PIPE, stderr=PIPE, env=ssh.environ, start_new_session=True
            )
        except OSError as error:
            raise Unreachable(f"cannot run ssh for {ssh.name}: {error}") from None
        assert self._process.stdin and self._process.stdout and self._process.stderr
        self._stdin, self._stdout = self._process.stdin.fileno(), self._process.stdout.fileno()
        self._stderr, self._complaints = self._process.stderr.fileno(), b""
        os.set_blocking(self._stderr, False)
        try:
            self.greeting = self._greet(setup)
        except BaseException:
            self._end_process()
            raise
        self._thread = threading.Thread(target=self._serve, name=f"ssh {ssh.name}", daemon=True)
        self._thread.start()

    def exchange(self, request: AgentRequest) -> AgentReply:
        reply: Future[bytes] = Future()
        with self._lock:
            if self.failure is not None:
                raise Unreachable(str(self.failure))
            self._waiting[number := next(self._numbers)] = reply
        try:
            self._wire.send(number, pack(request))
            return unpack(reply.result(), AgentReply)
        except WireBroken as broken:
            raise self._explain(broken) from None
        finally:
            with self._lock:
                self._waiting.pop(number, None)

    def close(self) -> None:
        self._wire.interrupt()
        self._thread.join()

    def _greet(self, setup: HostSetup) -> AgentGreeting:
        timeout = self._ssh.timeout
        self._wire = Wire(
            self._stdout, self._stdin, timeout, timeout / HEARTBEATS_IN_A_TIMEOUT, self._skip_banner()
        )
        ours: LaptopGreeting = {"setup": setup, "timeout": timeout}
        try:
            self._wire.send(NO_CALL, pack(ours))
            theirs = unpack(self._wire.receive()[1], AgentGreeting)
        except WireBroken as broken:
            self._wire.close()
            raise self._explain(broken) from None
        return {"release": plain(theirs["release"], 40), "node": plain(theirs["node"], 255)}

    def _skip_banner(self) -> bytes:
        """Returns what has come after the marker. Nothing is sent before it, since a shell's files might read it."""
        seconds = self._ssh.seconds_to_start
        deadline, printed = time.monotonic() + seconds, b""
        with Selector() as selector, delays.waiting_for(f"{self._ssh.name} to answer"):
            selector.register(self._stdout, selectors.EVENT_READ)
            selector.register(self._stderr, selectors.EVENT_READ)
            while MARKER not in printed:
                if len(printed) > _MOST_BANNER:
                    raise self._explain(WireGarbled())
                if (left := deadline - time.monotonic()) <= 0:
                    raise _TryAgain if self._ssh.has_another_way(None) else self._ssh.silence(seconds)
                ready = {key.fd for key, _ in selector.select(left)}
                if self._stderr in ready and not self._read_complaints():
                    selector.unregister(self._stderr)
                if self._stdout in ready:
                    if not (data := os.read(self._stdout, 1 << 16)):
                        raise self._failure_to_start()
                    printed += data
        return printed.partition(MARKER)[2]

    def _failure_to_start(self) -> Exception:
        try:
            status = self._process.wait(self._ssh.timeout)
        except subprocess.TimeoutExpired:
            status = SSH_FAILED
        self._read_complaints()
        if status == SSH_FAILED or status < 0:
            return (
                _TryAgain()
                if self._ssh.has_another_way(self._complaints)
                else self._ssh.loss(self._complaints)
            )
        words = last_words(self._complaints) or f"status {status}"
        return AgentMissing(
            f"gpuce does not start on {self._ssh.name} ({words}); `gpuce host add` installs it"
        )

    def _serve(self) -> None:
        failure = self._ssh.loss(b"")
        try:
            while True:
                self._deliver(*self._wire.receive())
        except WireBroken as broken:
            self._read_complaints()
            failure = self._explain(broken)
        finally:
            with self._lock:
                self.failure = failure
                for reply in self._waiting.values():
                    reply.set_exception(Unreachable(str(failure)))
                self._waiting.clear()
            self._wire.close()
            self._end_process()

    def _deliver(self, number: int, message: bytes) -> None:
        with self._lock:
            reply = self._waiting.pop(number, None)
        if reply is not None:
            reply.set_result(message)
        elif (
            number == NO_CALL
            and not self._ssh.unattended
            and (note := unpack(message, AgentReply).get("note"))
        ):
            delays.say_once(f"on {self._ssh.name}: {plain(note)}")

    def _explain(self, broken: WireBroken) -> Unreachable:
        if isinstance(broken, WireSilent):
            return self._ssh.silence(self._ssh.timeout)
        if isinstance(broken, WireGarbled):
            return Unreachable(
                f"{self._ssh.name} sends what gpuce cannot read; see that nothing in your shell's files there "
                "keeps printing"
            )
        return self._ssh.loss(self._complaints)

    def _read_complaints(self) -> bool:
        """False at their end."""
        try:
            data = os.read(self._stderr, 1 << 16)
        except BlockingIOError:
            return True
        self._complaints = (self._complaints + data)[-MOST_COMPLAINTS:]
        return bool(data)

    def _end_process(self) -> None:
        """The master stays, and tells the agent that its input has ended."""
        with self._process:
            self._process.kill()
