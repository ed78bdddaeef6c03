"""The agent's loop. It lasts as long as its channel, and the daemon that it starts outlasts both."""

from __future__ import annotations

import io
import os
import sys
import threading
from contextlib import suppress

from gpuce import __version__
from gpuce.agent.dispatch import Agent, refusal
from gpuce.agent.handlers import bind_all
from gpuce.agent.login import end_shells
from gpuce.connections.ssh.messages import (
    NO_CALL,
    AgentGreeting,
    AgentReply,
    AgentRequest,
    LaptopGreeting,
    pack,
    unpack,
)
from gpuce.connections.ssh.wire import HEARTBEATS_IN_A_TIMEOUT, MARKER, Wire, WireBroken
from gpuce.model.errors import TooLarge

_SECONDS_TO_GREET = 60
# The laptop is to give up first, since it knows what to tell its user.
_TIMEOUTS_OF_PATIENCE = 3


def serve() -> None:
    """Returns at the end of the input, or after a silence. Calls may still be under way."""
    reader, writer = _take_channel()
    greeting: AgentGreeting = {"release": __version__, "node": os.uname().nodename}
    os.write(writer, MARKER)
    wire = Wire(reader, writer, _SECONDS_TO_GREET, _SECONDS_TO_GREET)
    wire.send(NO_CALL, pack(greeting))
    sys.stderr = _Notes(wire)
    with suppress(WireBroken):
        laptop = unpack(wire.receive()[1], LaptopGreeting)
        wire.patience = laptop["timeout"] * _TIMEOUTS_OF_PATIENCE
        wire.heartbeat = laptop["timeout"] / HEARTBEATS_IN_A_TIMEOUT
        agent = Agent(laptop["setup"])
        bind_all(agent)
        while True:
            number, message = wire.receive()
            try:
                threading.Thread(target=_answer, args=(agent, wire, number, message), daemon=True).start()
            except RuntimeError:
                wire.send(number, pack({"error": "can start no more threads; see your limits there"}))
    end_shells()


def _answer(agent: Agent, wire: Wire, number: int, message: bytes) -> None:
    try:
        wire.send(number, pack(agent.answer(unpack(message, AgentRequest))))
    except TooLarge as error:
        wire.send(number, pack(refusal(error)))
    except Exception as error:
        wire.send(number, pack({"error": f"failed ({error!r})"}))


def _take_channel() -> tuple[int, int]:
    """Moves it to descriptors that no child inherits, and that no library prints to."""
    channel = os.dup(0), os.dup(1)
    nowhere = os.open(os.devnull, os.O_RDWR)
    for standard in 0, 1, 2:
        os.dup2(nowhere, standard)
    os.close(nowhere)
    return channel


class _Notes(io.TextIOBase):
    """What a command would tell its user goes to the laptop."""

    def __init__(self, wire: Wire) -> None:
        self._wire = wire

    def write(self, text: str) -> int:
        if text.strip():
            note: AgentReply = {"note": text.strip().removeprefix("gpuce: ")[:2000]}
            self._wire.send(NO_CALL, pack(note))
        return len(text)
