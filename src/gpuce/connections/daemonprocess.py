"""The process at the other end of a daemon's socket, and why it may not be answering."""

from __future__ import annotations

import os
import signal
import socket
from contextlib import suppress

from gpuce.model.errors import Forbidden
from gpuce.system.sockets import peer


class DaemonProcess:
    def __init__(self, connected: socket.socket) -> None:
        # The kernel knows it even if the daemon has not accepted the connection. It is 0 in another PID namespace.
        self.pid = peer(connected)[0]

    def is_stopped(self) -> bool:
        return self._state() == "T"

    def has_gone(self) -> bool:
        return bool(self.pid) and self._state() in (None, "Z")

    def resume(self) -> None:
        try:
            os.kill(self.pid, signal.SIGCONT)
        except PermissionError:
            raise Forbidden(
                f"the daemon (pid {self.pid}) is stopped by a signal, and only root can end it"
            ) from None

    def delay(self, state_folder: str) -> str:
        """What to tell someone whom it keeps waiting."""
        name = f"the daemon (pid {self.pid})" if self.pid else "the daemon"
        if self.is_stopped():
            return (
                f"{name} is stopped by a signal; `kill -CONT {self.pid}` lets it go on, "
                "and `gpuce daemon stop` ends it"
            )
        with suppress(OSError):
            # Its file work is done in threads.
            if "D" in map(self._state, os.listdir(f"/proc/{self.pid}/task")):
                return f"waiting for {name}, which waits for a disk or a file server; it uses {state_folder}"
        return f"waiting for {name} to answer"

    def _state(self, thread: str | None = None) -> str | None:
        try:
            with open(f"/proc/{self.pid}/task/{thread or self.pid}/stat", "rb") as file:
                return file.read().rpartition(b") ")[2][:1].decode()
        except OSError:
            return None
