"""`run`'s end of `model.runinput`: it lends our standard input, or our whole terminal, to a batch job."""

from __future__ import annotations

import json
import os
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

from gpuce.cli.following import Tail
from gpuce.cli.output import note
from gpuce.cli.ownstreams import GLANCE_SECONDS, own_wiring, raw, read_input, screen_size
from gpuce.connections.backoff import Backoff
from gpuce.connections.base import Connection
from gpuce.connections.entering import Passage, enter
from gpuce.connections.streams import write_all
from gpuce.model import runinput
from gpuce.model.errors import GpuceError
from gpuce.model.runinput import TerminalGreeting, at_offset, offset_and_data
from gpuce.system import frames

_PIECE = 1 << 18
_LOOK_SECONDS = 0.25
# Each try at a job's door costs its scheduler a step.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 15.0
_END_KEY = b"\x04"


class JobInput:
    """Its threads wait for the job, and go back in after a break. `connection` is theirs, to the job's own queue."""

    def __init__(self, connection: Connection, job: int) -> None:
        self._connection, self._job = connection, job
        on_terminal = own_wiring()["on_terminal"]
        self.has_keys, self._errors_too = 0 in on_terminal, 2 in on_terminal
        self.has_joined = False
        self._closed = threading.Event()
        # The piece of input that has been read but not taken, and how much came before it. At the end it is empty.
        self._input = threading.Condition()
        self._piece: bytes | None = None
        self._taken = 0
        self._terminal_is_gone = False
        # Guards the screen and what follows.
        self._screen = threading.Lock()
        self._passage: Passage | None = None
        self._raw = ExitStack()
        # How much of the job's log has been shown as the terminal's output.
        self._shown = 0
        threading.Thread(target=self._keep_in_touch, daemon=True).start()

    def copy_logs(self, tail: Tail) -> None:
        """What the job's terminal has not brought."""
        with self._screen:
            if not self.has_keys:
                tail.copy()
            elif self._passage:
                tail.copy_errors(to_raw_terminal=self._errors_too)
            else:
                tail.copy_beyond(self._shown)

    def close(self) -> None:
        self._closed.set()
        self._leave()

    def _keep_in_touch(self) -> None:
        done_with, failures, pause = 0, 0, _LOOK_SECONDS
        while not self._closed.wait(pause) and not self._terminal_is_gone:
            try:
                job = self._connection.show(self._job)
                if job["state"] != "running" or job["attempts"] == done_with:
                    failures, pause = 0, min(pause * 1.02, 1.0)
                    continue
                if passage := enter(self._connection, self._job, "terminal"):
                    failures = 0
                    done_with = job["attempts"] if self._converse(passage) else done_with
            except (GpuceError, OSError) as error:
                # The first may only be the job's end.
                if failures == 1 and not self._closed.is_set():
                    with suppress(OSError):
                        note(f"the job has no input for now, since gpuce {_as_clause(error)}; trying again")
            failures, pause = failures + 1, min(_FIRST_PAUSE * 2 ** min(failures, 10), _LONGEST_PAUSE)

    def _converse(self, passage: Passage) -> bool:
        """Whether this attempt needs us no more."""
        with self._screen:
            if self._closed.is_set():
                passage.close()
                return True
            self._passage = passage
            self._raw.enter_context(raw(0, self.has_keys))
        if not self.has_joined:
            self.has_joined = True
            threading.Thread(target=self._read, daemon=True).start()
        threading.Thread(target=self._speak, args=[passage], daemon=True).start()
        unpacker = frames.Unpacker()
        try:
            while data := passage.read():
                for kind, frame in unpacker.feed(data):
                    if kind == runinput.OVER:
                        return True
                    (self._show if kind == runinput.OUTPUT else self._note_taken)(*offset_and_data(frame))
            return False
        finally:
            self._leave()
            with suppress(GpuceError):
                passage.close()

    def _leave(self) -> None:
        with self._screen:
            self._passage = None
            self._raw.close()

    def _show(self, logged: int, data: bytes) -> None:
        with self._screen:
            if self._passage:
                write_all(1, data)
                self._shown = logged

    def _note_taken(self, taken: int, _: bytes) -> None:
        with self._input:
            if taken > self._taken:
                self._taken, self._piece = taken, None
                self._input.notify_all()

    def _read(self) -> None:
        while True:
            piece = read_input(_PIECE)
            if not piece and self.has_keys:
                if not os.isatty(0):
                    self._terminal_is_gone = True
                    return
                piece = _END_KEY  # It was typed during a break, when our terminal was not raw.
            with self._input:
                self._piece = piece
                self._input.notify_all()
                self._input.wait_for(lambda: self._piece is None)

    def _speak(self, passage: Passage) -> None:
        size, sent, beat_at = screen_size(), None, 0.0
        greeting: TerminalGreeting = {
            "terminal": self.has_keys,
            "errors_too": self._errors_too,
            "size": size,
            "taken": self._taken,
        }
        said = frames.pack(runinput.HELLO, json.dumps(greeting).encode())
        with suppress(GpuceError):  # Whoever reads the passage hears of that too.
            while self._passage is passage and not self._terminal_is_gone and (not said or passage.write(said)):
                with self._input:
                    if self._piece is None or sent == self._taken:
                        self._input.wait(GLANCE_SECONDS)
                    offset, piece = self._taken, self._piece
                said = b""
                if (new_size := screen_size()) != size or time.monotonic() >= beat_at:
                    size, beat_at = new_size, time.monotonic() + runinput.HEARTBEAT_SECONDS
                    said += frames.pack(runinput.SIZE, json.dumps(size).encode())
                if piece is not None and sent != offset:
                    sent = offset
                    said += frames.pack(runinput.INPUT, at_offset(offset, piece))
