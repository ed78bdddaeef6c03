"""Finding a state folder's daemon, and starting one when there is none.

A daemon listens on the file `socket` in its folder. On a network file system it also listens on an abstract socket,
which answers while the server stalls, and which neither a logout nor a cleaner of /tmp removes. Where the file system
holds no sockets, `socket` is a plain file with the abstract socket's name.
"""

from __future__ import annotations

import os
import socket
import time
import zlib
from collections.abc import Mapping
from contextlib import suppress

from gpuce.connections.channel import Channel
from gpuce.connections.sharedstore import noting_who_serves
from gpuce.home import Home
from gpuce.model.errors import GpuceError
from gpuce.system.disk import FULL
from gpuce.system.interpreter import missing_installation, python_command
from gpuce.system.sockets import peer


class DaemonFailed(GpuceError):
    """It could not start, or could not write its store."""


def socket_address(folder: int) -> str:
    """The socket in an open folder. The folder's own path may be too long for an address."""
    return f"/proc/self/fd/{folder}/socket"


def abstract_name(home: Home) -> str:
    """It is worked out without touching the state folder. A path is one folder only within a mount namespace."""
    mounts = os.stat("/proc/self/ns/mnt").st_ino
    return f"gpuce-daemon/{_daemon_uid(home)}/{mounts}/{zlib.crc32(os.fsencode(home.local)):08x}"


def connect(home: Home) -> Channel | None:
    """A channel to the running daemon, or None if there is none. It leaves `home` as `locate` does."""
    try:
        sock = connect_abstract(home, abstract_name(home)) or _locate_and_connect(home)
    except OSError as error:
        raise unusable(home, error) from None
    return None if sock is None else Channel(sock)


def locate(home: Home) -> None:
    """Points `home` at this host's queue, which may still be under the name that the host had before."""
    if (channel := connect(home)) is not None:
        channel.close()


def connect_abstract(home: Home, name: str) -> socket.socket | None:
    """Any user can take an abstract name, so only a listener of the daemon's user counts, and none is waited for."""
    sock = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    if sock.connect_ex("\0" + name) or peer(sock)[1] != _daemon_uid(home):
        sock.close()
        return None
    sock.setblocking(True)
    return sock


def start_daemon(home: Home, environ: Mapping[str, str]) -> None:
    """Returns once a daemon serves `home`, or raises with its reason for not starting."""
    if home.system:
        _await_system_daemon(home)
        return
    with noting_who_serves(home):
        if complaint := _spawn(home, environ, "main", (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)):
            if (channel := connect(home)) is None:
                raise DaemonFailed(complaint)
            channel.close()


def read_only_cause(home: Home) -> GpuceError | None:
    """The error for whoever would change a state folder that has queues, and that they cannot write."""
    folder = home.local if os.path.isdir(home.local) else home.hosts
    if home.system or os.access(folder, os.W_OK) or not os.access(folder, os.R_OK):
        return None
    cause = (
        "its file system is read-only"
        if os.statvfs(folder).f_flag & os.ST_RDONLY
        else "you may not write there"
    )
    return GpuceError(
        f"cannot change anything in the state folder {home.base}: {cause}. `ls`, `show`, `logs` and `usage` work. "
        "Mend that, or set GPUCE_HOME to another."
    )


def start_reader(home: Home, environ: Mapping[str, str]) -> Channel:
    """A channel to a process that answers the calls which need no write, until the channel is closed."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        if complaint := _spawn(home, environ, "read_only_main", (os.POSIX_SPAWN_DUP2, theirs.fileno(), 0)):
            raise GpuceError(complaint)
        return Channel(ours.dup())


def unusable(home: Home, error: OSError) -> GpuceError:
    remedy = "Free some space" if error.errno in FULL else "Mend that"
    return GpuceError(
        f"cannot use the state folder {home.base}: {error.strerror}. {remedy}, or set GPUCE_HOME to another."
    )


def _spawn(home: Home, environ: Mapping[str, str], function: str, stdin: tuple[int | str, ...]) -> str:
    """Returns once it is ready or has given up, with the last line of any complaint."""
    if missing := missing_installation():
        raise GpuceError(f"cannot start the daemon: {missing}")
    command = python_command("gpuce.daemon.main", function, site=True)
    reader, writer = os.pipe()
    # The daemon lets go of this pipe once it listens. Until then, it is where complaints go.
    with open(reader, errors="replace") as pipe:
        try:
            pid = os.posix_spawn(
                command[0],
                command,
                {**environ, "GPUCE_HOME": home.base},
                file_actions=[
                    (os.POSIX_SPAWN_DUP2, writer, 2),
                    stdin,
                    (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0),
                ],
                # Away from the terminal's signals. It makes its own session, which conda's Python cannot do here.
                setpgroup=0,
            )
        except OSError as error:
            raise GpuceError(f"cannot start the daemon with {command[0]}: {error.strerror}") from None
        finally:
            os.close(writer)
        complaint = pipe.read().strip()
    with suppress(ChildProcessError):  # The caller ignores SIGCHLD, or reaps its children itself.
        os.waitpid(pid, 0)
    return complaint.rpartition("\n")[2]


def _locate_and_connect(home: Home) -> socket.socket | None:
    if home.find_queue() or (only := home.adoptable_queue()) is None:
        return _connect_in_folder(home)
    home.use(only)
    sock = _connect_in_folder(home)
    if sock is not None and not home.system and not _shares_host_name(peer(sock)[0]):
        # The host has not been renamed. We are in a container beside that daemon, or it is in one.
        sock.close()
        home.use(home.current_name())
        return _connect_in_folder(home)
    return sock


def _connect_in_folder(home: Home) -> socket.socket | None:
    try:
        folder = os.open(home.local, os.O_PATH | os.O_DIRECTORY)
    except FileNotFoundError:
        return None
    sock = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
    try:
        sock.connect(socket_address(folder))
    except OSError as error:
        sock.close()
        if not isinstance(error, FileNotFoundError | ConnectionError):
            raise
    else:
        return sock
    finally:
        os.close(folder)
    try:
        with open(home.socket, errors="replace") as file:
            return connect_abstract(home, file.read(100))
    except OSError:
        return None  # It is a real socket, or is not there.


def _shares_host_name(pid: int) -> bool:
    try:
        return os.path.samefile(f"/proc/{pid}/ns/uts", "/proc/self/ns/uts")
    except FileNotFoundError:
        # It has just died, and its queue is free. One in another PID namespace has no pid here.
        return pid != 0
    except OSError:
        return False


def _daemon_uid(home: Home) -> int:
    return 0 if home.system else os.geteuid()


def _await_system_daemon(home: Home) -> None:
    """Only root can start it, but it may be restarting."""
    for _ in range(50):
        if (channel := connect(home)) is not None:
            channel.close()
            return
        time.sleep(0.1)
    raise GpuceError(
        "this machine's queue is not running. An administrator can start it with `gpuce site init`"
    )
