"""The connection to a host's queue, through its agent."""

from __future__ import annotations

import logging
import threading
from collections.abc import Mapping
from typing import BinaryIO

from gpuce import __version__
from gpuce.api import calls
from gpuce.api.agent import HostSetup
from gpuce.api.calls import Call, Given, Params, Result, Stream
from gpuce.api.pieces import PIECE_BYTES, READ_LOG, READ_OUTPUT
from gpuce.api.requests import JobRequest
from gpuce.api.types import JobView
from gpuce.connections import delays
from gpuce.connections.answers import checked_result, plain
from gpuce.connections.base import Connection
from gpuce.connections.ssh.destination import SCHEME
from gpuce.connections.ssh.failures import AgentMissing
from gpuce.connections.ssh.messages import AgentGreeting
from gpuce.connections.ssh.openssh import OpenSsh
from gpuce.connections.ssh.session import AgentSession, start_session
from gpuce.model.errors import KINDS, GpuceError, Unreachable


class SshConnection(Connection):
    """It connects when it is first called, and again after a break. Threads may call at once.

    No call is ever repeated. One that raises `Unreachable` may or may not have been carried out.
    """

    url: str
    # Each page costs a round trip.
    page_size = calls.PAGE_SIZE

    def __init__(self, ssh: OpenSsh, setup: HostSetup | None = None, installs: bool = True) -> None:
        """With `installs`, it installs gpuce there if that is missing or older."""
        self.ssh, self.environ, self.url = ssh, ssh.environ, f"{SCHEME}{ssh.destination}"
        # Like `environ`, it counts from the next time that it connects.
        self.setup: HostSetup = setup or {"setup": [], "folders": {}, "workdir": None}
        self._installs = installs
        self._session: AgentSession | None = None
        self._connecting = threading.Lock()
        self._last_failure: Unreachable | None = None
        self._closings = 0

    def greeting(self) -> AgentGreeting:
        return self._connected().greeting

    def call(self, call: Call[Params, Result], params: Given[Params]) -> Result:
        arguments: object = params
        if isinstance(params, Mapping) and call.name in (calls.GPUS.name, calls.DOCTOR.name):
            # The agent puts in the host's variables, and ours may hold secrets.
            arguments = {**params, "environ": {}}
        reply = self._connected().exchange({"method": call.name, "arguments": arguments})
        if "error" not in reply:
            return checked_result(call, reply.get("result"), self.ssh.name)
        if "kind" not in reply:
            raise Unreachable(f"gpuce on {self.ssh.name} {plain(reply['error'])}")
        raise KINDS.get(reply["kind"], GpuceError)(plain(reply["error"]))

    def send_inputs(self, request: JobRequest) -> None:
        """They travel in a private copy, which is the submitter's to send."""

    def copy_log(
        self, job: JobView, stream: Stream, offset: int, sink: BinaryIO, end: int | None = None
    ) -> int:
        while True:
            piece = self.call(
                READ_LOG, {"job": str(job["id"]), "stream": stream, "offset": offset, "end": end}
            )
            sink.write(piece["data"])
            offset = piece["end"]
            if len(piece["data"]) < PIECE_BYTES:
                return offset

    def copy_output(self, job: int, name: str, file: BinaryIO) -> None:
        offset = 0
        while True:
            data = self.call(READ_OUTPUT, {"job": str(job), "name": name, "offset": offset})["data"]
            file.write(data)
            offset += len(data)
            if len(data) < PIECE_BYTES:
                return

    def close(self) -> None:
        """Calls that wait for their replies fail. It does not wait for a login that is under way."""
        self._closings += 1
        if (session := self._session) is not None:
            session.close()

    def _connected(self) -> AgentSession:
        earlier_failure, closings = self._last_failure, self._closings
        with self._connecting:
            if self._session is not None and self._session.failure is None:
                return self._session
            # Threads that have waited for one try share its outcome, and do not each wait for a try of their own.
            if self._last_failure is not earlier_failure:
                raise Unreachable(str(self._last_failure))
            self.ssh.environ = dict(self.environ)
            try:
                self._session = self._start()
            except Unreachable as failure:
                self._last_failure = failure
                raise
            if self._closings != closings:
                self._session.close()
            return self._session

    def _start(self) -> AgentSession:
        try:
            session = start_session(self.ssh, self.setup)
        except AgentMissing:
            if not self._installs:
                raise
            self._install()
            return start_session(self.ssh, self.setup)
        if not (self._installs and _is_older(session.greeting["release"])):
            return session
        session.close()
        try:
            self._install()
        except Unreachable as failure:
            self._tell(f"going on with the older gpuce there: {failure}")
        return start_session(self.ssh, self.setup)

    def _install(self) -> None:
        from gpuce.connections.ssh.install import install

        with delays.waiting_for(f"gpuce to be installed on {self.ssh.name}"):
            installed = install(self.ssh)
        if installed.action in ("installed", "upgraded"):
            self._tell(f"installed gpuce {__version__} on {self.ssh.name}")

    def _tell(self, news: str) -> None:
        if self.ssh.unattended:
            logging.getLogger(__name__).info("%s", news)
        else:
            delays.say(news)


def _is_older(theirs: str) -> bool:
    if theirs == __version__:
        return False  # The installer takes a while to load.
    from gpuce.connections.ssh.install.there import release

    return release(theirs) < release(__version__)
