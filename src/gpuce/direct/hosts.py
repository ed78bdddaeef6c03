"""What the user's settings say about a host."""

from __future__ import annotations

from gpuce.connections.base import Connection
from gpuce.connections.ssh.destination import SCHEME
from gpuce.model.errors import Refused
from gpuce.settings import convert, own_keys, read_for_command
from gpuce.targets.host.settings import HostSettings


def host_servers() -> dict[str, str]:
    """By each host's name."""
    settings = read_for_command()
    return {
        name: str(table.get("server")) for name, table in settings.targets.items() if settings.is_host(name)
    }


def host_named(name: str) -> HostSettings | None:
    """None for any other kind of target."""
    settings = read_for_command()
    if not settings.is_host(name):
        return None
    return convert(own_keys(settings.targets[name]), HostSettings, f"targets.{name}.")


def host_at(address: str) -> HostSettings:
    """That of the name, or else the first with this `server`. A host need not be in the settings at all."""
    names = [name for name, server in host_servers().items() if server == address]
    for name in address.removeprefix(SCHEME), *names:
        if (host := host_named(name)) and host.server.startswith(SCHEME):
            return host
    return HostSettings(server=address)


def is_on_a_host(connection: Connection, target: str) -> bool:
    """For a target of that connection's queue."""
    if connection.url or target == "local":
        return (connection.url or "").startswith(SCHEME)
    try:
        return read_for_command().is_host(target)
    except Refused:
        return False  # Perhaps only a site's daemon may read them, and that has no hosts.
