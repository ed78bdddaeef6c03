"""What the shepherds of one job say to each other.

The first node's words are lines of JSON, and every other node gets them all. The others share one way back, on which
only short lines stay whole. So each sends its reports and its program's two outputs in frames.
"""

from __future__ import annotations

import binascii
import json
import os
import re
import threading
from contextlib import suppress
from queue import SimpleQueue
from typing import Literal, NamedTuple, TypedDict, Union

from gpuce.model.attempt import Order, Receipt

# What a frame is a piece of. The others are the program's descriptors, 1 and 2.
REPORTS = 0
_FRAME_BYTES = 540
_FRAME = re.compile(rb"gpuce (\d+) (\S+) ([012]) ((?:[A-Za-z0-9+/=]{4})+)\n")


class Speaker(NamedTuple):
    rank: int
    name: str


class MeetingPoint(TypedDict):
    """What the nodes' programs need in order to find each other."""

    nodes: int
    address: str
    # For a rendezvous that has no ranks. torchrun serves it only on the node that knows itself by this name,
    # and does not know the addresses of a node's other networks.
    host: str
    # None until the first node has chosen it.
    port: str | None
    # The command starts its own tasks on the other nodes, so only the first runs it.
    once: bool


class PrepareWord(TypedDict):
    do: Literal["prepare"]
    order: Order
    meeting: MeetingPoint
    deadline: float
    # The scheduler's variables, as the batch script has them.
    scheduler: dict[str, str]
    # What the steps that only the first node has, such as a sandbox's, have added to its attempt.
    folders: list[str]
    named: dict[str, str]
    variables: dict[str, str | None]


class PlainWord(TypedDict):
    """`warn` is for `--signal`. A node keeps its devices until `finish` or `stop`."""

    do: Literal["start", "warn", "finish", "stop"]


class SignalWord(TypedDict):
    do: Literal["signal"]
    number: int


NodeWord = Union[PrepareWord, PlainWord, SignalWord]


class NodeNews(TypedDict, total=False):
    """Each brings some of what is known of a node up to date."""

    name: str
    # Of the first node, as this one reaches it.
    address: str | None
    # Its devices are checked and bound; its program has exited; its receipt is final.
    ready: bool
    exited: bool
    ended: bool
    # It is said at once, since the receipt has to wait for the program's last process.
    failed: bool
    receipt: Receipt
    # Its program has been seen to run the likes of `srun`.
    spreads: bool
    # One that the scheduler has sent to the job's tasks, among which the first node's shepherd is not.
    signal: int


class LineSender:
    """Sends from a thread, since a supervisor must never wait. With a `speaker`, it sends that node's reports."""

    def __init__(self, descriptor: int, speaker: Speaker | None = None) -> None:
        self._descriptor, self._speaker = descriptor, speaker
        self._lines: SimpleQueue[bytes | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def send(self, message: NodeWord | NodeNews) -> None:
        # A sender that was killed may have left half a line.
        self._lines.put(b"\n" + json.dumps(message).encode() + b"\n")

    def close(self) -> None:
        """Returns once all has been sent, or cannot be."""
        self._lines.put(None)
        self._thread.join()

    def _run(self) -> None:
        for line in iter(self._lines.get, None):
            if self._speaker is None:
                write_all(self._descriptor, line)
            else:
                send_frames(self._descriptor, self._speaker, REPORTS, line)


def send_frames(descriptor: int, speaker: Speaker, stream: int, data: bytes) -> None:
    """Each is one short write, so several threads and processes may share a pipe."""
    for start in range(0, len(data), _FRAME_BYTES):
        piece = binascii.b2a_base64(data[start : start + _FRAME_BYTES])
        write_all(descriptor, b"gpuce %d %s %d %s" % (speaker.rank, os.fsencode(speaker.name), stream, piece))


def frame_in(line: bytes) -> tuple[Speaker, int, bytes] | None:
    """Its node, stream and data. None for any other line, such as a complaint of the scheduler's."""
    if frame := _FRAME.fullmatch(line):
        with suppress(binascii.Error):
            return Speaker(int(frame[1]), os.fsdecode(frame[2])), int(frame[3]), binascii.a2b_base64(frame[4])
    return None


def write_all(descriptor: int, data: bytes) -> None:
    """Neither a full disk nor a reader that has gone is a reason to end the job here."""
    with suppress(OSError):
        while data:
            data = data[os.write(descriptor, data) :]
