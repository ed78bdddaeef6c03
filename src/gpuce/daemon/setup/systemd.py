"""Asking systemd and logind."""

from __future__ import annotations

import os
import re
import subprocess
import time
from pathlib import Path

from gpuce.model.errors import GpuceError

START_SECONDS = 600
_LOGIND = "org.freedesktop.login1", "/org/freedesktop/login1", "org.freedesktop.login1.Manager"


def is_booted() -> bool:
    """The test of sd_booted(3)."""
    return os.path.isdir("/run/systemd/system")


def is_active(unit: str) -> bool:
    return _property(unit, "ActiveState") in ("active", "reloading")


def has_changed(unit: str) -> bool:
    """Whether its files have, since systemd read them."""
    return _property(unit, "NeedDaemonReload") == "yes"


def reload_units() -> None:
    _run("systemctl", "daemon-reload")


def start(unit: str, again: bool) -> None:
    """Returns once it is ready, or raises with its last words."""
    began = time.time()
    try:
        _run("systemctl", "restart" if again else "start", unit)
    except GpuceError as error:
        _ask("journalctl", "--sync")
        about = f"UNIT={unit}", "+", f"_SYSTEMD_UNIT={unit}"
        said = _ask("journalctl", f"--since=@{began:.6f}", "--lines=8", "--output=cat", "--quiet", *about)
        raise GpuceError(
            f"{unit} did not start; `journalctl -u {unit}` has its log.\n{said or error}"
        ) from None


def removes_ipc() -> bool:
    """Whether a user's last logout deletes their semaphores and shared memory."""
    return _ask("busctl", "get-property", *_LOGIND, "RemoveIPC") == "b true"


def last_word_on_ipc() -> str | None:
    """The drop-in of logind's whose RemoveIPC counts, since its name comes last."""
    folders = "/usr/lib", "/usr/local/lib", "/run", "/etc"
    files = {
        file.name: file for folder in folders for file in Path(folder, "systemd/logind.conf.d").glob("*.conf")
    }
    for _, file in sorted(files.items(), reverse=True):
        if file.is_file() and re.search(rb"^\s*RemoveIPC\s*=", file.read_bytes(), re.MULTILINE):
            return str(file)
    return None


def reload_logind() -> None:
    """A restart would end graphical sessions, and older units have no reload."""
    _run("systemctl", "kill", "--kill-who=main", "--signal=HUP", "systemd-logind.service")


def _property(unit: str, name: str) -> str:
    return _run("systemctl", "show", f"--property={name}", "--value", unit)


def _ask(*command: str) -> str:
    try:
        return _run(*command)
    except GpuceError:
        return ""


def _run(*command: str) -> str:
    try:
        result = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=START_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise GpuceError(f"`{' '.join(command)}` failed: {error}") from None
    if result.returncode != 0:
        raise GpuceError(f"`{' '.join(command)}` failed: {result.stderr.strip()}")
    return result.stdout.strip()
