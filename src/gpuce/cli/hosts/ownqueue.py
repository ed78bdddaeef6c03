"""What `gpuce host` asks of this machine's queue. It starts no daemon where there has never been one."""

from __future__ import annotations

import os
from contextlib import suppress

from gpuce.api import calls
from gpuce.connections.local import SocketConnection
from gpuce.connections.starting import locate
from gpuce.home import Home
from gpuce.model.errors import GpuceError
from gpuce.system.context import outside_job
from gpuce.system.portability import is_linux


def unfinished(name: str) -> list[str]:
    """The ranges of that target's jobs."""
    if not _exists():
        return []
    with SocketConnection() as queue:
        return queue.call(calls.SELECT, {**calls.job_filter(target=name), "unfinished": True})


def count(ranges: list[str]) -> int:
    return sum(int(one.rpartition("-")[2]) - int(one.partition("-")[0]) + 1 for one in ranges)


def some(ranges: list[str]) -> str:
    return ", ".join(ranges[:5] + ["..."] * (len(ranges) > 5))


def abandon(name: str) -> int:
    with SocketConnection() as queue:
        return queue.call(calls.ABANDON, {"target": name})


def try_again(name: str) -> None:
    """Has the daemon connect to the host at once, however long it meant to wait."""
    if _exists():
        with SocketConnection() as queue, suppress(GpuceError):
            queue.call(calls.GPUS, {"target": name, "environ": outside_job(queue.environ), "required": False})


def _exists() -> bool:
    if not is_linux() or (home := Home()).system:
        return False
    locate(home)
    return os.path.exists(home.store)
