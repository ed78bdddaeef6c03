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
# A shepherd runs as its job's owner, and the daemon decodes each of its messages in one go.
SHEPHERD_BYTES = 1 << 20
to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def encode(message: Mapping[str, object]) -> bytes:
    return to_json(message).encode() + b"\n"


class Channel:
    """Messages over a stream socket, and the descriptors that came with them."""

    def __init__(self, sock: socket.socket, most_bytes: int = _MAX_MESSAGE_BYTES) -> None:
        self.socket = sock
        self.descriptors: list[int] = []
        # What has been received, and not taken yet.
        self.buffer = bytearray()
        self._most_bytes = most_bytes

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
        data = self.fill()
        if len(self.buffer) > self._most_bytes:
            raise ConnectionAbortedError("the other side sends more than any message holds")
        return self.take_messages() if b"\n" in data else []

    def fill(self) -> bytes:
        """Reads once into the buffer, and returns what came."""
        room = socket.CMSG_SPACE(4 * _MAX_DESCRIPTORS)
        data, rights, _, _ = self.socket.recvmsg(1 << 16, room, socket.MSG_CMSG_CLOEXEC)
        if not data:
            raise ConnectionResetError("the other side has closed the connection")
        for _, _, packed in rights:
            self.descriptors += memoryview(packed).cast("i")
        if len(self.descriptors) > _MAX_DESCRIPTORS:
            raise ConnectionAbortedError("the other side sends more descriptors than any message has")
        self.buffer += data
        return data

    def take_messages(self) -> list[Message]:
        *lines, self.buffer = self.buffer.split(b"\n")
        return [json.loads(line) for line in lines]

    def take_line(self) -> bytearray:
        """The first, which must be whole. It is not copied, since it may be very long."""
        line, end = self.buffer, self.buffer.index(b"\n")
        self.buffer = line[end + 1 :]
        del line[end:]
        return line

    def close(self) -> None:
        self.socket.close()
        while self.descriptors:
            os.close(self.descriptors.pop())
