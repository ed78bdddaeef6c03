"""What surrounds a call on the daemon's socket. Every release must understand it, so keys are only added."""

from typing import Any, Literal, NotRequired, TypedDict


class Envelope(TypedDict):
    method: str
    arguments: Any
    # How often this very call has been made before, to daemons that did not answer.
    repeats: int
    version: str
    # The client's settings file, whether that has to exist, and its number of pretend GPUs.
    config: str
    config_required: bool
    pretend: str
    # Whether the client takes notes before the reply.
    notes: NotRequired[bool]
    # A token that the daemon is to go by, in place of who is connected.
    bearer: NotRequired[str]
    # Where that token came from, for the audit log.
    address: NotRequired[str]


class DaemonReply(TypedDict, total=False):
    result: Any
    # The result is the descriptor that came with the reply, to be opened in this mode.
    mode: Literal["rb", "wb"]
    error: str
    # The error's class, and the release of the daemon that raised it.
    kind: str
    version: str
    # A write has failed, and the daemon is about to exit.
    failing: str
    # Why the answer is slow to come. The reply itself follows.
    note: str
