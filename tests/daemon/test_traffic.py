"""Requests and replies on their way through the socket, and each user's share of the loop."""

import asyncio
import json
import socket
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuce.connections.channel import Channel
from gpuce.daemon import traffic
from gpuce.daemon.decoding import SMALL_BYTES, decode
from gpuce.system import owners
from gpuce.system.slices import in_slices

SINGLE = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
VALUES = st.recursive(
    SINGLE, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=12
)
PADDING = "x" * SMALL_BYTES


def large(text):
    return f'{{"arguments": {{"command": ["{PADDING}"], "options": {text}}}}}'.encode()


@given(VALUES, st.sampled_from([(",", ":"), (" , ", " : ")]))
def test_a_large_request_is_read_as_json_is(value, separators):
    line = large(json.dumps(value, separators=separators))
    assert asyncio.run(decode(line)) == json.loads(line)


@pytest.mark.parametrize(
    "text", ["[1,]", "[1 2]", '{"a" 1}', "{1: 2}", '{"a": 1,}', "[1}", '"open', "1}} 2", ""]
)
def test_a_large_request_that_is_no_json_is_refused(text):
    with pytest.raises(ValueError):
        asyncio.run(decode(large(text)))


def test_many_calls_of_one_user_get_no_more_turns_than_anothers_one(monkeypatch):
    monkeypatch.setattr("gpuce.system.slices._SLICE_SECONDS", -1)
    turns = []

    async def work(uid):
        with owners.on_behalf_of(uid):
            async for _ in in_slices(range(100)):
                turns.append(uid)

    async def main():
        await asyncio.gather(*(work(uid) for uid in [1] * 50 + [2]))

    asyncio.run(main())
    until_his_last = turns[: len(turns) - turns[::-1].index(2)]
    assert Counter(until_his_last)[1] < 300


def test_replies_that_a_user_does_not_read_are_bounded(monkeypatch):
    monkeypatch.setattr(traffic, "_REPLY_BYTES", 3_000_000)
    reply = {"result": {"jobs": ["x" * 10_000] * 200}}

    async def main():
        hers, pairs = traffic.Traffic(1), [socket.socketpair() for _ in range(4)]
        sending = []
        for ours, theirs in pairs:
            ours.setblocking(False)
            theirs.setblocking(False)
            sending.append(asyncio.create_task(hers.reply(Channel(ours), reply)))
            firsts.append(await asyncio.get_running_loop().sock_recv(theirs, 200))
        for _, theirs in pairs:
            theirs.close()
        await asyncio.gather(*sending, return_exceptions=True)
        for ours, _ in pairs:
            ours.close()

    firsts = []
    asyncio.run(main())
    assert [b"replies unread" in first for first in firsts] == [False, False, True, True]
