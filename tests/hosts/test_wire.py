"""The frames and messages on an SSH channel, and the addresses that lead to one."""

import contextlib
import os
import random
import socket
import struct
import threading
import zlib

import pytest

from gpuce.connections.ssh.destination import SshDestination
from gpuce.connections.ssh.messages import AgentReply, pack, unpack
from gpuce.connections.ssh.wire import MOST_BYTES, Wire, WireBroken, WireGarbled, WireSilent
from gpuce.model.errors import Refused, TooLarge

LONG = 600


@pytest.fixture
def ends():
    near, far = socket.socketpair()
    with near, far:
        yield near, far


@contextlib.contextmanager
def wire_on(end, patience=LONG, heartbeat=LONG):
    with (
        end.dup() as writer,
        contextlib.closing(Wire(end.fileno(), writer.fileno(), patience, heartbeat)) as wire,
    ):
        yield wire


@contextlib.contextmanager
def serving(wire):
    def serve():
        with contextlib.suppress(WireBroken):
            wire.receive()

    thread = threading.Thread(target=serve)
    thread.start()
    try:
        yield
    finally:
        wire.interrupt()
        thread.join()


def frame(body, kind=2, compressed=False, number=1):
    return struct.pack("!B?II", kind, compressed, number, len(body)) + body


def test_a_short_message_overtakes_a_long_one_that_is_on_its_way(ends):
    long = random.Random(1).randbytes(5_000_000) + bytes(1_000_000)
    with wire_on(ends[0]) as near, wire_on(ends[1]) as far, serving(near):
        near.send(1, long)
        ends[1].setblocking(True)
        assert ends[1].recv(1, socket.MSG_PEEK)
        ends[1].setblocking(False)
        near.send(2, b"short")
        assert [far.receive(), far.receive()] == [(2, b"short"), (1, long)]


def test_text_is_compressed_and_an_idle_wire_sends_heartbeats(ends):
    with wire_on(ends[0], heartbeat=0.01) as near, ends[1].makefile("rb") as far:
        near.send(7, b"import torch\n" * 4000)
        with serving(near):
            *header, size = struct.unpack("!B?II", far.read(10))
            assert header == [2, True, 7] and size < 1000
            assert zlib.decompress(far.read(size)) == b"import torch\n" * 4000
            assert far.read(20) == frame(b"", kind=0, number=0) * 2


def test_silence_and_the_end_of_input_are_told_apart(ends):
    with wire_on(ends[0], patience=0.01) as near:
        with pytest.raises(WireSilent):
            near.receive()
        ends[1].close()
        with pytest.raises(WireBroken, match="has gone"):
            near.receive()


def test_frames_of_a_later_release_are_passed_over(ends):
    ends[1].sendall(frame(b"new", kind=9) + frame(b"old"))
    with wire_on(ends[0]) as near:
        assert near.receive() == (1, b"old")


@pytest.mark.parametrize(
    "sent",
    [
        b"Maintenance is on Tuesday.\n",
        frame(b"not packed", compressed=True),
        frame(zlib.compress(bytes(10_000_000)), compressed=True),
        frame(zlib.compress(bytes(1 << 16)), kind=1, compressed=True) * 1030,
        b"".join(frame(b"x", kind=1, number=number) for number in range(1030)),
    ],
    ids=["text", "damaged", "swelling", "endless", "countless"],
)
def test_what_breaks_the_rules_ends_the_wire(ends, sent):
    near = Wire(ends[0].fileno(), ends[1].fileno(), LONG, LONG, sent)
    with contextlib.closing(near), pytest.raises(WireGarbled):
        near.receive()


def test_a_message_past_the_limit_is_refused(ends):
    with wire_on(ends[0]) as near, pytest.raises(TooLarge, match="64 MiB"):
        near.send(1, bytes(MOST_BYTES + 1))


def test_bytes_and_text_that_is_not_utf8_cross_unchanged():
    name = os.fsdecode(b"caf\xe9\n")
    reply = {"result": {name: [b"\n\xff", {"data": b""}, name], "last": b"\0" * 9}}
    assert unpack(pack(reply), AgentReply) == reply


@pytest.mark.parametrize(
    "data", [b"", b"[]", b"[" * 100_000, b'{"error":1}', b'{"result":{"\\ud800":"x"}}\n.']
)
def test_a_malformed_message_is_garbled(data):
    with pytest.raises(WireGarbled):
        unpack(data, AgentReply)


@pytest.mark.parametrize(
    ("address", "arguments"),
    [
        ("ssh://box", "-- box"),
        ("me@login.example.org", "-l me -- login.example.org"),
        ("ssh://me@realm.org@box:2222", "-l me@realm.org -p 2222 -- box"),
        ("ssh://[::1]:22", "-p 22 -- ::1"),
    ],
)
def test_an_address_gives_its_user_and_port(address, arguments):
    destination = SshDestination.parse(address)
    assert destination.arguments == arguments.split()
    assert str(destination) == address.removeprefix("ssh://")


@pytest.mark.parametrize(
    "address",
    ["", "-v", "-v@box", "me@-v", "a b", "a;b", "$(a)", "box\n", "me:secret@box", "box/path", "box:0"],
)
def test_an_address_is_never_an_option_or_a_command(address):
    with pytest.raises(Refused, match="USER@") as refusal:
        SshDestination.parse(f"ssh://{address}")
    assert "secret" not in str(refusal.value)
