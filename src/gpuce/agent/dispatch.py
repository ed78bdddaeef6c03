"""Answering one call: with a handler of the agent's own, or else by passing it on to the host's daemon."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

from gpuce import __version__
from gpuce.agent.login import login_environ
from gpuce.api import calls
from gpuce.api.agent import HostSetup
from gpuce.api.calls import Call, Given, Params, Result
from gpuce.connections.local import SocketConnection
from gpuce.connections.ssh.messages import AgentReply, AgentRequest
from gpuce.connections.validation import checked_params
from gpuce.model.errors import KINDS, GpuceError

# Those whose results are descriptors cannot be passed on.
_DAEMONS_CALLS = {row.name: row for row in calls.CALLS if row.result not in (BinaryIO, BinaryIO | None)}
_MOST_IDLE_CONNECTIONS = 4


class Agent:
    """What handlers work with. Each call runs in a thread of its own, and may be cut off at any moment."""

    def __init__(self, setup: HostSetup) -> None:
        self.setup = setup
        self._handlers: dict[str, tuple[Call[Any, Any], Callable[[Any], object]]] = {}
        self._environ: dict[str, str] | None = None
        self._logging_in = threading.Lock()
        self._idle: list[SocketConnection] = []

    def bind(self, call: Call[Params, Result], handler: Callable[[Params], Result]) -> None:
        """A row of the daemon's may be bound too, to do more than pass it on."""
        self._handlers[call.name] = call, handler

    @property
    def environ(self) -> dict[str, str]:
        """The variables of a login shell, without those of this SSH connection."""
        with self._logging_in:
            if self._environ is None:
                self._environ = login_environ()
            return dict(self._environ)

    @contextmanager
    def daemon(self) -> Iterator[SocketConnection]:
        """Lends a connection to the host's daemon."""
        try:
            connection = self._idle.pop()
        except IndexError:
            # PYTHONPATH is for the user's programs, and this may start the daemon.
            environ = {name: value for name, value in self.environ.items() if name != "PYTHONPATH"}
            connection = SocketConnection(environ)
        try:
            yield connection
        finally:
            if len(self._idle) < _MOST_IDLE_CONNECTIONS:
                self._idle.append(connection)
            else:
                connection.close()

    def call(self, call: Call[Params, Result], params: Given[Params]) -> Result:
        with self.daemon() as connection:
            return connection.call(call, params)

    def answer(self, request: AgentRequest) -> AgentReply:
        method, arguments = request["method"], request["arguments"]
        try:
            if method in self._handlers:
                row, handler = self._handlers[method]
                return {"result": handler(checked_params(row.params, arguments))}
            if method not in _DAEMONS_CALLS:
                return {
                    "error": f"is release {__version__}, which has no `{method}`; `gpuce host add` upgrades it"
                }
            return {"result": self.call(_DAEMONS_CALLS[method], arguments)}
        except (GpuceError, OSError) as error:
            return refusal(error)


def refusal(error: Exception) -> AgentReply:
    kinds = (kind.__name__ for kind in type(error).__mro__ if kind.__name__ in KINDS)
    return {"error": str(error), "kind": next(kinds, GpuceError.__name__)}
