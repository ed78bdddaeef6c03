"""Whether a PBS server shows root the jobs of others. If it does not, it leaves them out without a complaint."""

from __future__ import annotations

import socket
from collections.abc import Mapping
from fnmatch import fnmatchcase

from gpuce.targets.batch import Refused, Shell
from gpuce.targets.batch.shell import unexpected
from gpuce.targets.pbs.records import servers_from_text


def require_sight(shell: Shell) -> None:
    reply = shell("qstat", "-B", "-f")
    if not (servers := servers_from_text(reply)):
        raise unexpected("PBS", reply)
    name, server = next(iter(servers.items()))
    if server.get("query_other_jobs", "").lower() == "true":
        return
    host = socket.getfqdn()
    if not any(_is_privileged(here.lower(), name, server) for here in (host, socket.gethostname())):
        raise Refused(
            f"the PBS server {name} hides users' jobs from root on this host, so the site's daemon cannot "
            f"follow them; its administrator must run: qmgr -c 'set server operators += root@{host}'"
        )


def _is_privileged(host: str, name: str, server: Mapping[str, str]) -> bool:
    """Root is on the server's own host, and elsewhere as a manager or an operator."""
    if host == server.get("server_host", name).lower():
        return True
    return any(_admits(server.get(role, "").lower(), f"root@{host}") for role in ("managers", "operators"))


def _admits(access_list: str, user: str) -> bool:
    entries = [entry.strip() for entry in access_list.split(",")]
    matching = [entry for entry in entries if fnmatchcase(user, entry.lstrip("+-"))]
    return bool(matching) and not any(entry.startswith("-") for entry in matching)
