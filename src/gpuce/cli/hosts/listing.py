"""`gpuce host ls`. All hosts are asked at once, and none is waited for for long."""

from __future__ import annotations

import threading
import time
from typing import TypedDict

from gpuce.api import calls
from gpuce.cli.hosts import entries, ownqueue
from gpuce.cli.hosts.login import service_of, ssh_to
from gpuce.cli.output import print_json, print_table
from gpuce.connections.base import Connection
from gpuce.connections.ssh.connection import SshConnection
from gpuce.model.errors import GpuceError, Unreachable
from gpuce.targets.host.settings import HostSettings

_MOST_SECONDS = 10


class HostRow(TypedDict):
    name: str
    server: str
    on: str | None
    # Those of this queue that are unfinished.
    jobs: int
    # Of gpuce there.
    version: str | None
    gpus: int | None
    free: int | None
    # ready, unreachable or fault.
    state: str
    reason: str | None


def show(only: str | None, as_json: bool) -> None:
    hosts = entries.hosts() if only is None else {only: entries.host(only)}
    looks = [_HostLook(name, host) for name, host in hosts.items()]
    jobs = {name: ownqueue.count(ownqueue.unfinished(name)) for name in hosts}
    rows: list[HostRow] = [{**look.row(), "jobs": jobs[look.name]} for look in looks]
    if as_json:
        print_json(rows)
    elif not rows:
        print("no hosts; `gpuce host add NAME` adds one")
    else:
        header = ["NAME", "SERVER", "ON", "VERSION", "GPUS", "FREE", "JOBS", "STATE", "REASON"]
        cells = [
            [*({**row, "reason": row["reason"] or ""}[title.lower()] for title in header)] for row in rows
        ]
        print_table(header, cells, state_column=-2)


class _HostLook(threading.Thread):
    """It never prompts, and never installs."""

    def __init__(self, name: str, host: HostSettings) -> None:
        super().__init__(name=name, daemon=True)
        seconds = min(host.timeout, _MOST_SECONDS)
        self._host, self._deadline = host, time.monotonic() + seconds
        self._connection: Connection | None = None
        self._row: HostRow = {
            "name": name,
            "server": host.server,
            "on": host.on,
            "jobs": 0,
            "version": None,
            "gpus": None,
            "free": None,
            "state": "unreachable",
            "reason": f"it did not answer within {seconds:g} s",
        }
        self.start()

    def row(self) -> HostRow:
        self.join(max(self._deadline - time.monotonic(), 0))
        row = self._row.copy()
        if self._connection is not None:
            self._connection.close()
        return row

    def run(self) -> None:
        host, row = self._host, self._row
        try:
            if host.server.startswith("ssh://"):
                self._connection = SshConnection(ssh_to(self.name, host, unattended=True), installs=False)
                row["version"] = self._connection.greeting()["release"]
            else:
                self._connection = service_of(self.name, host)
            devices = self._connection.call(calls.GPUS, {"target": host.on, "environ": {}, "required": False})
        except GpuceError as error:
            row.update(
                {"state": "unreachable" if isinstance(error, Unreachable) else "fault", "reason": str(error)}
            )
        else:
            free = sum(device["state"] == "free" for device in devices)
            row.update({"state": "ready", "reason": None, "gpus": len(devices), "free": free})
