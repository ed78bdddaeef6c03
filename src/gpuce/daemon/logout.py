"""Outlasting a logout, where systemd ends the processes of a login.

The daemon then moves into a scope of the user's own systemd, and its shepherds and jobs start there. That lasts until
the user's last logout, or for good if the user lingers. Whether they do is for them and their site to decide.
"""

from __future__ import annotations

import os
import re
import subprocess
import time
from contextlib import suppress
from functools import cache

from gpuce.model.users import user_name

_LOGIND = "org.freedesktop.login1", "/org/freedesktop/login1", "org.freedesktop.login1.Manager"
_SYSTEMD = "org.freedesktop.systemd1", "/org/freedesktop/systemd1", "org.freedesktop.systemd1.Manager"
_SECONDS = 5


def leave_login() -> None:
    """Where logind spares a login's processes, the daemon is safest where it is."""
    if not (_in_session() or _under_user_manager()) or not _logout_kills():
        return
    scope = f"gpuce-{os.getpid()}.scope"
    properties = "PIDs", "au", "1", str(os.getpid()), "CollectMode", "s", "inactive-or-failed"
    request = "StartTransientUnit", "ssa(sv)a(sa(sv))", scope, "fail", "2", *properties, "0"
    if _busctl("--user", "call", *_SYSTEMD, *request):
        deadline = time.monotonic() + _SECONDS
        while scope not in _cgroups() and time.monotonic() < deadline:
            time.sleep(0.01)


def logout_warning() -> str | None:
    """For whoever submits a job to this machine's queue. After `leave_login` it does not block."""
    return logout_risk() if (_in_session() or _under_user_manager()) and _logout_kills() else None


def logout_risk() -> str | None:
    """Also tells of a daemon that a desktop's terminal started, which ends whatever logind is set to do."""
    user = user_name(os.getuid())
    if _under_user_manager() and not os.path.exists(f"/var/lib/systemd/linger/{user}"):
        return (
            "systemd will end your jobs at your last logout. To keep them running, run `loginctl enable-linger`, "
            f"or ask an administrator to run `loginctl enable-linger {user}`"
        )
    if _in_session() and _logout_kills():
        return (
            "systemd will end your jobs at logout, and no systemd of your own answers that could keep them. "
            f"Ask an administrator to add {user} to KillExcludeUsers in logind.conf, and then run `gpuce daemon stop`"
        )
    return None


@cache
def _logout_kills() -> bool:
    """logind is asked, since its settings may be in many files and its default is the distribution's choice."""
    reply = _busctl("get-property", *_LOGIND, "KillExcludeUsers", "KillOnlyUsers", "KillUserProcesses")
    if len(lines := reply.splitlines()) != 3:
        return False
    spared, only = (re.findall(r'"([^"]*)"', line) for line in lines[:2])
    user = user_name(os.getuid())
    if user in spared or (os.getuid() == 0 and not spared):
        return False
    return user in only if only else lines[2] == "b true"


def _in_session() -> bool:
    return re.search(r"/session-[^/\n]+\.scope", _cgroups()) is not None


def _under_user_manager() -> bool:
    return f"/user@{os.getuid()}.service/" in _cgroups()


def _cgroups() -> str:
    """Ours in systemd's own hierarchy."""
    with suppress(OSError), open("/proc/self/cgroup", errors="replace") as file:
        return "".join(line for line in file if line.split(":")[1] in ("", "name=systemd"))
    return ""


def _busctl(*words: str) -> str:
    """Its output, which is empty if it failed."""
    environ = {
        "PATH": "/usr/bin:/bin:" + os.environ.get("PATH", ""),
        "XDG_RUNTIME_DIR": f"/run/user/{os.getuid()}",
    }
    try:
        return subprocess.check_output(
            ["busctl", *words], env=environ, stderr=subprocess.DEVNULL, timeout=_SECONDS, errors="replace"
        )
    except (OSError, subprocess.SubprocessError):
        return ""
