"""A port on our loopback whose connections, if they are this user's, are carried to a job's."""

from __future__ import annotations

import errno
import resource
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from itertools import count

from gpuce.cli.output import note
from gpuce.cli.visiting import Stay, Visitor
from gpuce.model.errors import GpuceError, Refused, Unreachable
from gpuce.model.visits import JOB_PORTS
from gpuce.system import door, loopback
from gpuce.system.splicing import SocketEnd

# Each has two threads here, and two on the node. Any more wait to be accepted.
MOST_CONNECTIONS = 400


class Forwarder:
    """`announce` is given our port and the job's, once connections can be made."""

    def __init__(self, visitor: Visitor, wanted: int | None, announce: Callable[[int, int], None]) -> None:
        _require_knowing_users()
        self._visitor, self._announce = visitor, announce
        # One that was asked for and cannot be had is refused now, and not after hours in a queue.
        self._port = None if wanted is None else ForwardedPort(wanted)
        self._has_run = False

    def until_the_end(self) -> bool:
        """Through the job's attempts, and breaks in the link. Returns whether the job was ever reached."""
        while True:
            with self._visitor.stay(patient=True) as stay:
                if stay is None:
                    return self._has_run
                try:
                    is_over = self._forward(stay)
                except Unreachable as error:
                    note(f"{error}; open connections are lost, and new ones wait")
                    continue
                finally:
                    if self._port:
                        self._port.lead_to(None)
            if is_over:
                self._visitor.note_attempt_over()
            elif self._visitor.has_ended():
                return self._has_run

    def _forward(self, stay: Stay) -> bool:
        """Returns whether the node has said that the attempt is over."""
        job, theirs, is_over, has_said = self._visitor.job["id"], 0, False, False
        stay.say({"forward": True})
        for message in stay.messages():
            if "problem" in message:
                raise GpuceError(f"cannot forward to job {job}: {message['problem']}")
            if "port" in message:
                self._open(theirs := message["port"], message.get("place") == door.place()).lead_to(stay)
            if "unanswered" in message and not has_said:
                has_said = True
                note(f"waiting for job {job} to listen on its $GPUCE_PORT, which is {theirs}")
            is_over |= "over" in message
        return is_over

    def _open(self, theirs: int, is_here: bool) -> ForwardedPort:
        """The job's own number is best, since the links that its server prints then work as they are."""
        # A host that could name any port could stand in for a service of ours, such as a database.
        if self._port is None and not is_here and theirs in JOB_PORTS:
            with suppress(Refused):
                self._port = ForwardedPort(theirs)
        self._port = self._port or ForwardedPort(0)
        if is_here and self._port.number == theirs:
            raise Refused(f"port {theirs} is the job's own on this machine; choose another with --port")
        if not self._has_run:
            self._has_run = True
            self._announce(self._port.number, theirs)
        return self._port


class ForwardedPort:
    """It outlasts the job's attempts. A connection that comes between two of them waits for the next."""

    def __init__(self, number: int) -> None:
        """With 0, it has any port that is free."""
        try:
            self._listener = socket.create_server((loopback.ADDRESS, number), backlog=socket.SOMAXCONN)
        except OSError as error:
            if error.errno not in (errno.EADDRINUSE, errno.EACCES):
                raise
            why = "it is in use" if error.errno == errno.EADDRINUSE else "only root may have it"
            raise Refused(
                f"cannot listen on port {number}, since {why}; choose another with --port"
            ) from None
        self.number: int = self._listener.getsockname()[1]
        self._stay: Stay | None = None
        self._leads_somewhere = threading.Condition()
        self._numbers = count(1)
        self._room = threading.Semaphore(MOST_CONNECTIONS)
        self._has_refused = False
        _allow_descriptors(2 * MOST_CONNECTIONS)
        threading.Thread(target=self._accept, daemon=True).start()

    def lead_to(self, stay: Stay | None) -> None:
        with self._leads_somewhere:
            self._stay = stay
            self._leads_somewhere.notify_all()

    def _accept(self) -> None:
        while self._room.acquire():
            try:
                connection = self._listener.accept()[0]
            except OSError:  # It was given up before its turn.
                self._room.release()
            else:
                threading.Thread(target=self._carry, args=[connection], daemon=True).start()

    def _carry(self, connection: socket.socket) -> None:
        try:
            if not loopback.is_own(connection):
                if not self._has_refused:
                    self._has_refused = True
                    note(f"turned away a connection to port {self.number} that no program of yours holds")
                return
            with self._leads_somewhere:
                while (stay := self._stay) is None:
                    self._leads_somewhere.wait()
                number = next(self._numbers)
            strand = stay.braid.strand(number)
            stay.say({"connect": number})
            SocketEnd(connection).splice(strand)
            stay.braid.drop(number)
        finally:
            connection.close()
            self._room.release()


def _require_knowing_users() -> None:
    """Otherwise every connection would be turned away."""
    with (
        socket.create_server((loopback.ADDRESS, 0)) as listener,
        socket.create_connection(listener.getsockname()),
        listener.accept()[0] as accepted,
    ):
        if not loopback.is_own(accepted):
            raise GpuceError(
                "cannot tell here whose a connection is, which takes Linux's tcp_diag or else lsof"
            )


def _allow_descriptors(wanted: int) -> None:
    """macOS allows 256 at first."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
