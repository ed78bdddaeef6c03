"""A shepherd's parent, which only waits. If the shepherd is killed, no node's program may be left to run on."""

from __future__ import annotations

import os
from collections.abc import Container
from math import inf

from gpuce.model.attempt import Order, Receipt
from gpuce.shepherd.events import Events
from gpuce.shepherd.supervisor import Supervisor
from gpuce.system import tree


def fork_shepherd() -> int:
    """Returns as `os.fork` does. What the shepherd leaves behind will be ours."""
    tree.become_subreaper()
    return os.fork()


class Understudy:
    def __init__(self, shepherd: int, order: Order) -> None:
        self.events = Events()
        self.supervisor = Supervisor(self.events, order, lambda: inf, lambda warning: None)
        self._shepherd = shepherd

    def wait(self, kept_back: Container[int] = ()) -> int:
        """The shepherd's status, as `subprocess` has it. Other signals are passed on meanwhile."""
        while True:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if pid == self._shepherd:
                return os.waitstatus_to_exitcode(status)
            for event in [] if pid else self.events.wait(3600):
                if event["do"] == "signal" and event["number"] not in kept_back:
                    os.kill(self._shepherd, event["number"])

    def loss(self, status: int, node: str) -> Receipt:
        """After a SIGTERM it is the scheduler that kills, and the scheduler's own reason must count."""
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        cause = "terminated" if self.events.terminated else "shepherd_failure"
        return {"cause": cause, "message": f"its shepherd on {node} {how}"}
