"""The account that asks LSF about everybody's jobs.

Since 10.1 Fix Pack 10, LSF refuses root's commands. No SECURE_JOB_INFO_LEVEL restricts its primary administrator.
"""

from __future__ import annotations

import dataclasses
import pwd
import re

from gpuce.system import owners
from gpuce.system.variables import FOR_SCHEDULERS
from gpuce.targets.batch import Refused, Shell
from gpuce.targets.batch.shell import unexpected


def as_administrator(shell: Shell) -> Shell:
    name = _primary_administrator(shell)
    try:
        uid = pwd.getpwnam(name).pw_uid
    except KeyError:
        raise Refused(
            f"the site's daemon asks LSF about jobs as its primary administrator, {name}, who has no account "
            "on this host; add that account, with the uid that it has on LSF's hosts"
        ) from None
    environ = owners.login_environment(uid, shell.environ, (*FOR_SCHEDULERS, "EGO_*"))
    return dataclasses.replace(shell, environ=environ, runs_as=uid)


def _primary_administrator(shell: Shell) -> str:
    """Root may still run these two commands."""
    identity = shell("lsid")
    if not (cluster := re.search(r"^My cluster name is (\S+)", identity, re.M)):
        raise unexpected("LSF", identity)
    listing = shell("lsclusters", "-w", cluster[1])
    if not (row := re.search(rf"^{re.escape(cluster[1])} +\S+ +\S+ +(\S+)", listing, re.M)):
        raise unexpected("LSF", listing)
    return row[1]
