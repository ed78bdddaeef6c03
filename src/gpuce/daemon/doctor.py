"""The checks of `gpuce doctor`."""

from __future__ import annotations

import asyncio
import os
import shutil
from collections.abc import Mapping

from gpuce.daemon.access import is_admin
from gpuce.daemon.logout import logout_risk
from gpuce.daemon.settings import SettingsFollower, Source
from gpuce.home import user_settings_file
from gpuce.model.errors import Refused
from gpuce.model.units import format_size
from gpuce.queue.queue import Queue
from gpuce.settings import SITE_FILE
from gpuce.system import owners
from gpuce.system.interpreter import missing_installation
from gpuce.targets.registry import KINDS, load_kind, plugins
from gpuce.targets.target import Finding, Site


async def examine(
    queue: Queue, settings: SettingsFollower, source: Source, name: str | None, environ: Mapping[str, str]
) -> list[Finding]:
    if missing := await asyncio.to_thread(missing_installation):
        # The other checks would fail for this one reason, and name others.
        return [Finding("installation", "fault", missing)]
    site, targets = queue.site, queue.targets
    findings = [await _settings(site, settings, source), await asyncio.to_thread(_state_folder, site)]
    findings += [*([] if site.home.system else _logout()), *_plugins()]
    findings += [
        Finding("drain", "warning", f"{what} is drained: {why}") for what, why in site.drains.items()
    ]
    for target in targets.named(name or site.settings.default_target):
        findings += await target.diagnose(environ if target is targets.local else site.trusted(environ))
    return findings


async def _settings(site: Site, settings: SettingsFollower, source: Source) -> Finding:
    try:
        (await settings.for_submission(source, local=True)).defaults_for(None)
    except Refused as error:
        return Finding("settings", "fault", str(error))
    if settings.fault and site.home.system and not is_admin(site, owners.current_uid()):
        return Finding("settings", "warning", "the site's have a fault, so its last good ones are in force")
    if settings.fault:
        return Finding("settings", "fault", settings.fault)
    sites = [SITE_FILE, *[user_settings_file(site.environ)] * site.home.system]
    read = [path for path in dict.fromkeys(sites) if os.path.exists(path)]
    if source[0] not in read and await asyncio.to_thread(os.path.exists, source[0]):
        read.append(source[0] + " (only its default options count here)" * site.home.system)
    return Finding("settings", "ok", " and ".join(read) or f"the defaults; {source[0]} would change them")


def _state_folder(site: Site) -> Finding:
    with owners.acting_as(os.geteuid()):
        if not site.reserve.check():
            return Finding("state folder", "fault", site.reserve.complaint)
    free = format_size(shutil.disk_usage(site.home.local).free)
    return Finding("state folder", "ok", f"{site.home.root}, with {free} free")


def _plugins() -> list[Finding]:
    findings = []
    for kind, path in plugins().items():
        try:
            if kind in KINDS:
                raise Refused(f"{path} is ignored, since gpuce has a target {kind} of its own")
            load_kind(kind, [])
        except Refused as error:
            findings.append(Finding("plug-in", "fault", str(error)))
        else:
            findings.append(Finding("plug-in", "ok", f"{kind}, from {path}"))
    return findings


def _logout() -> list[Finding]:
    return [Finding("logout", "warning", risk)] if (risk := logout_risk()) else []
