"""Talking to the daemon: lines of ASCII JSON over a Unix socket, and starting a daemon when there is none.

The quick commands use this directly, so it imports little: `socket` alone costs a third of Python's start.
"""

from __future__ import annotations

import _socket
import json
import os
import sys
import time

from gpuce import __version__
from gpuce.home import Home, user_settings_file
from gpuce.model.errors import KINDS, GpuceError, Refused
from gpuce.model.interpreter import python_command
from gpuce.model.localtext import for_daemon, from_daemon
from gpuce.model.paths import same_file

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Mapping, Sequence
    from typing import Any, BinaryIO, TypeAlias

    from gpuce.transport.server import Server

    Message = dict[str, Any]
    Connection: TypeAlias = "Daemon | Server"

# How long a client keeps trying when daemons die under it or are slow to start.
PATIENCE = 60.0
_MAX_DESCRIPTORS = 253
_MAX_MESSAGE_BYTES = 256 << 20
_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def encode(message: Message) -> bytes:
    return _to_json(message).encode() + b"\n"


def socket_address(folder: int) -> str:
    """The socket in an open folder. The folder's own path may be too long for an address."""
    return f"/proc/self/fd/{folder}/socket"


class Channel:
    """Messages over a stream socket, and the descriptors that came with them."""

    def __init__(self, sock: _socket.socket) -> None:
        self.socket = sock
        self.descriptors: list[int] = []
        self._buffer = bytearray()

    def send(self, message: Message, descriptors: Sequence[int] = ()) -> None:
        data = encode(message)
        if descriptors:
            packed = b"".join(fd.to_bytes(4, sys.byteorder) for fd in descriptors)
            rights = [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, packed)]
            data = data[self.socket.sendmsg([data], rights, _socket.MSG_NOSIGNAL) :]
        if data:
            self.socket.sendall(data, _socket.MSG_NOSIGNAL)

    def read(self) -> list[Message]:
        """Reads once, and returns the messages that are now whole. Raises ConnectionError at the end."""
        room = _socket.CMSG_SPACE(4 * _MAX_DESCRIPTORS)
        data, rights, _, _ = self.socket.recvmsg(1 << 16, room, _socket.MSG_CMSG_CLOEXEC)
        if not data:
            raise ConnectionResetError("the other side has closed the connection")
        for _, _, packed in rights:
            self.descriptors += memoryview(packed).cast("i")
        self._buffer += data
        if len(self._buffer) > _MAX_MESSAGE_BYTES or len(self.descriptors) > _MAX_DESCRIPTORS:
            raise ConnectionAbortedError("the other side sends more than any message holds")
        if b"\n" not in data:
            return []
        *lines, self._buffer = self._buffer.split(b"\n")
        return [json.loads(line) for line in lines]

    def close(self) -> None:
        self.socket.close()
        while self.descriptors:
            os.close(self.descriptors.pop())


def connect(home: Home) -> Channel | None:
    """A channel to the running daemon, or None if there is none."""
    sock = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM)
    try:
        folder = os.open(home.local, os.O_PATH | os.O_DIRECTORY)
        try:
            sock.connect(socket_address(folder))
        finally:
            os.close(folder)
    except (FileNotFoundError, ConnectionError):
        sock.close()
        return None
    except OSError as error:
        sock.close()
        raise _unusable(home, error) from None
    return Channel(sock)


def start_daemon(home: Home, environ: Mapping[str, str]) -> None:
    """Returns once a daemon serves `home`, or raises with its reason for not starting."""
    if home.system:
        _await_system_daemon(home)
        return
    try:
        home.create()
    except OSError as error:
        raise _unusable(home, error) from None
    command = python_command("gpuce.daemon.main", site=True)
    reader, writer = os.pipe()
    try:
        pid = os.posix_spawn(
            command[0],
            command,
            {**environ, "GPUCE_HOME": home.base},
            file_actions=[
                (os.POSIX_SPAWN_DUP2, writer, 2),
                (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
                (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0),
            ],
            # Away from the terminal's signals. It makes its own session, which conda's Python cannot do here.
            setpgroup=0,
        )
    finally:
        os.close(writer)
    # The daemon lets go of this pipe once it listens. Until then, it is where complaints go.
    with open(reader, errors="replace") as pipe:
        complaint = pipe.read().strip()
    try:  # noqa: SIM105
        os.waitpid(pid, 0)
    except ChildProcessError:
        pass  # The caller ignores SIGCHLD, or reaps its children itself.
    if complaint:
        if (channel := connect(home)) is None:
            raise GpuceError(complaint.splitlines()[-1])
        channel.close()


def _await_system_daemon(home: Home) -> None:
    """Only root can start it, but it may be restarting."""
    for _ in range(50):
        if (channel := connect(home)) is not None:
            channel.close()
            return
        time.sleep(0.1)
    raise GpuceError(
        "this machine's queue is not running. Ask an administrator to start the gpuce service, "
        "or set GPUCE_HOME for a queue of your own."
    )


def _unusable(home: Home, error: OSError) -> GpuceError:
    return GpuceError(
        f"cannot use the state folder {home.base}: {error.strerror}. Mend that, or set GPUCE_HOME to another."
    )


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
        from gpuce.transport.server import Server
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
