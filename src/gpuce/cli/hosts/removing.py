"""`gpuce host remove`. It needs no answer from the host, which may be gone for good."""

from __future__ import annotations

from contextlib import suppress

from gpuce.cli.hosts import entries, ownqueue
from gpuce.cli.hosts.login import service_of, ssh_to
from gpuce.cli.output import print_json
from gpuce.connections.ssh.install.there import ROOT
from gpuce.model.errors import GpuceError, Refused
from gpuce.settings import SITE_FILE


def remove(name: str, force: bool, as_json: bool) -> None:
    host = entries.host(name)
    if not entries.is_users_own(name):
        raise Refused(f"{name} is in the site's settings, {SITE_FILE}, and not in yours")
    if (jobs := ownqueue.unfinished(name)) and not force:
        raise Refused(
            f"{name} has unfinished jobs ({ownqueue.some(jobs)}). Wait for them or cancel them first. "
            "If the host is gone for good, --force gives them up"
        )
    abandoned = ownqueue.abandon(name) if jobs else 0
    entries.delete(name)
    is_over_ssh = host.server.startswith("ssh://")
    left = [f"~/{ROOT}", "~/.local/state/gpuce", *filter(None, [host.workdir])] * is_over_ssh
    with suppress(GpuceError):
        if all(other.server != host.server for other in entries.hosts().values()):
            if is_over_ssh:
                ssh_to(name, host).log_out()
            else:
                with service_of(name, host) as service:
                    service.token.forget()
    if as_json:
        print_json({"name": name, "server": host.server, "abandoned": abandoned, "left": left})
        return
    print(f"removed the target {name} from {entries.user_file()}")
    if abandoned:
        print(
            f"gave up {abandoned:,} job{'s' * (abandoned > 1)}, which may still run there; "
            f"`gpuce --server {host.server} ls` shows that queue"
        )
    if left:
        print(
            f"gpuce itself, its jobs' logs and the copies of your projects stay there, in {' and '.join(left)}"
        )
