"""`run`'s end of `model.runinput`: it lends our standard input, or our whole terminal, to a batch job."""

from __future__ import annotations

import json
import os
import threading
import time
from contextlib import ExitStack, suppress

from gpuce.cli.following import Tail
from gpuce.cli.output import note
from gpuce.cli.ownstreams import GLANCE_SECONDS, await_own_line, has_keys, raw, read_input, screen_size
from gpuce.connections.base import Connection
from gpuce.connections.entering import Passage, enter
from gpuce.connections.streams import write_all
from gpuce.model import runinput
from gpuce.model.errors import GpuceError
from gpuce.model.runinput import TerminalGreeting
from gpuce.system import frames

_PIECE = 1 << 18
_LOOK_SECONDS, _RAREST_LOOK = 0.25, 1.0
# Each try at a job's door costs its scheduler a step.
_LONGEST_PAUSE = 30.0
_END_KEY = b"\x04"


class JobInput:
    """Its threads wait for the job, and go back in after a break. `connection` is theirs, to the job's own queue."""

    def __init__(self, connection: Connection, job: int) -> None:
        self._connection, self._job = connection, job
        self._has_keys, self._is_typed, self._errors_too = has_keys(), os.isatty(0), os.isatty(2)
        self._name = os.urandom(8).hex()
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
        self._keeping = threading.Thread(target=self._keep_in_touch, daemon=True)
        self._keeping.start()

    def copy_logs(self, tail: Tail) -> None:
        """What the job's terminal has not brought."""
        if not self._has_keys:
            tail.copy()
            return
        with self._screen:
            if self._passage:
                tail.copy_errors(to_raw_terminal=self._errors_too)
            else:
                tail.copy_beyond(self._shown)

    def close(self) -> None:
        self._closed.set()
        self._leave()
        self._keeping.join(_RAREST_LOOK)  # It may be waiting for a scheduler.

    def _keep_in_touch(self) -> None:
        done_with, errors, pause = 0, 0, _LOOK_SECONDS
        while not self._closed.wait(pause) and not self._terminal_is_gone:
            try:
                job = self._connection.show(self._job)
                if job["state"] != "running" or job["attempts"] == done_with:
                    pause = min(pause * 1.02, _RAREST_LOOK)
                    continue
                if passage := enter(self._connection, self._job, "terminal"):
                    errors, pause = 0, _LOOK_SECONDS
                    done_with = job["attempts"] if self._converse(passage) else done_with
            except (GpuceError, OSError, ValueError) as error:
                # The first may only be the job's end.
                if (errors := errors + 1) == 2 and not self._closed.is_set():
                    with suppress(OSError):
                        note(f"cannot give the job its input for now ({error}); trying again")
            pause = min(pause * 2, _LONGEST_PAUSE)

    def _converse(self, passage: Passage) -> bool:
        """Whether this attempt needs us no more."""
        with self._screen:
            if self._closed.is_set():
                passage.close()
                return True
            self._passage = passage
            self._raw.enter_context(raw(0, self._has_keys))
        if not self.has_joined:
            self.has_joined = True
            threading.Thread(target=self._read, daemon=True).start()
        threading.Thread(target=self._speak, args=[passage], daemon=True).start()
        unpacker = frames.Unpacker()
        try:
            while data := passage.read():
                for kind, number, body in unpacker.feed(data):
                    if kind == runinput.OUTPUT:
                        self._show(number, body)
                    elif kind == runinput.TAKEN:
                        self._note_taken(number)
                    else:
                        return True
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

    def _note_taken(self, taken: int) -> None:
        with self._input:
            if taken > self._taken:
                self._taken, self._piece = taken, None
                self._input.notify_all()

    def _read(self) -> None:
        while True:
            if not self._has_keys:
                await_own_line()
            piece = read_input(_PIECE)
            if not piece and self._has_keys:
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
            "terminal": self._has_keys,
            "errors_too": self._errors_too,
            "size": size,
            "typed": self._is_typed,
            "taken": self._taken,
            "caller": self._name,
        }
        said = frames.pack(runinput.HELLO, 0, json.dumps(greeting).encode())
        with suppress(GpuceError):  # Whoever reads the passage hears of that too.
            while (
                self._passage is passage and not self._terminal_is_gone and (not said or passage.write(said))
            ):
                with self._input:
                    if self._piece is None or sent == self._taken:
                        self._input.wait(GLANCE_SECONDS)
                    offset, piece = self._taken, self._piece
                said = b""
                if (new_size := screen_size()) != size or time.monotonic() >= beat_at:
                    size, beat_at = new_size, time.monotonic() + runinput.HEARTBEAT_SECONDS
                    said += frames.pack(runinput.SIZE, 0, json.dumps(size).encode())
                if piece is not None and sent != offset:
                    sent = offset
                    said += frames.pack(runinput.INPUT, offset, piece)
