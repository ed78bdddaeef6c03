"""Choosing the connection that the environment asks for."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING

from gpuce.connections.base import Connection
from gpuce.connections.local import SocketConnection
from gpuce.model.errors import Refused

if TYPE_CHECKING:
    from gpuce.connections.rest import RestConnection


def open_connection(environ: Mapping[str, str] = os.environ, token: str | None = None) -> Connection:
    """To the service that GPUCE_SERVER names, or else to this machine's daemon."""
    if not (address := environ.get("GPUCE_SERVER", "").strip()):
        return SocketConnection(environ)
    if environ.get("GPUCE_PRETEND", "") not in ("", "0"):
        raise Refused("pretend GPUs are this machine's; leave out --pretend, or --server and GPUCE_SERVER")
    return open_service(address, environ, token)


def open_service(
    address: str, environ: Mapping[str, str], token: str | None = None, timeout: float = 300
) -> RestConnection:
    from gpuce.connections.rest import RestConnection

    return RestConnection(address, environ, token, timeout)
