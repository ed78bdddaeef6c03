"""Notes the `sleep` commands of a job's loops, such as one that runs `nvidia-smi` every few seconds.

A script that kills such a loop orphans its `sleep`. By then, nothing tells that from a last line of `sleep 5 &`.
"""

from __future__ import annotations

import time
from collections.abc import Callable

from gpuce.system import tree

# Seconds between looks. A `sleep` that can be taken for work lasts 2 seconds, so none falls between two.
_SHORTEST, _LONGEST = 0.05, 1.5
# Listing the processes of a job with many threads is dear, so in the long run it gets only this part of a core.
_SHARE = 0.005


class SleepWatch:
    def __init__(self) -> None:
        # The words of each `sleep` that was started by another of the job's processes than its program.
        self.seen: set[tuple[str, ...]] = set()
        self._began = time.monotonic()
        self._look_at = self._began + _SHORTEST

    def tick(self, list_pids: Callable[[], list[int]]) -> float:
        """`list_pids` gives the program, or its leader, first. Returns the seconds until the next look."""
        now = time.monotonic()
        if now >= self._look_at:
            spent = time.thread_time()
            self.seen.update(tree.sleeps_among([pid for pid in list_pids()[1:] if not tree.is_led(pid)]))
            spent = time.thread_time() - spent
            longest = max(_LONGEST, spent / _SHARE)
            self._look_at = now + max(min((now - self._began) / 4, longest), _SHORTEST)
        return self._look_at - now
