"""A socket as two functions that never raise, and as one end of a strand."""

from __future__ import annotations

import socket
import threading
from contextlib import suppress

from gpuce.system.strands import PIECE, Strand


class SocketEnd:
    """One thread may read while another writes."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection

    def read(self) -> bytes:
        """Nothing at its end."""
        with suppress(OSError):
            return self._socket.recv(PIECE)
        return b""

    def write(self, data: bytes) -> bool:
        """False if nothing reads it any more."""
        with suppress(OSError):
            self._socket.sendall(data)
            return True
        return False

    def close(self) -> None:
        self._shut(socket.SHUT_RDWR)
        self._socket.close()

    def splice(self, strand: Strand) -> None:
        """Carries both ways, each to its own end, and then closes the socket."""

        def deliver() -> None:
            strand.deliver_to(self.write)
            self._shut(socket.SHUT_WR)

        # Small writes have been gathered already, and must not wait for more.
        with suppress(OSError):
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        (delivering := threading.Thread(target=deliver, daemon=True)).start()
        strand.send_from(self.read)
        delivering.join()
        self._socket.close()

    def _shut(self, how: int) -> None:
        with suppress(OSError):
            self._socket.shutdown(how)
