"""`gpuce host add`. The settings are written last, so they never name a host that has not worked."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from gpuce import __version__
from gpuce.api import calls
from gpuce.api.types import DeviceView
from gpuce.cli.hosts import entries, ownqueue
from gpuce.cli.hosts.login import service_of
from gpuce.cli.output import print_json, printable, tally, warn
from gpuce.connections import delays
from gpuce.connections.answers import plain
from gpuce.connections.base import Connection
from gpuce.connections.opening import open_host
from gpuce.connections.sharedstore import CONSENT
from gpuce.connections.ssh.destination import SCHEME
from gpuce.connections.ssh.install import HostInstallation, install
from gpuce.connections.ssh.install.there import ROOT, release
from gpuce.connections.ssh.openssh import OpenSsh
from gpuce.model.errors import Forbidden, GpuceError, Refused, Unreachable
from gpuce.targets.host.settings import HostSettings
from gpuce.targets.registry import ALIASES, KINDS, plugins

# The shepherd of a running job may start the older daemon again, just as that has made way.
_TRIES = 5
_INSTALLATION = {
    "installed": "installed gpuce {version} in ~/{root} on {host}, with {python}",
    "upgraded": "upgraded gpuce on {host} to {version}, with {python}; its jobs go on",
    "replaced": "replaced another build of gpuce {version} on {host}, with {python}; its jobs go on",
    "unchanged": "gpuce {version} is already on {host}, with {python}",
    "kept": "{host} has gpuce {version} from elsewhere, which stays",
}


def add(
    name: str, destination: str | None, on: str | None, python: str | None, migrate: bool, as_json: bool
) -> None:
    keys, host, before = _entry(name, destination, on)

    def say(text: str) -> None:
        if not as_json:
            print(printable(text), flush=True)

    ssh, installation = None, None
    if host.server.startswith(SCHEME):
        ssh = OpenSsh(host.server, os.environ, timeout=host.timeout, name=name if before == host else None)
        ssh.log_in()
        with delays.waiting_for(f"gpuce to be installed on {name}", expected_seconds=15):
            installation = install(ssh, python, rebuild=True)
        say(_INSTALLATION[installation.action].format(host=name, root=ROOT, **installation._asdict()))
    elif python is not None or migrate:
        raise Refused("--python and --migrate are for ssh; nothing is installed for a site's service")
    else:
        with service_of(name, host) as service:
            if not service.token.was_given:
                service.log_in()
    with (
        _consent(ssh if migrate else None),
        open_host(
            host.server, os.environ, host.for_agent, host.timeout, False, name, host.token_file
        ) as there,
    ):
        _bring_up_queue(there, name, installation)
        devices, warnings = _examine(there, name, host.on, over_ssh=ssh is not None)
    if python is not None and installation and installation.action == "kept":
        warnings.append("--python had no effect, since the gpuce that is there stays")
    if devices:
        say(f"{host.on} on " * bool(host.on) + f"{name} has {cards(devices)}")
    entries.write(name, keys)
    if before is not None:
        ownqueue.try_again(name)
    warn(warnings)
    done = "added" if before is None else "unchanged" if before == host else "changed"
    where = f"{name} is already a target" if done == "unchanged" else f"{done} the target {name}"
    say(f"{where} in {entries.user_file()}" + f"; try `gpuce run --on {name} nvidia-smi`" * bool(devices))
    if as_json:
        installed = installation and {
            key: getattr(installation, key) for key in ("action", "version", "python")
        }
        about = {"name": name, "server": host.server, "on": host.on, "action": done}
        print_json({**about, "installation": installed, "devices": devices, "warnings": warnings})


def cards(devices: list[DeviceView]) -> str:
    models = Counter(device["model"] or "unknown model" for device in devices)
    states = tally(Counter(device["state"] for device in devices))
    return f"{', '.join(f'{count:,} x {model}' for model, count in models.items())} ({states})"


def _entry(
    name: str, destination: str | None, on: str | None
) -> tuple[dict[str, str], HostSettings, HostSettings | None]:
    """The keys to write, the settings that they make, and those from before. What is not given stays as it was."""
    if name in (*KINDS, *ALIASES, *plugins(), entries.KIND, "all"):
        raise Refused(
            f"{name} means something else to --on; choose a name, as in `gpuce host add big {name}`"
        )
    if not re.fullmatch(r"\w[\w.-]{0,63}", name, re.ASCII):
        raise Refused(
            f"{name[:80]!r} cannot name a target: use letters, digits, dots, dashes and underscores. "
            "The destination comes after it, as in `gpuce host add big me@login.example.org`"
        )
    table = entries.target_tables().get(name, {})
    if (kind := table.get("kind", entries.KIND)) != entries.KIND:
        raise Refused(f"your settings already have a target {name}, of the kind {kind}; choose another name")
    server = table.get("server") if destination is None else None
    if server is None:
        given = name if destination is None else destination
        server = given if "://" in given else SCHEME + given
    if on is not None and (not on or on == "all" or "," in on):
        raise Refused(
            "--on takes one target of that host. For another, add the host again under another name"
        )
    keys = {"kind": entries.KIND, "server": server} | ({} if on is None else {"on": on})
    before = entries.checked(name, table) if "kind" in table and "server" in table else None
    if before and before.server != server and (jobs := ownqueue.unfinished(name)):
        raise Refused(
            f"{name} is {before.server}, and has unfinished jobs ({ownqueue.some(jobs)}). Wait for them or cancel "
            "them first, or choose another name"
        )
    if before and before.server != server and before.token_file:
        raise Refused(
            f"{name} has the token_file of {before.server}, which must not go to another site. Choose another name, "
            f"or run `gpuce host remove {name}` first"
        )
    return keys, entries.checked(name, table | keys), before


@contextmanager
def _consent(ssh: OpenSsh | None) -> Iterator[None]:
    """To converting a store that another gpuce uses."""
    if ssh:
        ssh.run(f"touch {ROOT}/{CONSENT}", b"", 60)
    try:
        yield
    finally:
        if ssh:
            with suppress(Unreachable):
                ssh.run(f"rm -f {ROOT}/{CONSENT}", b"", 60)


def _bring_up_queue(there: Connection, name: str, installation: HostInstallation | None) -> None:
    """An older private daemon makes way at the first call, unless only its build differs. A site's never does."""
    if (
        installation
        and installation.outdated
        and there.call(calls.STATUS, {})["pid"] in installation.outdated
    ):
        there.call(calls.STOP, {})
    for _ in range(_TRIES):
        try:
            there.call(calls.FOLLOW, {"keys": [], "jobs": [], "cursor": None, "timeout": 0})
            return
        except Forbidden:
            raise
        except Refused:
            version = there.call(calls.STATUS, {})["version"] if installation else ""
            if release(version) >= release(__version__):
                raise
    raise GpuceError(
        f"the site's gpuce{f' {plain(version, 40)}' * bool(version)} on {name} is too old to take jobs from this "
        f"queue. Ask its administrators to upgrade it to {__version__} or later"
    )


def _examine(
    there: Connection, name: str, on: str | None, over_ssh: bool
) -> tuple[list[DeviceView], list[str]]:
    """Its devices, and what `gpuce doctor` would warn of there, such as a logout that ends jobs."""
    devices = there.call(calls.GPUS, {"target": on, "environ": {}, "required": False})
    findings = there.call(calls.DOCTOR, {"target": on, "environ": {}}) if over_ssh else []
    # Further lines are advice for someone who is logged in there.
    warnings = [f"{name}: {one['detail']}".partition("\n")[0] for one in findings if one["status"] != "ok"]
    if not devices:
        advice = f". If it is a login node, name its batch system, as in `gpuce host add {name} --on slurm`"
        warnings.append(f"{name} shows no GPUs{advice * (on is None)}")
    return devices, warnings
