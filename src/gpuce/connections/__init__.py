"""Talking to the daemon: lines of ASCII JSON over a Unix socket, and starting a daemon when there is none."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, BinaryIO, TypeAlias

from gpuce import __version__
from gpuce.connections.channel import Channel, Message
from gpuce.connections.starting import connect, start_daemon
from gpuce.home import Home, user_settings_file
from gpuce.model.errors import KINDS, GpuceError, Refused
from gpuce.system.localtext import for_daemon, from_daemon
from gpuce.system.paths import same_file

if TYPE_CHECKING:
    from gpuce.connections.server import Server

Connection: TypeAlias = "Daemon | Server"

# How long a client keeps trying when daemons die under it or are slow to start.
PATIENCE = 60.0


def connection(environ: Mapping[str, str] = os.environ, token: str | None = None) -> Connection:
    """To the service that GPUCE_SERVER names, or else to this machine's daemon."""
    if not (address := environ.get("GPUCE_SERVER", "").strip()):
        return Daemon(environ)
    if environ.get("GPUCE_PRETEND", "") not in ("", "0"):
        raise Refused("pretend GPUs are this machine's; leave out --pretend, or --server and GPUCE_SERVER")
    return connect_server(address, environ, token)


def connect_server(
    address: str, environ: Mapping[str, str], token: str | None = None, timeout: float = 300
) -> Server:
    try:
        from gpuce.connections.server import Server
    except ImportError as error:
        raise GpuceError(f"reaching a server needs {error.name}; install gpuce[serve]") from None
    return Server(address, environ, token, timeout)


class Daemon:
    """Calls the daemon's service. Every call is safe to repeat, so one whose daemon dies is made again."""

    # The URL of a connection that leaves this machine.
    server = None

    def __init__(self, environ: Mapping[str, str] | None = None) -> None:
        self.environ = dict(os.environ if environ is None else environ)
        self.home = Home(self.environ)
        self.pretend = self.home.pretend
        # A token that the daemon is to go by, in place of who we are.
        self.bearer: str | None = None
        self._channel: Channel | None = None

    def call(self, method: str, **arguments: Any) -> Any:
        """An argument named `timeout` counts from now, however often the call is made."""
        began, timeout = time.monotonic(), arguments.get("timeout")
        first_failure = None
        repeats = failed_writes = 0
        for tries in range(1000):
            if not self._connected():
                start_daemon(self.home, self.environ)
            if timeout:
                arguments["timeout"] = max(began + timeout - time.monotonic(), 0)
            reply = {}
            # There may be no daemon yet, if another client's has won the folder and is still starting.
            if self._connected():
                reply = self._exchange(method, arguments, repeats)
                repeats += 1
            if "result" in reply:
                return reply["result"]
            # A daemon whose write fails frees its reserve as it goes, so the next one may well succeed.
            failed_writes += "failing" in reply
            if "error" in reply or failed_writes > 1:
                raise KINDS.get(reply.get("kind", ""), GpuceError)(reply.get("error") or reply["failing"])
            # It died, or is making way for a daemon that suits us better.
            self.close()
            first_failure = first_failure or time.monotonic()
            if time.monotonic() - first_failure > PATIENCE + (timeout or 0):
                break
            time.sleep(min(0.01 * tries, 0.5))
        raise GpuceError(f"the daemon keeps stopping before it answers; see {self.home.log}")

    def call_if_running(self, method: str) -> Any:
        """None if no daemon answers. Never starts one."""
        reply = self._exchange(method, {}, 0)
        if "error" in reply:
            raise Refused(reply["error"])
        return reply.get("result")

    def send_inputs(self, sent: Message) -> None:
        """The daemon reads them where they are."""

    def copy_log(self, job: Mapping[str, Any], stream: str, offset: int, sink: BinaryIO) -> int:
        """Copies `stdout` or `stderr` from an offset, and returns the next. A shared file counts as `stdout`."""
        path, stdout = (from_daemon(job[f"{name}_path"] or os.devnull) for name in (stream, "stdout"))
        if not os.path.isfile(path) or (stream == "stderr" and same_file(path, stdout)):
            return offset
        # Opened anew each time, since that is when NFS looks for more.
        with open(path, "rb") as log:
            if os.fstat(log.fileno()).st_size >= offset:
                log.seek(offset)
            _copy(log, sink)
            return log.tell()

    def copy_output(self, job: int, name: str, file: BinaryIO) -> None:
        with self.call("open_output", job=str(job), name=name) as output:
            _copy(output, file)

    def close(self) -> None:
        if self._channel is not None:
            self._channel.close()
            self._channel = None

    def _connected(self) -> Channel | None:
        self._channel = self._channel or connect(self.home)
        return self._channel

    def _exchange(self, method: str, arguments: Message, repeats: int) -> Message:
        """The reply, which is empty if there was none."""
        if (channel := self._connected()) is None:
            return {}
        request = {
            "method": method,
            "arguments": arguments,
            "repeats": repeats,
            "notes": True,
            "version": __version__,
            "config": for_daemon(user_settings_file(self.environ)),
            "config_required": bool(self.environ.get("GPUCE_CONFIG")),
            "pretend": self.environ.get("GPUCE_PRETEND", "") if self.home.pretend else "",
        }
        try:
            channel.send(request if self.bearer is None else {**request, "bearer": self.bearer})
            replies: list[Message] = []
            while not replies:
                for message in channel.read():
                    if "note" in message:
                        print(f"gpuce: {message['note']}", file=sys.stderr, flush=True)
                    else:
                        replies.append(message)
        except ConnectionError:
            return {}
        except BaseException:
            self.close()  # Otherwise the next call would get this one's reply.
            raise
        if channel.descriptors:
            # The result is an open file.
            descriptor = channel.descriptors.pop()
            return {"result": open(descriptor, "wb" if method == "begin_upload" else "rb")}
        return replies[0]


def _copy(source: BinaryIO, sink: BinaryIO) -> None:
    while piece := source.read(1 << 20):
        sink.write(piece)


def every_job(daemon: Connection, **selection: Any) -> Iterator[Message]:
    """Fetched a page at a time."""
    after = 0
    while page := daemon.call("jobs", after=after, **selection):
        yield from page
        after = page[-1]["id"]
