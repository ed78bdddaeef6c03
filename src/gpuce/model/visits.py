"""The messages between a job's owner and the helper that its shepherd starts for each `attach` and `forward`.

They travel beside the strands of `system.strands`. The two ends may be of different releases, so keys are only added.
"""

from __future__ import annotations

from typing import TypedDict

# What a job's `GPUCE_PORT` is chosen from.
JOB_PORTS = range(20000, 29000)


class VisitCommand(TypedDict):
    """Its strands are numbered as its descriptors are."""

    # Empty for the job's shell.
    words: list[str]
    # Those of the descriptors 0, 1 and 2 that are to be a terminal, its rows and columns, and what describes it.
    on_terminal: list[int]
    size: tuple[int, int]
    variables: dict[str, str]
    # Standard error goes where standard output does.
    joined: bool


class ToVisit(TypedDict, total=False):
    # The first message has one of these two.
    run: VisitCommand
    forward: bool
    # For the command. A signal goes by name, since systems number them differently.
    signal: str
    size: tuple[int, int]
    # A new strand, for a connection to the job's port.
    connect: int


class FromVisit(TypedDict, total=False):
    # The answer to `forward`: the job's port, and the `door.place` at which it is.
    port: int
    place: str
    # A connection is waiting for the job's server to start.
    unanswered: bool
    # The command's exit status, as a shell gives it, once all its output has been sent.
    status: int
    # Why what was asked cannot be done.
    problem: str
    # The attempt is over.
    over: bool
