"""Sends SIGTERM to a job's processes, in the order that lets its program save its work."""

from __future__ import annotations

import time
from collections.abc import Callable
from signal import SIGCONT, SIGSTOP, SIGTERM

from gpuce.shepherd import recipients
from gpuce.system import tree

# After the savers, the likes of a `tee` on their output get this long to finish by themselves.
_LINGER = 0.25


def _terminate(pids: list[int]) -> None:
    tree.send(pids, SIGTERM)


class Stop:
    """Making one sends the first signals. `go_on` must then be called often, until `finished`.

    `main_process` is a process whose end would take the others with it, as a container's first one does.
    `terminate` may send some of the signals in a way of its own.
    """

    def __init__(
        self,
        pids: list[int],
        main_process: int | None = None,
        terminate: Callable[[list[int]], None] = _terminate,
    ) -> None:
        self._terminate = terminate
        savers, wrappers, paused = recipients.first_to_stop(tree.snapshot(pids))
        self._paused = [process.pid for process in paused if process.pid != main_process]
        held = self._paused + [process.pid for process in wrappers + paused if process.pid == main_process]
        first = [process.pid for process in wrappers + savers if process.pid not in held] if savers else pids
        self.finished = not savers
        self._savers = {process.pid: tree.birth(process.pid) for process in savers}
        self._signalled, self._earlier = set(first), set(pids)
        self._saving_at = time.monotonic()
        tree.send(held, SIGSTOP)
        terminate(first)
        # The job may be suspended.
        tree.send([pid for pid in pids if pid not in held], SIGCONT)

    def end_wrappers(self, list_pids: Callable[[], list[int]]) -> None:
        """Signals those that were paused, so that they can clear up."""
        if self._paused:
            paused, self._paused = [pid for pid in list_pids() if pid in self._paused], []
            self._signalled.update(paused)
            tree.send(paused, SIGTERM)
            tree.send(paused, SIGCONT)

    def go_on(self, list_pids: Callable[[], list[int]]) -> None:
        """Signals the rest, once the savers have gone."""
        if any(born is not None and tree.birth(pid) == born for pid, born in self._savers.items()):
            self._saving_at = time.monotonic()
        elif self._paused:
            self.end_wrappers(list_pids)
            self._saving_at = time.monotonic()
        elif not self.finished and time.monotonic() >= self._saving_at + _LINGER:
            self.finished, pids = True, list_pids()
            rest = recipients.last_to_stop(tree.snapshot(pids), self._signalled, self._earlier)
            self._terminate([process.pid for process in rest])
            tree.send(pids, SIGCONT)
