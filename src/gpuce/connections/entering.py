"""The one way into a running job: a stream of bytes to its shepherd's door, from wherever its owner is."""

from __future__ import annotations

import socket
import subprocess
import tempfile
import threading
from typing import Protocol

from gpuce.api import calls
from gpuce.api.entering import OPEN_DOOR
from gpuce.api.types import Door, Entrance
from gpuce.connections.base import Connection
from gpuce.connections.streams import FarStream
from gpuce.model.errors import GpuceError, Refused
from gpuce.system import door
from gpuce.system.splicing import SocketEnd

_MOST_SAID = 2000


class Passage(Protocol):
    """One thread may read while another writes. Each method blocks."""

    def read(self) -> bytes:
        """Nothing at its end."""

    def write(self, data: bytes) -> bool:
        """False if nothing reads it any more."""

    def close(self) -> None: ...


def enter(connection: Connection, job: int, which: Door) -> Passage | None:
    """None if its door is not open at present. `connection` is to the queue that runs the job, here or over SSH."""
    wanted: calls.DoorParams = {"job": str(job), "door": which}
    if connection.url is None:
        opened = open_door(connection, wanted)
        return None if opened is None else SocketEnd(opened)
    if not connection.url.startswith("ssh://"):
        raise Refused("a job cannot be entered through a service; use --server ssh://, or log in there")
    stream = connection.call(OPEN_DOOR, wanted)
    return None if stream is None else FarStream(connection, stream)


def open_door(daemon: Connection, wanted: calls.DoorParams) -> socket.socket | None:
    """Whatever was started for it ends once it is closed."""
    if (entrance := daemon.call(calls.ENTRANCE, wanted)) is None:
        return None
    return _by_scheduler(entrance) if entrance["command"] else door.knock(entrance["name"])


def _by_scheduler(entrance: Entrance) -> socket.socket | None:
    ours, theirs = socket.socketpair()
    with ours, tempfile.TemporaryFile() as errors:
        try:
            with theirs:
                # In a session of its own, so that the terminal's signals are not for it.
                process = subprocess.Popen(
                    entrance["command"],
                    stdin=theirs.fileno(),
                    stdout=theirs.fileno(),
                    stderr=errors,
                    cwd="/",
                    env=entrance["environ"],
                    start_new_session=True,
                )
        except OSError as error:
            raise GpuceError(f"cannot run {entrance['command'][0]}: {error.strerror}") from None
        threading.Thread(target=process.wait, daemon=True).start()
        heard = b""
        try:
            # A byte at a time, since what follows is the door's.
            while not heard.endswith((door.OPENED, door.SHUT)) and (byte := ours.recv(1)):
                heard = heard[-_MOST_SAID:] + byte
        except BaseException:
            process.terminate()  # It may be waiting for its scheduler, and not reading.
            raise
        if heard.endswith((door.OPENED, door.SHUT)):
            return ours.dup() if heard.endswith(door.OPENED) else None
        process.wait()
        errors.seek(0)
        said = (errors.read(_MOST_SAID) or heard).decode(errors="replace").strip()
        raise GpuceError(f"cannot reach the job's node: {said or f'exit status {process.returncode}'}")
