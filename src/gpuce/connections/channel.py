"""Lines of ASCII JSON over a stream socket."""

from __future__ import annotations

import json
import os
import socket
import sys
from collections.abc import Mapping, Sequence
from typing import Any

Message = dict[str, Any]
_MAX_DESCRIPTORS = 253
_MAX_MESSAGE_BYTES = 256 << 20
_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def encode(message: Mapping[str, object]) -> bytes:
    return _to_json(message).encode() + b"\n"


class Channel:
    """Messages over a stream socket, and the descriptors that came with them."""

    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock
        self.descriptors: list[int] = []
        self._buffer = bytearray()

    def send(self, message: Mapping[str, object], descriptors: Sequence[int] = ()) -> None:
        data = encode(message)
        if descriptors:
            # `socket.send_fds` and `recv_fds` drop their flags, which would leak descriptors to children.
            packed = b"".join(fd.to_bytes(4, sys.byteorder) for fd in descriptors)
            rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, packed)]
            data = data[self.socket.sendmsg([data], rights, socket.MSG_NOSIGNAL) :]
        if data:
            self.socket.sendall(data, socket.MSG_NOSIGNAL)

    def read(self) -> list[Message]:
        """Reads once, and returns the messages that are now whole. Raises ConnectionError at the end."""
        room = socket.CMSG_SPACE(4 * _MAX_DESCRIPTORS)
        data, rights, _, _ = self.socket.recvmsg(1 << 16, room, socket.MSG_CMSG_CLOEXEC)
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
