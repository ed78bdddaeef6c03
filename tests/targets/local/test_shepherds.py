"""The daemon's side of its shepherds."""

import asyncio
import os
import socket

import psutil

from gpuce.connections.channel import Channel
from gpuce.system import owners
from gpuce.targets.local import shepherds
from gpuce.testing.driver import eventually
from tests.support import needs
from tests.support.queues import on_a_bench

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


def test_a_shepherd_is_not_used_again_once_its_users_groups_have_changed(tmp_path, monkeypatch):
    async def test(bench):
        pool = shepherds.ShepherdPool(bench.queue.site, lambda *_: None)
        taken = []
        try:
            for groups in (1, 44), (1, 44), (1,):
                account = owners.Account(1, 1, groups, "daemon", "/", "/bin/sh")
                monkeypatch.setattr(owners, "account", lambda uid, account=account: account)
                taken.append(pool.take(1))
                pool.give_back(taken[-1])
            assert taken[0] is taken[1]
            eventually(lambda: psutil.Process(taken[2].pid).uids().real == 1)
            with open(f"/proc/{taken[2].pid}/status") as status:
                assert [line.split()[1:] for line in status if line.startswith("Groups:")] == [["1"]]
        finally:
            for shepherd in taken:
                shepherd.process.kill()
                shepherd.process.wait()
            while any(shepherd.connected for shepherd in taken):
                await asyncio.sleep(0.01)

    needs.as_user(1)
    on_a_bench(tmp_path, test)
