"""Taking signals at a time of our choosing."""

from __future__ import annotations

import signal
import time
from collections import deque
from collections.abc import Iterable
from typing import Self

# A key that is merely pressed twice must not count as insisting.
_STUCK_SECONDS = 1.0


class HeldSignals:
    """Within it, handlers note them. A mask would miss the threads that exist already, and pass to children.

    If it `gives_way`, Ctrl-C interrupts as usual once an earlier signal has lain untaken for a while.
    """

    def __init__(self, numbers: Iterable[signal.Signals], gives_way: bool = False) -> None:
        # What `nohup` has us ignore stays ignored.
        self.numbers = {number for number in numbers if signal.getsignal(number) != signal.SIG_IGN}
        self._gives_way = gives_way
        self._caught: deque[tuple[int, float]] = deque()

    def __enter__(self) -> Self:
        self._before = {number: signal.signal(number, self._note) for number in self.numbers}
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def take(self) -> int | None:
        """The first that has come, and has not been taken yet."""
        return self._caught.popleft()[0] if self._caught else None

    def _note(self, number: int, frame: object) -> None:
        now = time.monotonic()
        is_stuck = bool(self._caught) and now - self._caught[0][1] > _STUCK_SECONDS
        if self._gives_way and is_stuck and number == signal.SIGINT:
            raise KeyboardInterrupt
        self._caught.append((number, now))
