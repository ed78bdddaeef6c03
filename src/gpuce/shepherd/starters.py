"""Stopping the tasks that a job has started through its scheduler, as with `srun`.

They are not the shepherd's descendants, and SIGTERM makes their starter kill them at once. So the scheduler is
asked to signal them, and the starter is left alone until the grace is over.
"""

from __future__ import annotations

import os
import time
from math import inf
from signal import SIGTERM

from gpuce.model.attempt import Order
from gpuce.shepherd.asking import output_of
from gpuce.shepherd.background import Background
from gpuce.system import tree

# How long after the grace a starter has to kill its tasks, which would outlive its own SIGKILL.
_KILLING_SECONDS = 5.0


class TaskStarters:
    def __init__(self, order: Order) -> None:
        stopper = order["allocation"].get("task_stopper") if "allocation" in order else None
        self._program, self._command = stopper or ("", "")
        self._environ = dict(os.environ) if stopper else {}
        self._grace = order["grace"]
        # The birth of each starter that has been left alone, by its pid.
        self._spared: dict[int, int | None] = {}
        self._spared_until = inf

    def terminate(self, pids: list[int]) -> None:
        """Sends SIGTERM to these processes, or to their tasks. It does not wait for the scheduler."""
        found = tree.snapshot(pids if self._program else ())
        starters = {one.pid: tree.birth(one.pid) for one in found if one.program == self._program}
        tree.send([pid for pid in pids if pid not in starters], SIGTERM)
        if starters:
            self._spared.update(starters)
            Background().start(lambda: self._ask_scheduler(starters))

    def ending_their_tasks(self) -> list[int]:
        """Once the grace is over: tells the starters to do so, and returns those that must not be killed yet."""
        living = _living(self._spared)
        if not living:
            self._spared_until = inf
        elif self._spared_until == inf:
            self._spared_until = time.monotonic() + _KILLING_SECONDS
            tree.send(living, SIGTERM)
        return living + tree.descendants(living) if time.monotonic() < self._spared_until else []

    def _ask_scheduler(self, starters: dict[int, int | None]) -> None:
        reached = output_of(self._command, self._environ, self._grace, map(str, starters)).split()
        # Any other has no tasks yet, or none that the scheduler could find.
        tree.send([pid for pid in _living(starters) if str(pid) not in reached], SIGTERM)


def _living(births: dict[int, int | None]) -> list[int]:
    return [pid for pid, born in births.items() if born is not None and tree.birth(pid) == born]
