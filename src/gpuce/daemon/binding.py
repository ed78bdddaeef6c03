"""Tying a row of the table of calls to the coroutine that answers it."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from gpuce.api.calls import Call, Params, Result
from gpuce.daemon.access import Caller


class RestartNeeded(Exception):
    """A daemon that the client starts itself would serve it better, so this one exits."""


class Binding(NamedTuple):
    call: Call[Any, Any]
    handler: Callable[[Caller, Any], Awaitable[object]]


def bind(call: Call[Params, Result], handler: Callable[[Caller, Params], Awaitable[Result]]) -> Binding:
    """This is where mypy compares a handler with its row."""
    return Binding(call, handler)
