"""The daemon's side of its shepherds."""

import asyncio
import os
import socket

from gpuce.connections.channel import Channel
from gpuce.targets.local import shepherds

LARGE = {"do": "run", "order": {"command": ["x" * (4 << 20)]}}


def test_a_shepherd_that_is_slow_to_read_holds_up_nothing_and_gets_all_in_order():
    async def test():
        shepherd = shepherds.ShepherdProcess(Channel(ours), os.getpid(), lambda *_: None)
        with open(os.devnull) as claim:
            shepherd.tell(LARGE, [claim])
        shepherd.tell({"do": "cancel"})
        other, messages = Channel(theirs), []
        while len(messages) < 2:
            messages += await asyncio.to_thread(other.read)
        assert (messages, len(other.descriptors)) == ([LARGE, {"do": "cancel"}], 1)
        os.close(*other.descriptors)

    ours, theirs = socket.socketpair()
    with ours, theirs:
        asyncio.run(test())


def test_a_shepherd_that_never_reads_is_let_go(monkeypatch):
    async def test():
        heard = asyncio.Queue()
        shepherd = shepherds.ShepherdProcess(
            Channel(ours), os.getpid(), lambda _, said: heard.put_nowait(said)
        )
        shepherd.tell(LARGE)
        assert shepherd.connected
        assert await heard.get() is None and not shepherd.connected

    monkeypatch.setattr(shepherds, "_READ_SECONDS", 0.01)
    ours, theirs = socket.socketpair()
    with ours, theirs:
        asyncio.run(test())
