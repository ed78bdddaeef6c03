"""Finding a state folder's daemon, and starting one when there is none."""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Mapping
from contextlib import suppress

from gpuce.connections.channel import Channel
from gpuce.home import Home
from gpuce.model.errors import GpuceError
from gpuce.system.interpreter import python_command


def socket_address(folder: int) -> str:
    """The socket in an open folder. The folder's own path may be too long for an address."""
    return f"/proc/self/fd/{folder}/socket"


def connect(home: Home) -> Channel | None:
    """A channel to the running daemon, or None if there is none."""
    sock = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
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
    with suppress(ChildProcessError):  # The caller ignores SIGCHLD, or reaps its children itself.
        os.waitpid(pid, 0)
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
