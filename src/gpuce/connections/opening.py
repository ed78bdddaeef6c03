"""Choosing the connection that the environment asks for."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING

from gpuce.connections.base import Connection
from gpuce.connections.local import SocketConnection
from gpuce.model.errors import Refused
from gpuce.system.portability import require_linux

if TYPE_CHECKING:
    from gpuce.api.agent import HostSetup
    from gpuce.connections.rest import RestConnection


def open_connection(environ: Mapping[str, str] = os.environ, token: str | None = None) -> Connection:
    """To the host or the service that GPUCE_SERVER names, or else to this machine's daemon."""
    if not (address := environ.get("GPUCE_SERVER", "").strip()):
        require_linux()
        return SocketConnection(environ)
    if environ.get("GPUCE_PRETEND", "") not in ("", "0"):
        raise Refused("pretend GPUs are this machine's; leave out --pretend, or --server and GPUCE_SERVER")
    if address.startswith("ssh://"):
        from gpuce.direct.connection import DirectConnection
        from gpuce.direct.hosts import host_at

        return DirectConnection(host_at(address), environ)
    return open_service(address, environ, token)


def open_service(
    address: str, environ: Mapping[str, str], token: str | None = None, timeout: float = 300
) -> RestConnection:
    from gpuce.connections.rest import RestConnection

    return RestConnection(address, environ, token, timeout)


def open_host(
    address: str,
    environ: Mapping[str, str],
    setup: HostSetup | None,
    timeout: float,
    unattended: bool,
    name: str | None = None,
    token_file: str | None = None,
) -> Connection:
    """To the queue at an ssh:// or https:// address, which messages call by its `name` as a target.

    It connects when it is called, and threads may call at once. Any trouble with the link, the login or the agent
    is raised as `Unreachable`, and so is a silence of `timeout` seconds. If it is `unattended`, it never prompts.
    """
    if not address.startswith("ssh://"):
        from gpuce.connections.service import ServiceConnection

        return ServiceConnection(address, environ, timeout, setup, name, token_file)
    from gpuce.connections.ssh.connection import SshConnection
    from gpuce.connections.ssh.openssh import OpenSsh

    return SshConnection(OpenSsh(address, environ, unattended, timeout, name), setup)
