"""What `gpuce doctor` says of a site's own set-up."""

from __future__ import annotations

import grp
import os
import pwd
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta
from itertools import chain

from gpuce.api.types import FindingView
from gpuce.daemon.identities import vo_members
from gpuce.daemon.setup import detached, systemd
from gpuce.daemon.setup.certificate import certificate_expiry
from gpuce.daemon.setup.choices import current_choices
from gpuce.daemon.setup.files import SiteFile, SiteLink
from gpuce.daemon.setup.installation import find_installation
from gpuce.daemon.setup.permissions import open_to_users
from gpuce.daemon.setup.plan import COMMANDS, LOGIND_FILE, SERVICE, SitePlan
from gpuce.model.errors import GpuceError
from gpuce.settings import SITE_FILE, Settings

_INIT = "run `gpuce site init`"
_RENEW_BEFORE = timedelta(days=30)


def check_site() -> list[FindingView]:
    try:
        plan = SitePlan(find_installation(), current_choices())
    except GpuceError as error:
        return [_finding("site", "fault", str(error))]
    return [_installation(plan), *check_plan(plan)]


def check_plan(plan: SitePlan) -> Iterator[FindingView]:
    yield _compared("units", plan.files())
    yield _compared("links", plan.links())
    yield _services(plan)
    yield _settings(plan)
    if systemd.is_booted():
        yield _logout()
    if SERVICE in plan.enabled:
        yield _certificate(plan.choices.certificate, plan.choices.key)
    if accounts := plan.settings.serve.accounts:
        yield _accounts(sorted(accounts))


def _installation(plan: SitePlan) -> FindingView:
    try:
        plan.installation.refuse_if_unfit()
    except GpuceError as error:
        return _finding("installation", "fault", str(error))
    return _finding("installation", "ok", f"users can run {plan.installation.program}, and cannot change it")


def _compared(check: str, entries: Sequence[SiteFile | SiteLink]) -> FindingView:
    def those(condition: str) -> str:
        return ", ".join(
            one.path for one in entries if one.condition() == condition and one.path != SITE_FILE
        )

    if missing := those("missing"):
        return _finding(check, "fault", f"missing: {missing}; {_INIT}")
    if outdated := those("outdated"):
        return _finding(check, "warning", f"out of date: {outdated}; {_INIT}")
    if edited := those("edited"):
        remedy = "Keep a unit's changes with `systemctl edit`, remove" if check == "units" else "Remove"
        return _finding(
            check, "warning", f"edited, and so never updated: {edited}. {remedy} each, and {_INIT}"
        )
    return _finding(check, "ok", "as this release writes them" if check == "units" else f"in {COMMANDS}")


def _services(plan: SitePlan) -> FindingView:
    if not systemd.is_booted():
        if SERVICE in plan.enabled and not detached.started_pid(SERVICE):
            return _finding("services", "fault", f"the REST service is not running; {_INIT}")
        return _finding(
            "services",
            "warning",
            f"systemd is not running here, so the daemons will not survive a reboot, and no timer runs; {_INIT} "
            "after each boot",
        )
    if down := [unit for unit in plan.enabled if not systemd.is_active(unit)]:
        return _finding(
            "services", "fault", f"not running: {', '.join(down)}; see `journalctl -u {down[0]}`, and {_INIT}"
        )
    return _finding("services", "ok", ", ".join(plan.enabled))


def _settings(plan: SitePlan) -> FindingView:
    check = "site settings"
    if part := open_to_users(SITE_FILE):
        return _finding(
            check, "fault", f"a user can change {part}; make it root's, and writable by nobody else"
        )
    if os.path.exists(SITE_FILE) and not os.stat(SITE_FILE).st_mode & 0o004:
        return _finding(check, "fault", f"users' commands cannot read {SITE_FILE}; run `chmod 644` on it")
    if lacking := plan.lacking():
        wanted = " ".join(lacking.split())
        return _finding(check, "fault", f"{SITE_FILE} lacks what `site init` was asked for; add {wanted}")
    if unknown := ", ".join(_unknown_names(plan.settings)):
        return _finding(check, "warning", f"they name what this machine does not know: {unknown}")
    return _finding(check, "ok", f"only root can change {SITE_FILE}")


def _unknown_names(settings: Settings) -> Iterator[str]:
    """A misspelt name would silently give nobody its limit or its rights."""
    members = vo_members(settings)
    for name in dict.fromkeys(chain(settings.system.admins, settings.limits.users, *members.values())):
        try:
            grp.getgrnam(name[1:]) if name.startswith("@") else name.isdecimal() or pwd.getpwnam(name)
        except (KeyError, ValueError):
            yield f"the group {name[1:]}" if name.startswith("@") else f"the user {name}"
    vos = {*members, *(issuer.vo for issuer in settings.serve.issuers)}
    yield from (f"the VO {name}" for name in settings.limits.vos if name not in vos)


def _logout() -> FindingView:
    if not systemd.removes_ipc():
        return _finding("logout", "ok", "jobs keep their semaphores and shared memory")
    culprit = systemd.last_word_on_ipc()
    remedy = _INIT if culprit in (None, LOGIND_FILE) else f"take RemoveIPC out of {culprit}, and {_INIT}"
    return _finding(
        "logout", "fault", f"RemoveIPC deletes a job's semaphores when its owner logs out; {remedy}"
    )


def _certificate(certificate: str, key: str) -> FindingView:
    try:
        expiry = certificate_expiry(certificate, key)
    except GpuceError as error:
        return _finding("certificate", "fault", str(error))
    left, day = expiry - datetime.now(UTC), expiry.date().isoformat()
    if os.stat(key).st_mode & 0o006:
        return _finding("certificate", "fault", f"every user can open the key {key}; run `chmod 600` on it")
    if left < timedelta(0):
        return _finding("certificate", "fault", f"{certificate} expired on {day}; renew it")
    if left < _RENEW_BEFORE:
        return _finding("certificate", "warning", f"{certificate} expires on {day}; renew it")
    return _finding("certificate", "ok", f"{certificate}, until {day}")


def _accounts(names: list[str]) -> FindingView:
    check = "pool accounts"
    owners: dict[int, str] = {0: "root"}
    missing = []
    for name in names:
        try:
            uid = pwd.getpwnam(name).pw_uid
        except KeyError:
            missing.append(name)
            continue
        if uid in owners:
            return _finding(check, "fault", f"{name} has the uid of {owners[uid]}; give it one of its own")
        owners[uid] = name
    if missing:
        listed = ", ".join(missing[:5]) + (f" and {len(missing) - 5:,} more" if missing[5:] else "")
        return _finding(check, "fault", f"there is no account {listed}; make each, here and on the nodes")
    return _finding(check, "ok", f"all {len(names):,} exist")


def _finding(check: str, status: str, detail: str) -> FindingView:
    return {"check": check, "status": status, "detail": detail}
