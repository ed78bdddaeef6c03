"""Making the machine match its plan. Whatever can be refused is refused before anything is changed."""

from __future__ import annotations

import os
import pwd
import subprocess
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Literal, NamedTuple

import msgspec

from gpuce import __version__
from gpuce.api import calls
from gpuce.api.types import DaemonStatus
from gpuce.connections.local import SocketConnection
from gpuce.daemon.setup import detached, systemd
from gpuce.daemon.setup.certificate import certificate_expiry
from gpuce.daemon.setup.choices import CHOICES_FILE, current_choices, remembered
from gpuce.daemon.setup.files import SiteFile, SiteLink, replace_file
from gpuce.daemon.setup.permissions import open_to_users
from gpuce.daemon.setup.plan import JOBS, LOGIND_FILE, QUEUE, SERVICE, SERVICE_ACCOUNT, UNITS, SitePlan
from gpuce.model.errors import GpuceError, Refused
from gpuce.settings import SITE_FILE
from gpuce.system import export
from gpuce.targets.registry import load_kind

Action = Literal["created", "updated", "started", "restarted", "reloaded", "kept", "unchanged", "running"]
_FOR_CONDITION: dict[str, Action] = {
    "missing": "created",
    "outdated": "updated",
    "edited": "kept",
    "current": "unchanged",
}


class SetupStep(NamedTuple):
    action: Action
    what: str
    # None if there is nothing to do.
    work: Callable[[], None] | None = None


def refuse_unsafe(plan: SitePlan) -> None:
    choices, former = plan.choices, current_choices().state
    for path in SITE_FILE, choices.state, *choices.path:
        if part := open_to_users(path):
            raise Refused(
                f"a user can change {part}, and root's daemon relies on {path}; "
                "make it root's, and writable by nobody else"
            )
    if os.path.isdir(f"{former}/hosts") and os.path.realpath(former) != os.path.realpath(choices.state):
        raise Refused(
            f"the site's jobs and accounts are in {former}. Stop the queue when no job runs, "
            f"move that folder to {choices.state}, and run this again"
        )
    if choices.target:
        load_kind(plan.settings.targets.get(choices.target, {}).get("kind", choices.target), [])
    if choices.shared_folder and os.path.exists(choices.shared_folder):
        export.check(choices.shared_folder)
    if SERVICE in plan.enabled:
        certificate_expiry(choices.certificate, choices.key)
    plan.installation.refuse_if_unfit()


def steps(plan: SitePlan) -> Iterator[SetupStep]:
    """Each step is to be done before the next is asked for. In a dry run, none is."""
    if (shared := plan.choices.shared_folder) and not os.path.exists(shared):
        yield SetupStep("created", shared, partial(export.prepare, shared))
    if SERVICE in plan.enabled and not _has_account():
        yield SetupStep("created", f"the account {SERVICE_ACCOUNT}", _add_account)
    written = set()
    entries: list[SiteFile | SiteLink] = [*plan.files(), *plan.links()]
    for entry in entries:
        action = _FOR_CONDITION[entry.condition()]
        if action in ("created", "updated"):
            written.add(entry.path)
        yield SetupStep(action, entry.path, entry.write if entry.path in written else None)
    if (former := remembered()) != plan.choices:
        record = msgspec.json.format(msgspec.json.encode(plan.choices)) + b"\n"
        yield SetupStep(
            "updated" if former else "created", CHOICES_FILE, partial(replace_file, CHOICES_FILE, record)
        )

    stale = {unit for unit in (QUEUE, SERVICE) if f"{UNITS}/{unit}" in written}
    if (status := queue_status()) and status["version"] != __version__:
        stale |= {QUEUE, SERVICE}
    yield from _under_systemd(plan, written, stale) if systemd.is_booted() else _detached(plan, stale)


def queue_status() -> DaemonStatus | None:
    """As a user with no variables would find it."""
    with SocketConnection({}) as connection:
        return connection.call_if_running(calls.STATUS, {}) if connection.home.system else None


def await_queue() -> None:
    """An edited unit may count as started before its daemon answers."""
    deadline = time.monotonic() + 60
    while queue_status() is None:
        if time.monotonic() > deadline:
            raise GpuceError(f"{QUEUE} has started, but no queue answers; see `journalctl -u gpuce`")
        time.sleep(0.2)


def _under_systemd(plan: SitePlan, written: set[str], stale: set[str]) -> Iterator[SetupStep]:
    # A run that was cut short may have written them.
    changed = set(filter(systemd.has_changed, plan.enabled))
    if changed or any(path.startswith(UNITS) for path in written):
        yield SetupStep("reloaded", "systemd's units", systemd.reload_units)
    if systemd.removes_ipc() and (LOGIND_FILE in written or systemd.last_word_on_ipc() == LOGIND_FILE):
        yield SetupStep("reloaded", "systemd-logind.service", systemd.reload_logind)
    # Starting one unit may start another.
    active = set(filter(systemd.is_active, plan.enabled))
    for unit in plan.enabled:
        if unit not in active:
            yield SetupStep("started", unit, partial(systemd.start, unit, again=False))
        elif unit in stale | changed and unit != JOBS:  # That would end every running job.
            yield SetupStep("restarted", unit, partial(systemd.start, unit, again=True))
        else:
            yield SetupStep("running", unit)


def _detached(plan: SitePlan, stale: set[str]) -> Iterator[SetupStep]:
    def start(unit: str, running: int | None) -> None:
        if running:
            detached.stop(running)
        detached.start(unit, plan.command(unit), plan.choices.environ if unit == QUEUE else {})

    # The queue may have been started by hand.
    pids = {QUEUE: status["pid"] if (status := queue_status()) else None}
    if SERVICE in plan.enabled:
        pids[SERVICE] = detached.started_pid(SERVICE)
    for unit, pid in pids.items():
        if pid and unit not in stale:
            yield SetupStep("running", unit)
        else:
            yield SetupStep("restarted" if pid else "started", unit, partial(start, unit, pid))


def _has_account() -> bool:
    try:
        pwd.getpwnam(SERVICE_ACCOUNT)
    except KeyError:
        return False
    return True


def _add_account() -> None:
    options = "--system", "--user-group", "--home-dir=/nonexistent", "--shell=/usr/sbin/nologin"
    try:
        subprocess.run(
            ["useradd", *options, SERVICE_ACCOUNT],
            env={"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"},
            capture_output=True,
            text=True,
            check=True,
        )
    except (OSError, subprocess.CalledProcessError) as error:
        cause = str(getattr(error, "stderr", error)).strip()
        raise GpuceError(
            f"cannot add the system account {SERVICE_ACCOUNT} ({cause}); add it yourself"
        ) from None
