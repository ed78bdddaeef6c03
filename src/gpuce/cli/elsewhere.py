"""`run` of a job that is not on this machine.

On the cards of a host that is reached over SSH, the job has our terminal. Anywhere else, its logs are followed,
and it has our input if it can be entered.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from contextlib import closing
from math import inf

from gpuce.api import calls
from gpuce.api.streams import ForegroundRequest
from gpuce.api.types import Accepted
from gpuce.cli.foreground import ForegroundJob
from gpuce.cli.hostrun import HostRun
from gpuce.cli.jobinput import JobInput
from gpuce.cli.output import note, warn
from gpuce.cli.ownstreams import own_wiring
from gpuce.connections.base import Connection
from gpuce.connections.local import SocketConnection
from gpuce.connections.ssh.destination import SCHEME
from gpuce.direct.connection import DirectConnection
from gpuce.direct.hosts import host_named, is_on_a_host
from gpuce.model.context import RunInput
from gpuce.model.errors import GpuceError, Refused, Unreachable
from gpuce.model.runinput import no_input_on
from gpuce.system.localtext import from_daemon
from gpuce.workspace.layout import some_of


class Elsewhere:
    """`let_go` is called once it is known that the job's input is not for us to look after."""

    def __init__(
        self,
        connection: Connection,
        job: ForegroundJob,
        accepted: Accepted,
        offer: RunInput | None,
        let_go: Callable[[], None],
    ) -> None:
        self._connection, self._job, self._accepted = connection, job, accepted
        self._offer, self._let_go = offer, let_go

    def run(self) -> int:
        """Returns the exit status."""
        connection, target = self._connection, self._accepted["target"]
        if isinstance(connection, DirectConnection):
            return self._in_queue(connection, self._accepted["id"], target)
        if connection.url:
            return self._without_input()
        if not is_on_a_host(connection, target):
            with SocketConnection(connection.environ) as second:
                return self._in_queue(second, self._accepted["id"], target)
        host = host_named(target)
        if not (host and host.server.startswith(SCHEME)):
            return self._without_input()
        if (far_id := self._job.handed_over()) is None:
            return self._follow()
        # Our daemon has handed the job over and follows it, and we go to the host ourselves.
        with DirectConnection(host, connection.environ) as direct:
            try:
                target = direct.show(far_id)["target"]
            except GpuceError:
                self._job.cancel()
                raise
            status = self._in_queue(direct, far_id, target)
        if target == "local":  # So that the next command finds it ended.
            connection.wait([str(self._accepted["id"])], timeout=min(host.timeout, calls.LONGEST_WAIT))
        return status

    def _in_queue(self, queue: Connection, its_id: int, target: str) -> int:
        """`queue` is the one that runs the job, on its `target`."""
        if target == "local":
            self._let_go()
            return _on_terminal(queue, its_id, self._job, self._accepted)
        if not (self._offer and _can_be_entered(queue, its_id)):
            return self._without_input()
        with closing(JobInput(queue, its_id)) as given:
            return self._follow(given)

    def _without_input(self) -> int:
        self._let_go()
        if self._offer == "needed":  # Its queue has passed it on to yet another.
            self._job.cancel()
            raise no_input_on(f"the target {self._accepted['target']}")
        return self._follow(drops_input=self._offer is not None)

    def _follow(self, given: JobInput | None = None, drops_input: bool = False) -> int:
        self._job.follow(logs=True, given=given, drops_input=drops_input)
        return self._job.exit_status(self._accepted["warnings"])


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


def _can_be_entered(queue: Connection, job: int) -> bool:
    try:
        queue.call(calls.ENTRANCE, {"job": str(job), "door": "terminal"})
    except GpuceError as error:
        return not isinstance(error, Refused)
    return True


def _on_terminal(direct: Connection, far_id: int, job: ForegroundJob, accepted: Accepted) -> int:
    request: ForegroundRequest = {
        **own_wiring(),
        "job": far_id,
        "known_as": accepted["id"],
        "warned": accepted["warnings"],
        "wait_limit": None if job.wait_limit == inf else job.wait_limit,
        "waited": job.waited,
    }
    try:
        return HostRun(direct, request).until_the_end(job.signals)
    except Unreachable as error:
        raise Unreachable(
            f"{error}. Job {accepted['id']} gets SIGHUP, as when a terminal closes, or is cancelled if it has not "
            f"started; `output {accepted['id']}` brings back what it wrote"
        ) from None
