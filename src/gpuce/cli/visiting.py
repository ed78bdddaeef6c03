"""Getting into a job for `attach` and `forward`: wherever it is, and once it runs."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

import msgspec

from gpuce.api import calls
from gpuce.api.types import JobView
from gpuce.cli.jobtext import state_in_words
from gpuce.cli.output import note
from gpuce.connections.base import Connection
from gpuce.connections.entering import Passage, enter
from gpuce.connections.ssh.destination import SCHEME
from gpuce.direct.connection import DirectConnection
from gpuce.direct.hosts import host_named, is_on_a_host
from gpuce.model.errors import GpuceError, Refused, Unreachable
from gpuce.model.states import FINAL
from gpuce.model.visits import FromVisit, ToVisit
from gpuce.system.strands import Braid

# A queue learns of a start or an end a little after its node does.
_LAG_SECONDS = 5.0


class Stay:
    """One time through a job's door."""

    def __init__(self, passage: Passage) -> None:
        self._passage, self._is_cut = passage, False
        self.braid = Braid(passage.read, self._write)

    def say(self, message: ToVisit) -> None:
        self.braid.say(message)

    def messages(self) -> Iterator[FromVisit]:
        """Raises Unreachable if the link to a host is cut."""
        try:
            for message in self.braid.messages():
                yield msgspec.convert(message, FromVisit)
        except msgspec.ValidationError:
            raise GpuceError("the job's node has said something that makes no sense") from None
        except Unreachable:
            self._is_cut = True
            raise

    def close(self) -> None:
        self.braid.close()
        # The stream has gone with its link, and a call would only wait for a new one.
        if not self._is_cut:
            with suppress(GpuceError):
                self._passage.close()

    def _write(self, data: bytes) -> bool:
        try:
            return not self._is_cut and self._passage.write(data)
        except GpuceError:
            return False  # Whoever reads the messages hears of it too.


class Visitor:
    """`job` is as the user's own queue last showed it."""

    def __init__(self, connection: Connection, word: str) -> None:
        self._connection = connection
        self.job: JobView = connection.show(word)
        self._id = str(self.job["id"])
        self._hosts: dict[str, Connection] = {}
        self._said: str | None = None
        # The attempt that its shepherd has said is over, which the queue may still show as running.
        self._over: int | None = None
        if self.job["state"] in FINAL:
            raise Refused(state_in_words(self.job))

    @contextmanager
    def stay(self, patient: bool) -> Iterator[Stay | None]:
        """None if the job has ended. Unless it is `patient`, it waits only for a job that is starting."""
        if (passage := self._await_door(patient)) is None:
            yield None
            return
        with closing(Stay(passage)) as stay:
            yield stay

    def note_attempt_over(self) -> None:
        self._over = self.job["attempts"]

    def has_ended(self) -> bool:
        """After a door has closed."""
        self._connection.wait([self._id], _LAG_SECONDS)
        self.job = self._connection.show(self._id)
        return self.job["state"] in FINAL

    def _await_door(self, patient: bool) -> Passage | None:
        began = time.monotonic()
        while True:
            job = self.job = self._connection.show(self._id)
            if job["state"] in FINAL:
                return None
            if job["attempts"] != self._over and (passage := self._knock()):
                return passage
            waited = time.monotonic() - began
            if _is_held_up(job) and patient:
                self._tell(state_in_words(job), job["reason_code"])
            elif _is_held_up(job) and (job["native_id"] is None or waited > _LAG_SECONDS):
                if _is_held_up(job := self._connection.call(calls.WHY, {"job": self._id})):
                    raise Refused(f"{state_in_words(job)}; add --wait to attach once it runs")
            elif waited > _LAG_SECONDS and job["attempts"] != self._over:
                self._tell(f"waiting for the program of job {self._id} to start", "starting")
            self._connection.wait([self._id], min(0.05 + waited / 10, 3))

    def _knock(self, is_second_try: bool = False) -> Passage | None:
        target, far_id = self.job["target"], self.job["native_id"] or ""
        host = self._host(target)
        try:
            if host is None:
                return enter(self._connection, self.job["id"], "visits")
            # Unlike the door, this is asked for again and again while the link is down.
            return enter(host, host.show(far_id)["id"], "visits") if far_id.isdecimal() else None
        except Refused as error:
            raise error if host is None else Refused(f"on {target}, {error}") from None
        except Unreachable:
            raise
        except GpuceError:
            if is_second_try:
                raise
        # A scheduler turns down a job that has just ended, and may know that long before our queue does.
        if self.has_ended() or self.job["state"] == "waiting":
            return None
        return self._knock(is_second_try=True)

    def _host(self, target: str) -> Connection | None:
        """Our daemon has handed the job over, and we go to its host ourselves."""
        if self._connection.url or not is_on_a_host(self._connection, target):
            return None
        if target not in self._hosts:
            if not ((host := host_named(target)) and host.server.startswith(SCHEME)):
                raise Refused(f"job {self._id} is on {target}, a service, whose jobs cannot be entered")
            self._hosts[target] = DirectConnection(host, self._connection.environ)
        return self._hosts[target]

    def _tell(self, news: str, kind: str | None) -> None:
        if self._said != (kind := kind or news):
            self._said = kind
            note(news)


def _is_held_up(job: JobView) -> bool:
    """A scheduler lets nobody into a job that it has suspended."""
    return job["state"] != "running" and job["state"] not in FINAL and job["reason_code"] != "starting"
