"""`run` of a job that is not on this machine.

On the cards of a host that is reached over SSH, the job has our terminal. Anywhere else, its logs are followed.
"""

from __future__ import annotations

import os
import sys
from math import inf

from gpuce.api import calls
from gpuce.api.streams import RUN_FOREGROUND, ForegroundRequest
from gpuce.api.types import Accepted
from gpuce.cli.foreground import ForegroundJob
from gpuce.cli.hostrun import HostRun
from gpuce.cli.output import note, warn
from gpuce.cli.ownstreams import own_wiring
from gpuce.connections.base import Connection
from gpuce.connections.ssh.destination import SCHEME
from gpuce.direct.connection import DirectConnection
from gpuce.direct.hosts import host_named, is_on_a_host
from gpuce.model.errors import GpuceError, Unreachable
from gpuce.system.localtext import from_daemon
from gpuce.targets.host.settings import HostSettings
from gpuce.workspace.layout import some_of


def run(connection: Connection, job: ForegroundJob, accepted: Accepted) -> int:
    """Returns the exit status."""
    status, target = None, accepted["target"]
    if isinstance(connection, DirectConnection):
        status = _on_terminal(connection, accepted["id"], job, accepted) if target == "local" else None
    elif is_on_a_host(connection, target) and (host := host_named(target)) and host.server.startswith(SCHEME):
        status = _through_daemon(connection, host, job, accepted)
    if status is not None:
        return status
    job.follow(logs=True)
    return job.exit_status(accepted["warnings"])


def bring_back(connection: Connection, accepted: Accepted) -> bool:
    """What it has written, if it ran in a host's copy of the project. False if some of that is still there."""
    job = accepted["id"]
    if not is_on_a_host(connection, accepted["target"]):
        return True
    try:
        if connection.show(job)["started_at"] is None:
            return True
        brought = connection.call(calls.BRING_BACK, {"ids": [str(job)], "folder": None})
    except GpuceError as error:
        brought = {"paths": [], "warnings": [], "problems": [str(error)]}
    if brought["paths"] and sys.stderr.isatty():
        here = os.path.join(os.getcwd(), "")
        note(f"brought back {some_of([from_daemon(path).removeprefix(here) for path in brought['paths']])}")
    warn(brought["warnings"])
    for problem in brought["problems"]:
        note(f"{problem}; `output {job}` tries again")
    return not brought["problems"]


def _through_daemon(
    connection: Connection, host: HostSettings, job: ForegroundJob, accepted: Accepted
) -> int | None:
    """Our daemon hands the job over and follows it, and we go to the host ourselves. None if there is no need."""
    if (far_id := job.handed_over()) is None:
        return None
    with DirectConnection(host, connection.environ) as direct:
        try:
            if direct.show(far_id)["target"] != "local":
                return None
        except GpuceError:
            job.cancel()
            raise
        status = _on_terminal(direct, far_id, job, accepted)
    # So that the next command finds it ended.
    connection.wait([str(accepted["id"])], timeout=min(host.timeout, calls.LONGEST_WAIT))
    return status


def _on_terminal(direct: DirectConnection, far_id: int, job: ForegroundJob, accepted: Accepted) -> int:
    request: ForegroundRequest = {
        **own_wiring(),
        "job": far_id,
        "known_as": accepted["id"],
        "warned": accepted["warnings"],
        "wait_limit": None if job.wait_limit == inf else job.wait_limit,
        "waited": job.waited,
    }
    try:
        status = HostRun(direct, request, direct.call(RUN_FOREGROUND, request)).until_the_end(job.signals)
    except Unreachable as error:
        raise Unreachable(
            f"{error}. Job {accepted['id']} gets SIGHUP, as when a terminal closes, or is cancelled if it has not "
            f"started; `output {accepted['id']}` brings back what it wrote"
        ) from None
    return status if status >= 0 else 125
