"""Streams of bytes between a laptop and a host's agent, and `run`, which has a terminal by them.

A stream is a descriptor that the agent holds under a random name. It is read and written by calls, which overlap
with all others, so a slow reader holds up its own stream alone. It ends with the agent, and so with the link.
"""

from typing import NotRequired, TypedDict

from gpuce.api.calls import Call

LARGEST_PIECE = 1 << 20


class OneStream(TypedDict):
    stream: str


class StreamPiece(OneStream):
    data: bytes


READ_STREAM = Call[OneStream, bytes](
    "read_stream", "Waits for a stream's next bytes. There are none at its end.", repeatable=False
)
WRITE_STREAM = Call[StreamPiece, bool](
    "write_stream", "Waits until it has taken these. False if nothing reads it any more.", repeatable=False
)
CLOSE_STREAM = Call[OneStream, None](
    "close_stream", "Close a stream that no other call is using.", repeatable=False
)


class Wiring(TypedDict):
    """How a program's standard streams are to be made, so that they are like ours."""

    # Those of the descriptors 0, 1 and 2 that are to be a terminal, and its rows and columns. The rest are pipes.
    on_terminal: list[int]
    size: tuple[int, int]
    # Standard output and standard error are one stream.
    joined: bool


class ForegroundRequest(Wiring):
    """For a job that was submitted with `foreground`."""

    job: int
    # Its id for the user, and the warnings that they have had.
    known_as: int
    warned: list[str]
    wait_limit: float | None
    waited: float


class ForegroundStreams(TypedDict):
    # It takes a line of JSON for each `ForegroundControl`, and gives the exit status. At its end the job is hung up on.
    control: str
    stdin: str
    stdout: str
    stderr: str


class ForegroundControl(TypedDict):
    # By name, since systems number them differently.
    signal: NotRequired[str]
    size: NotRequired[tuple[int, int]]


RUN_FOREGROUND = Call[ForegroundRequest, ForegroundStreams](
    "run_foreground", "Wait for a job and run it, as `gpuce run` does there.", repeatable=False
)
