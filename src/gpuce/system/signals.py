"""Taking signals at a time of our choosing."""

from __future__ import annotations

import signal
from collections import deque
from collections.abc import Iterable
from typing import Self


class HeldSignals:
    """Within it, handlers note them. A mask would miss the threads that exist already, and pass to children."""

    def __init__(self, numbers: Iterable[signal.Signals]) -> None:
        # What `nohup` has us ignore stays ignored.
        self.numbers = {number for number in numbers if signal.getsignal(number) != signal.SIG_IGN}
        self._caught: deque[int] = deque()

    def __enter__(self) -> Self:
        self._before = {number: signal.signal(number, self._note) for number in self.numbers}
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def take(self) -> int | None:
        """The first that has come, and has not been taken yet."""
        return self._caught.popleft() if self._caught else None

    def _note(self, number: int, frame: object) -> None:
        self._caught.append(number)
