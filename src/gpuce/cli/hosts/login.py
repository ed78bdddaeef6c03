"""`gpuce host login`."""

from __future__ import annotations

import os

from gpuce.cli.hosts import entries, ownqueue
from gpuce.cli.output import print_json
from gpuce.connections.service import ServiceConnection
from gpuce.connections.ssh.destination import SCHEME
from gpuce.connections.ssh.openssh import OpenSsh
from gpuce.model.errors import Refused
from gpuce.targets.host.settings import HostSettings


def log_in(name: str, as_json: bool) -> None:
    """`name` may also be an address, as for --server."""
    host = HostSettings(server=name) if name.startswith(SCHEME) else entries.host(name)
    if is_over_ssh := host.server.startswith(SCHEME):
        ssh_to(name.removeprefix(SCHEME), host).log_in()
    elif host.token_file:
        raise Refused(
            f"the token for {name} is read from its token_file, {host.token_file}; put a new one there"
        )
    else:
        with service_of(name, host) as service:
            service.log_in()
    for target, other in entries.hosts().items():
        if other.server == host.server:
            ownqueue.try_again(target)
    if as_json:
        print_json({"name": name, "server": host.server})
    else:
        kept = "connection" if is_over_ssh else "token"
        print(f"logged in to {name}; gpuce uses this {kept} for as long as it lasts")


def ssh_to(name: str, host: HostSettings, unattended: bool = False) -> OpenSsh:
    return OpenSsh(host.server, os.environ, unattended, host.timeout, name)


def service_of(name: str, host: HostSettings) -> ServiceConnection:
    return ServiceConnection(host.server, os.environ, host.timeout, host.for_agent, name, host.token_file)
