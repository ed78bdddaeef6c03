"""The connection to this machine's daemon, which is started when there is none."""

from __future__ import annotations

import os
import re
import select
import time
from collections.abc import Mapping
from contextlib import suppress
from itertools import count
from typing import Any, BinaryIO, cast

from gpuce import __version__
from gpuce.api import calls
from gpuce.api.calls import Call, Given, Params, Result, Stream
from gpuce.api.requests import JobRequest
from gpuce.api.types import JobView
from gpuce.connections import delays
from gpuce.connections.backoff import RETRY_SECONDS, Backoff
from gpuce.connections.base import Connection
from gpuce.connections.channel import Channel
from gpuce.connections.daemonprocess import DaemonProcess
from gpuce.connections.envelope import DaemonReply, Envelope
from gpuce.connections.logs import log_file
from gpuce.connections.sharedstore import refuse_to_migrate
from gpuce.connections.starting import DaemonFailed, connect, read_only_cause, start_daemon, start_reader
from gpuce.home import Home, user_settings_file
from gpuce.model.errors import KINDS, GpuceError
from gpuce.model.users import user_name
from gpuce.system.localtext import for_daemon, from_daemon

# Someone may stop the daemon for a moment, as a profiler does.
_STOPPED_SECONDS = 2.0
# Shepherds keep starting daemons meanwhile, whose failing writes can spoil a try.
_TRIES_TO_MAKE_ROOM = 3
_PIECE = 1 << 20
# The control characters, but for tabs and line ends.
_DRIVES_A_TERMINAL = rb"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]|\xc2[\x80-\x9f]"


