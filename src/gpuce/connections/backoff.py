"""How long a client keeps trying while a daemon or a service restarts."""

from __future__ import annotations

import time

RETRY_SECONDS = 60.0


class Backoff:
    """Pauses that double from `first` to `longest`, for `seconds` after the first failure."""

    def __init__(self, first: float, longest: float, seconds: float = RETRY_SECONDS) -> None:
        self._pause, self._longest, self._seconds = first, longest, seconds
        self._deadline: float | None = None

    def pause(self) -> bool:
        """Call it after each failure. False means that it is time to give up."""
        self._deadline = self._deadline or time.monotonic() + self._seconds
        if time.monotonic() > self._deadline:
            return False
        time.sleep(self._pause)
        self._pause = min(2 * self._pause, self._longest)
        return True
