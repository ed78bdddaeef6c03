"""What the shepherd will need of this machine, checked before a local job is accepted. These may block."""

from __future__ import annotations

from collections.abc import Mapping

from gpuce.model.job import JobSpec
from gpuce.settings import Settings
from gpuce.targets.target import Finding


def check(spec: JobSpec, environ: Mapping[str, str], settings: Settings, dry_run: bool) -> list[str]:
    """Returns warnings, or raises Refused."""
    return []


def diagnose(environ: Mapping[str, str], settings: Settings) -> list[Finding]:
    return []
