"""What `run` and a batch job's shepherd say to each other, through the job's door, to give the job its input.

`run` sends a piece of input only when the last has been taken. So the shepherd can always listen, and silence means
that the terminal is lost. And after a break, `run` still has whatever may not have arrived.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypedDict

from gpuce.model.errors import Refused
from gpuce.model.units import parse_duration

# The kinds of frame from `run`: a `TerminalGreeting`; the rows and columns, which it also sends as a sign of life; and
# a piece of input, numbered by its offset, which is empty at the input's end.
HELLO, SIZE, INPUT = 1, 2, 3
# From the shepherd: the number of bytes that it has taken; a piece of the terminal's output, numbered by where that
# ends in the log; and that this attempt needs `run` no more.
TAKEN, OUTPUT, OVER = 4, 5, 6

HEARTBEAT_SECONDS = 1.0
WAIT_VARIABLE = "GPUCE_TERMINAL_WAIT"
_DEFAULT_WAIT, _SHORTEST_WAIT = "2m", 3 * HEARTBEAT_SECONDS


class TerminalGreeting(TypedDict):
    # The job is to have a terminal, and not a pipe. Its standard error may go there too.
    terminal: bool
    errors_too: bool
    size: tuple[int, int]
    # The input comes from a keyboard, so there is no whole of which the job could miss a part.
    typed: bool
    # How much input has been taken so far, by any attempt.
    taken: int
    # Random. A second `run` with the same key is not given the first one's job.
    caller: str


def terminal_wait(variables: Mapping[str, str]) -> float:
    """For how many seconds a job waits for its `run`, at its start or after a break."""
    try:
        return max(parse_duration(variables.get(WAIT_VARIABLE) or _DEFAULT_WAIT), _SHORTEST_WAIT)
    except ValueError as error:
        raise Refused(f"{WAIT_VARIABLE}: {error}") from None


def no_input_on(place: str) -> Refused:
    return Refused(
        f"{place} cannot give a job a terminal or standard input, and this one is interactive or has input piped "
        "to it; give it a script or a file to read, add </dev/null if that input is not for it, or use another target"
    )
