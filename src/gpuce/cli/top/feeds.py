"""Asking the daemon again and again, in threads. Whatever hangs holds up neither the screen nor the other questions."""

from __future__ import annotations

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from queue import SimpleQueue
from typing import Generic, TypeVar

from gpuce.api import calls
from gpuce.api.calls import Verb
from gpuce.api.types import Changed, unchanged
from gpuce.connections.base import Connection
from gpuce.connections.opening import open_connection
from gpuce.model.errors import GpuceError

T = TypeVar("T")
# An answer is late this long after it was due.
_LATE_SECONDS = 3.0
_LEAST_PAUSE_AFTER_FAILURE = 2.0


class FeedSource(ABC, Generic[T]):
    # In seconds: before the first reading, between readings, and how long the next may rightly take.
    delay = 0.0
    pause = 1.0
    patience = 0.0

    @abstractmethod
    def read(self, connection: Connection) -> T: ...


class Feed(Generic[T]):
    """`changed` is called in its thread. A call cannot be interrupted, so for another question, make another feed."""

    def __init__(
        self, environ: Mapping[str, str], source: FeedSource[T], changed: Callable[[], object]
    ) -> None:
        self.latest: T | None = None
        self.error: Exception | None = None
        # In seconds since 1970. Until the first answer, it is when the feed was made.
        self.answered_at = time.time()
        self._due_at = time.monotonic()
        self._environ, self._source, self._changed = environ, source, changed
        self._stopped = threading.Event()
        threading.Thread(target=self._run, daemon=True).start()

    @property
    def is_late(self) -> bool:
        return time.monotonic() > self._due_at + _LATE_SECONDS

    def stop(self) -> None:
        self._stopped.set()

    def _run(self) -> None:
        connection, pause = None, self._source.delay
        with ExitStack() as closing:
            while not self._stopped.wait(pause):
                try:
                    connection = connection or closing.enter_context(open_connection(self._environ))
                    self.latest, self.error = self._source.read(connection), None
                    self.answered_at, pause = time.time(), self._source.pause
                    self._due_at = time.monotonic() + pause + self._source.patience
                except (
                    Exception
                ) as error:  # It is shown. Otherwise the thread would end, and the screen look live.
                    self.error, pause = error, max(self._source.pause, _LEAST_PAUSE_AFTER_FAILURE)
                if not self._stopped.is_set():
                    self._changed()


class ControlSender:
    """Carries out controls in the order of their keys. Each one's `done` is called in its thread."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ
        self._asked: SimpleQueue[tuple[Verb, str, Callable[[Changed], object]] | None] = SimpleQueue()
        threading.Thread(target=self._run, daemon=True).start()

    def send(self, verb: Verb, word: str, done: Callable[[Changed], object]) -> None:
        self._asked.put((verb, word, done))

    def stop(self) -> None:
        self._asked.put(None)

    def _run(self) -> None:
        for verb, word, done in iter(self._asked.get, None):
            try:
                with open_connection(self._environ) as connection:
                    done(connection.control(verb, calls.job_filter([word])))
            except (GpuceError, OSError) as error:
                done(unchanged(str(error)))
