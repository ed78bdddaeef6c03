"""Work on files while a job runs. A file server may stall for minutes, and the supervisor must keep time meanwhile."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import suppress


class Background:
    """Does one thing at a time, in a thread. An OSError is ignored: a full disk must not end a job."""

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None

    def start(self, work: Callable[[], object]) -> bool:
        """False if the last thing has not ended yet."""
        if not self.wait(0):
            return False

        def run() -> None:
            with suppress(OSError):
                work()

        thread = threading.Thread(target=run, daemon=True)
        try:
            thread.start()
            self._thread = thread
        except RuntimeError:
            run()  # The job has used up its owner's processes.
        return True

    def wait(self, patience: float | None = None) -> bool:
        """Whether the last thing has ended."""
        if self._thread is not None:
            self._thread.join(patience)
        return self._thread is None or not self._thread.is_alive()
