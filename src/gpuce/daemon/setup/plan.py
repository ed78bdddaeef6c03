"""The files, links and services that a site should have."""

from __future__ import annotations

import json
import os
import shlex
from collections.abc import Collection
from importlib import resources
from string import Template
from typing import Any

from gpuce import settings
from gpuce.daemon.setup.choices import SiteChoices, check_path, current_choices
from gpuce.daemon.setup.files import SiteFile, SiteLink
from gpuce.daemon.setup.installation import Installation
from gpuce.formats.toml import parse_toml
from gpuce.home import SITE_LINK
from gpuce.model.errors import Refused
from gpuce.settings import SITE_FILE, Settings, lastgood

JOBS, QUEUE, SERVICE = "gpuce-jobs.service", "gpuce.service", "gpuce-serve.service"
APEL, APEL_TIMER = "gpuce-apel.service", "gpuce-apel.timer"
SERVICE_ACCOUNT = "gpuce-serve"
UNITS = "/etc/systemd/system"
# The last in the alphabet wins.
LOGIND_FILE = "/etc/systemd/logind.conf.d/zz-gpuce.conf"
COMMANDS = "/usr/local/bin"
_NEEDRESTART = "/etc/needrestart/conf.d"
_BDII_PROVIDERS = "/var/lib/bdii/gip/provider"


class SitePlan:
    """`serve` turns the REST service on. It then stays on until an administrator disables its unit."""

    def __init__(self, installation: Installation, choices: SiteChoices, serve: bool = False) -> None:
        check_path(installation.program)
        self.installation, self.choices = installation, choices
        self.settings_file = SiteFile(SITE_FILE, _template("config.toml") + _tables(choices))
        if self.settings_file.condition() == "edited":
            tables = _edited_settings()
        else:
            tables = parse_toml(self.settings_file.text, SITE_FILE)
        self.settings = settings.convert(tables, Settings)
        # In the order of their starting.
        self.enabled = [JOBS, QUEUE]
        if serve or os.path.lexists(_enabling(SERVICE).path):
            self.enabled.append(SERVICE)
        if self.settings.site.name:
            self.enabled.append(APEL_TIMER)

    def lacking(self, among: Collection[str] = ("name", "target", "shared_folder")) -> str:
        """What edited settings must gain, to do what those choices ask."""
        choices, found = self.choices, self.settings
        has = {
            "name": found.site.name == choices.name,
            "target": choices.target in found.targets,
            "shared_folder": found.system.shared_folder == choices.shared_folder,
        }
        wanted = {name: getattr(choices, name) for name in has if name in among and not has[name]}
        return _tables(SiteChoices(**wanted))

    def command(self, unit: str) -> list[str]:
        choices = self.choices
        tls = "--certificate", choices.certificate, "--key", choices.key
        words = {
            JOBS: ["daemon", "jobs"],
            QUEUE: ["daemon", "system", "--state", choices.state],
            SERVICE: ["serve", "--host", "::", "--port", str(choices.port), *tls, "--user", SERVICE_ACCOUNT],
            APEL: ["apel", "--records", "jobs,sync"],
        }
        return [self.installation.program, *words[unit]]

    def files(self) -> list[SiteFile]:
        files = [
            self.settings_file,
            SiteFile(LOGIND_FILE, _template("logind.conf")),
            *map(self._service, [JOBS, QUEUE, SERVICE, APEL]),
            SiteFile(f"{UNITS}/{APEL_TIMER}", _template(APEL_TIMER)),
        ]
        if os.path.isdir(_NEEDRESTART):
            files.append(SiteFile(f"{_NEEDRESTART}/gpuce.conf", _template("needrestart.conf")))
        if self.settings.site.name and os.path.isdir(_BDII_PROVIDERS):
            script = f"#!/bin/sh\nexec {shlex.quote(self.installation.program)} glue\n"
            files.append(SiteFile(f"{_BDII_PROVIDERS}/gpuce", script, 0o755))
        return files

    def links(self) -> list[SiteLink]:
        (folder, names), former = self.installation, current_choices()
        return [
            SiteLink(SITE_LINK, self.choices.state, former.state),
            *(
                SiteLink(f"{COMMANDS}/{name}", f"{folder}/{name}", f"{former.commands}/{name}")
                for name in names
            ),
            *map(_enabling, self.enabled),
        ]

    def _service(self, unit: str) -> SiteFile:
        variables = [_quoted(f"{name}={value}") for name, value in self.choices.environ.items()]
        text = Template(_template(unit)).substitute(
            command=shlex.join(self.command(unit)),
            state=shlex.quote(self.choices.state),
            variables=" ".join(variables),
            stop_seconds=2 * round(self.settings.system.max_overrun) + 60,
        )
        return SiteFile(f"{UNITS}/{unit}", text.replace("%", "%%"))


def _enabling(unit: str) -> SiteLink:
    """The link that `systemctl enable` would make."""
    wanted_by = "timers" if unit == APEL_TIMER else "multi-user"
    return SiteLink(f"{UNITS}/{wanted_by}.target.wants/{unit}", f"{UNITS}/{unit}")


def _edited_settings() -> dict[str, Any]:
    """A mistake in them must not keep a queue from starting that has good ones to go by."""
    try:
        return settings.read_tables(SITE_FILE)
    except Refused:
        if not (good := lastgood.published({})):
            raise
        return settings.read_tables(SITE_FILE, known=good)


def _tables(choices: SiteChoices) -> str:
    """None is empty, since TOML would refuse the same table when someone added it at the end."""
    text = ""
    if choices.shared_folder:
        text += f"\n[system]\nshared_folder = {_quoted(choices.shared_folder)}\n"
    if choices.name:
        text += f"\n[site]\nname = {_quoted(choices.name)}\n"
    if choices.target:
        text += f"\n[defaults]\non = {_quoted(choices.target)}\n\n[targets.{choices.target}]\n"
    return text


def _quoted(text: str) -> str:
    """Printable text, for TOML or a unit. Both escape quotes and backslashes as JSON does."""
    return json.dumps(text, ensure_ascii=False)


def _template(name: str) -> str:
    return (resources.files(__package__) / "templates" / name).read_text()