class SocketConnection(Connection):
    """A call whose daemon dies is made again, to the next daemon."""

    def __init__(self, environ: Mapping[str, str] = os.environ) -> None:
        self.environ = dict(environ)
        self.home = Home(self.environ)
        self.pretend = self.home.pretend
        # A token that the daemon is to go by, in place of who we are.
        self.bearer: str | None = None
        # Where that token came from, for the audit log.
        self.address = ""
        self._channel: Channel | None = None
        self._has_sent = False
        # Whether the daemon on this channel may be an older one, which a call would end.
        self._is_unchecked = True

    def call(self, call: Call[Params, Result], params: Given[Params]) -> Result:
        """A parameter named `timeout` counts from now, however often the call is made."""
        arguments = cast(Mapping[str, Any], params)
        if not self.home.system and call.name == calls.CONTROL.name and arguments.get("verb") == "purge":
            for _ in range(_TRIES_TO_MAKE_ROOM):
                with suppress(DaemonFailed):
                    return self._call(call, params)
                self._make_room(arguments)
        return self._call(call, params)

    def _make_room(self, purge: Mapping[str, Any]) -> None:
        """Far over a quota, every daemon ends at its first write. Deleting the jobs' files needs no write."""
        self.close()
        with suppress(GpuceError):  # The daemon's complaint, which comes again, says more.
            self._channel = start_reader(self.home, self.environ)
            self._exchange(calls.CONTROL.name, purge, 0)
        self.close()

    def _call(self, call: Call[Params, Result], params: Given[Params]) -> Result:
        arguments = dict(cast(Mapping[str, Any], params))
        began, timeout = time.monotonic(), arguments.get("timeout", 0)
        backoff = Backoff(0.005, 0.5, RETRY_SECONDS + timeout)
        repeats, failed_writes = count(), 0
        while True:
            if not self._connected():
                refuse_to_migrate(self.home)
                with delays.waiting_for(f"a daemon to start in {self.home.local}", expected_seconds=5):
                    if read_only_cause(self.home):
                        self._channel = start_reader(self.home, self.environ)
                    else:
                        start_daemon(self.home, self.environ)
            if timeout:
                arguments["timeout"] = max(timeout - (time.monotonic() - began), 0)
            # There may be no daemon yet, if another client's has won the folder and is still starting.
            reply = (
                self._exchange(call.name, arguments, next(repeats)) if self._connected() else DaemonReply()
            )
            if "result" in reply:
                return cast(Result, reply["result"])
            # A daemon whose write fails frees its reserve as it goes, so the next one may well succeed.
            failed_writes += "failing" in reply
            if "error" in reply or failed_writes > 1:
                raise self._error(reply)
            # It died, or is making way for a daemon that suits us better.
            self.close()
            if not backoff.pause():
                raise DaemonFailed(f"the daemon keeps stopping before it answers; see {self.home.log}")

    def call_if_running(self, call: Call[Params, Result], params: Given[Params]) -> Result | None:
        """None if no daemon answers. Never starts one."""
        reply = self._exchange(call.name, cast(Mapping[str, Any], params), 0)
        if "error" in reply:
            raise self._error(reply)
        return cast(Result, reply["result"]) if "result" in reply else None

    def do_without_daemon(self) -> None:
        """If none runs, has a reader answer the calls that only read. A daemon would start the waiting jobs."""
        if not (self._connected() or self.home.system) and os.path.exists(self.home.store):
            self._channel = start_reader(self.home, self.environ)

    def resume_daemon(self) -> None:
        """Lets a daemon that a signal has stopped go on."""
        if (channel := self._connected()) and (daemon := DaemonProcess(channel.socket)).is_stopped():
            daemon.resume()

    def mention_stopped_daemon(self) -> None:
        """For a command that depends on the daemon without calling it. Never starts one."""
        if self._channel is not None and DaemonProcess(self._channel.socket).has_gone():
            self.close()
        with suppress(GpuceError):
            if (channel := self._connected()) and (daemon := DaemonProcess(channel.socket)).is_stopped():
                delays.say_once(daemon.delay(self.home.base))

    def send_inputs(self, request: JobRequest) -> None:
        """The daemon reads them where they are."""

    def copy_log(
        self, job: JobView, stream: Stream, offset: int, sink: BinaryIO, end: int | None = None
    ) -> int:
        is_anothers = self.home.system and job["user"] != user_name(os.geteuid())
        if is_anothers:
            # It may be a link or a pipe by now, and root_squash may hide it, so the daemon opens it as them.
            log = self.call(calls.OPEN_LOG, {"job": str(job["id"]), "stream": stream})
        else:
            log = self._open_own_log(job, stream)
        if log is None:
            return max(offset, 0)
        with log:
            size = os.fstat(log.fileno()).st_size
            if size >= offset or end is not None:
                log.seek(offset if offset >= 0 else max(size + offset, 0))
            while piece := log.read(_PIECE if end is None else max(min(end - log.tell(), _PIECE), 0)):
                sink.write(
                    re.sub(_DRIVES_A_TERMINAL, b"?", piece) if is_anothers and sink.isatty() else piece
                )
            return log.tell()

    def _open_own_log(self, job: JobView, stream: Stream) -> BinaryIO | None:
        stdout, stderr = (
            from_daemon(path or os.devnull) for path in (job["stdout_path"], job["stderr_path"])
        )
        with delays.waiting_for(f"the file system that holds the logs of job {job['id']}"):
            # Opened anew each time, since that is when NFS looks for more.
            return None if (path := log_file(stream, stdout, stderr)) is None else open(path, "rb")

    def copy_output(self, job: int, name: str, file: BinaryIO) -> None:
        with self.call(calls.OPEN_OUTPUT, {"job": str(job), "name": name}) as output:
            _copy(output, file)

    def close(self) -> None:
        if self._channel is not None:
            self._channel.close()
            self._channel = None

    def _connected(self) -> Channel | None:
        if self._channel is None:
            with delays.waiting_for(f"the file system of the state folder {self.home.base}"):
                self._channel, self._is_unchecked = connect(self.home), True
        return self._channel

    def _exchange(self, method: str, arguments: Mapping[str, Any], repeats: int) -> DaemonReply:
        """The reply, which is empty if there was none."""
        if (channel := self._connected()) is None:
            return {}
        if self._is_unchecked and method not in (calls.STATUS.name, calls.STOP.name):
            refuse_to_migrate(self.home)
            self._is_unchecked = False
        request: Envelope = {
            "method": method,
            "arguments": arguments,
            "repeats": repeats,
            "notes": True,
            "version": __version__,
            "config": for_daemon(user_settings_file(self.environ)),
            "config_required": bool(self.environ.get("GPUCE_CONFIG")),
            "pretend": self.environ.get("GPUCE_PRETEND", "") if self.home.pretend else "",
        }
        if self.bearer is not None:
            request["bearer"], request["address"] = self.bearer, self.address
        try:
            # A service keeps its connections, and its callers would otherwise get no answer at all.
            if not self._has_sent or self.bearer is not None:
                self._refuse_stopped_daemon(DaemonProcess(channel.socket))
            self._has_sent = True
            channel.send(request)
            reply = self._receive(channel, arguments.get("timeout", 0))
        except ConnectionError:
            return {}
        except BaseException:
            self.close()  # Otherwise the next call would get this one's reply.
            raise
        if channel.descriptors:
            return {"result": open(channel.descriptors.pop(), reply.get("mode", "rb"))}
        return reply

    def _refuse_stopped_daemon(self, daemon: DaemonProcess) -> None:
        """Only before the first request. One that was sent would still be carried out, so it is waited for."""
        backoff = Backoff(0.01, 0.1, _STOPPED_SECONDS)
        while daemon.is_stopped():
            if not backoff.pause():
                raise GpuceError(daemon.delay(self.home.base))

    def _receive(self, channel: Channel, expected_seconds: float) -> DaemonReply:
        """Says why the reply is late, unless the daemon has said so itself."""
        readable = select.poll()
        readable.register(channel.socket, select.POLLIN)
        # A reply that was to take long is not late yet, but a stopped daemon is worth a word at any time.
        late_at = time.monotonic() + expected_seconds + delays.SILENT_SECONDS
        while True:
            while not readable.poll(1000 * delays.SILENT_SECONDS):
                daemon = DaemonProcess(channel.socket)
                if time.monotonic() >= late_at or daemon.is_stopped():
                    delays.say_once(daemon.delay(self.home.base))
            for message in cast(list[DaemonReply], channel.read()):
                if "note" not in message:
                    return message
                delays.say_once(message["note"])
                late_at = float("inf")

    def _error(self, reply: DaemonReply) -> GpuceError:
        if "error" not in reply:
            return DaemonFailed(reply["failing"])
        message = reply["error"]
        # Any other daemon would have made way for ours.
        if self.home.system and "version" not in reply:
            message += ". The system daemon is older than this command; ask an administrator to restart it"
        return KINDS.get(reply["kind"], GpuceError)(message) if "kind" in reply else GpuceError(message)


def _copy(source: BinaryIO, sink: BinaryIO) -> None:
    """`shutil` takes too long to import for the quick commands."""
    while piece := source.read(_PIECE):
        sink.write(piece)
