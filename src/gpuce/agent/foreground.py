"""Starting the host's side of a laptop's `gpuce run`, on a terminal or on pipes."""

from __future__ import annotations

import fcntl
import json
import os
import socket
import subprocess
import termios
from contextlib import ExitStack, suppress
from functools import partial

from gpuce.agent.dispatch import Agent
from gpuce.agent.streams import AgentStreams
from gpuce.api.streams import LARGEST_PIECE, RUN_FOREGROUND, ForegroundRequest, ForegroundStreams
from gpuce.system.interpreter import python_command
from gpuce.system.terminals import open_terminal

_OUTPUT_MODES = 1


def bind(agent: Agent, streams: AgentStreams) -> None:
    agent.bind(RUN_FOREGROUND, partial(_start, agent, streams))


def _start(agent: Agent, streams: AgentStreams, request: ForegroundRequest) -> ForegroundStreams:
    with agent.daemon() as connection:
        environ = connection.environ
    with ExitStack() as closing:

        def keep(ours: int, theirs: int) -> tuple[str, int]:
            closing.callback(os.close, theirs)
            return streams.add(ours), theirs

        on_terminal = request["on_terminal"]
        ends = dict.fromkeys(on_terminal, keep(*_terminal(request))) if on_terminal else {}
        ends[0] = ends.get(0) or keep(*reversed(_pipe()))
        ends[1] = ends.get(1) or keep(*_pipe())
        ends[2] = ends[1] if request["joined"] else ends.get(2) or keep(*_pipe())
        name, control = keep(*(end.detach() for end in socket.socketpair()))
        subprocess.Popen(
            [*python_command("gpuce.cli.hostsession"), str(control), json.dumps(request)],
            stdin=ends[0][1],
            stdout=ends[1][1],
            stderr=ends[2][1],
            pass_fds=[control],
            env=environ,
            start_new_session=True,
        )
    return {"control": name, "stdin": ends[0][0], "stdout": ends[1][0], "stderr": ends[2][0]}


def _terminal(request: ForegroundRequest) -> tuple[int, int]:
    ours, theirs = open_terminal(request["size"])
    if 0 not in request["on_terminal"]:
        modes = termios.tcgetattr(theirs)
        modes[_OUTPUT_MODES] &= ~termios.OPOST  # The laptop's terminal still ends the lines itself.
        termios.tcsetattr(theirs, termios.TCSANOW, modes)
    return ours, theirs


def _pipe() -> tuple[int, int]:
    """A round trip carries no more than it holds."""
    reader, writer = os.pipe()
    with suppress(OSError):
        fcntl.fcntl(reader, fcntl.F_SETPIPE_SZ, LARGEST_PIECE)
    return reader, writer
