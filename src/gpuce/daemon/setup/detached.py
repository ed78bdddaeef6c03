"""Running a site's services on a machine that has no systemd. Nothing starts them again if they end."""

from __future__ import annotations

import os
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress

from gpuce.daemon.setup.systemd import START_SECONDS
from gpuce.model.errors import GpuceError
from gpuce.system import disk, tree

_LOGS = "/var/log/gpuce"


def started_pid(unit: str) -> int | None:
    """The process that `start` began, if it still runs."""
    pid, birth = disk.read_json(_record(unit)) or (None, None)
    return pid if pid and birth and tree.birth(pid) == birth else None


def start(unit: str, command: list[str], environ: Mapping[str, str]) -> None:
    """Returns once it has sent the notice that systemd would wait for, or raises with its last words."""
    os.makedirs(_LOGS, mode=0o750, exist_ok=True)
    path = f"{_LOGS}/{unit.removesuffix('.service')}.log"
    with (
        open(path, "a+", errors="replace") as log,
        tempfile.TemporaryDirectory(prefix="gpuce-", dir="/run") as folder,
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notices,
    ):
        # The REST service has given up its rights by the time that it is ready.
        notices.bind(address := f"{folder}/notify")
        os.chmod(address, 0o666)
        os.chmod(folder, 0o711)
        notices.settimeout(0.1)
        began, deadline = log.tell(), time.monotonic() + START_SECONDS
        process = subprocess.Popen(
            command,
            env={**environ, "NOTIFY_SOCKET": address},
            cwd="/",
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        disk.write_json(_record(unit), [process.pid, tree.birth(process.pid)])
        while process.poll() is None and time.monotonic() < deadline:
            with suppress(TimeoutError):
                if notices.recv(64) == b"READY=1":
                    return
        log.seek(began)
        raise GpuceError(f"{unit} did not start; its log is {path}.\n{log.read()[-2000:].strip()}")


def stop(pid: int) -> None:
    birth, deadline = tree.birth(pid), time.monotonic() + START_SECONDS
    with suppress(ProcessLookupError):
        os.kill(pid, signal.SIGTERM)
    while birth is not None and tree.birth(pid) == birth:
        if time.monotonic() > deadline:
            raise GpuceError(f"process {pid} does not stop; end it, and run this again")
        time.sleep(0.05)


def _record(unit: str) -> str:
    return f"/run/{unit}.json"
