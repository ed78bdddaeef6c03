"""One user's requests and replies on their way through the socket, within their share of the loop and the memory."""

from __future__ import annotations

import asyncio
import io
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from typing import Any

from gpuce import __version__
from gpuce.connections.channel import Channel, to_json
from gpuce.connections.envelope import DaemonReply
from gpuce.daemon.decoding import MOST_BYTES, SMALL_BYTES, decode
from gpuce.model.errors import TooLarge
from gpuce.model.units import format_size
from gpuce.system import owners
from gpuce.system.slices import in_slices, take_turn

# No more of a user's large requests are read while those that are being answered come to this much.
_REQUEST_BYTES = 16 << 20
# What their large replies may come to before they have read them.
_REPLY_BYTES = 128 << 20
_ITEMS_AT_ONCE = 10


class Traffic:
    def __init__(self, uid: int) -> None:
        self._uid = uid
        self._reading_much, self._answered = asyncio.Lock(), asyncio.Event()
        self._request_bytes = self._reply_bytes = 0

    @asynccontextmanager
    async def request(self, channel: Channel) -> AsyncIterator[Any]:
        """The next one, which counts until it has been answered. One past a limit is refused here."""
        while True:
            try:
                with owners.on_behalf_of(self._uid):
                    request, size = await self._receive(channel)
                break
            except TooLarge as error:
                await self.reply(channel, _refusal(error))
        self._request_bytes += size
        try:
            yield request
        finally:
            self._request_bytes -= size
            self._answered.set()

    async def reply(self, channel: Channel, reply: DaemonReply) -> None:
        if isinstance(file := reply.get("result"), io.IOBase):
            with file:
                opened: DaemonReply = {"result": None, "mode": "wb" if file.writable() else "rb"}
                channel.send(opened, [file.fileno()])
            return
        data, counted = bytearray(), 0
        try:
            with owners.on_behalf_of(self._uid):
                async for piece in in_slices(_pieces(reply)):
                    data += piece.encode()
                    self._reply_bytes += len(data) - counted
                    counted = len(data)
                    if counted > SMALL_BYTES and self._reply_bytes - counted > _REPLY_BYTES:
                        unread = (
                            f"you have over {format_size(_REPLY_BYTES)} of replies unread; read them first"
                        )
                        data = bytearray(to_json(_refusal(TooLarge(unread))).encode())
                        break
            data += b"\n"
            await asyncio.get_running_loop().sock_sendall(channel.socket, data)
        finally:
            self._reply_bytes -= counted

    async def _receive(self, channel: Channel) -> tuple[Any, int]:
        """With its size, if it is large."""
        if b"\n" in channel.buffer:
            await take_turn(self._uid)
        while b"\n" not in channel.buffer and len(channel.buffer) <= SMALL_BYTES:
            await self._read(channel)
        if 0 <= channel.buffer.find(b"\n") <= SMALL_BYTES:
            return await decode(channel.take_line()), 0
        async with self._reading_much:
            while self._request_bytes > _REQUEST_BYTES:
                self._answered.clear()
                await self._answered.wait()
            line = await self._long_line(channel)
            return await decode(line), len(line)

    async def _long_line(self, channel: Channel) -> bytearray:
        """One that is too long is read to its end all the same, since its sender reads nothing before that."""
        ended, too_long = b"\n" in channel.buffer, False
        while not ended:
            if too_long := too_long or len(channel.buffer) > MOST_BYTES:
                channel.buffer.clear()
            ended = b"\n" in await self._read(channel)
        line = channel.take_line()
        if too_long:
            raise TooLarge(f"the request is past the limit of {format_size(MOST_BYTES)}; split it")
        return line

    async def _read(self, channel: Channel) -> bytes:
        loop, readable = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            loop.remove_reader(channel.socket.fileno())
            readable.set()

        loop.add_reader(channel.socket.fileno(), wake)
        await readable.wait()
        await take_turn(self._uid)
        data = channel.fill()
        if channel.descriptors:
            raise ValueError("no request comes with a descriptor")
        return data


def _refusal(error: TooLarge) -> DaemonReply:
    return {"error": str(error), "kind": TooLarge.__name__, "version": __version__}


def _pieces(value: object, depth: int = 2) -> Iterator[str]:
    """Its JSON. A reply is long only for the lists near its top, so those are encoded a few items at a time."""
    if isinstance(value, list) and len(value) > _ITEMS_AT_ONCE:
        for start in range(0, len(value), _ITEMS_AT_ONCE):
            yield ("," if start else "[") + to_json(value[start : start + _ITEMS_AT_ONCE])[1:-1]
        yield "]"
    elif isinstance(value, dict) and value and depth:
        for place, (key, item) in enumerate(value.items()):
            yield f"{',' if place else '{'}{to_json(str(key))}:"
            yield from _pieces(item, depth - 1)
        yield "}"
    else:
        yield to_json(value)
