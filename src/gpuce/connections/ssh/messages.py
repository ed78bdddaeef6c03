"""What a laptop and an agent say to each other. They may be of different releases, so keys are only ever added.

Each end begins with a message of number 0. After that, a call and its reply have the same number.
"""

import io
import json
from collections.abc import Mapping
from typing import Any, TypedDict, TypeVar

import msgspec

from gpuce.api.agent import HostSetup
from gpuce.connections.ssh.wire import WireGarbled

T = TypeVar("T")
NO_CALL = 0
# In the JSON, {_BYTES: size} stands for bytes that follow it. No text, and no escaped byte, has this character.
_BYTES = "\ud800"


class AgentGreeting(TypedDict):
    release: str
    # One address may lead to several machines.
    node: str


class LaptopGreeting(TypedDict):
    setup: HostSetup
    # The seconds of silence after which the laptop gives up.
    timeout: float


class AgentRequest(TypedDict):
    method: str
    arguments: Any


class AgentReply(TypedDict, total=False):
    result: Any
    error: str
    # The error's class. There is none if the agent itself is at fault.
    kind: str
    # Why some answer is slow to come. It belongs to no call.
    note: str


def pack(message: Mapping[str, object]) -> bytes:
    """A line of ASCII JSON, and then any values that are bytes."""
    attached: list[bytes | bytearray] = []

    def attach(value: object) -> dict[str, int]:
        if not isinstance(value, bytes | bytearray):
            raise TypeError(f"a {type(value).__name__} cannot be sent")
        attached.append(value)
        return {_BYTES: len(value)}

    line = json.dumps(message, separators=(",", ":"), default=attach).encode()
    return b"".join([line, b"\n" * bool(attached), *attached])


def unpack(data: bytes, kind: type[T]) -> T:
    stream = io.BytesIO(data)
    line = stream.readline()

    def detach(value: dict[str, Any]) -> object:
        return stream.read(value[_BYTES]) if _BYTES in value else value

    try:
        return msgspec.convert(json.loads(line, object_hook=detach if line.endswith(b"\n") else None), kind)
    except (ValueError, TypeError, OverflowError, RecursionError, msgspec.ValidationError):
        raise WireGarbled from None
