"""The shepherd's end of `model.runinput`: a thread that joins a program's terminal or pipe to whichever `run` calls."""

from __future__ import annotations

import json
import os
import select
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from gpuce.model import runinput
from gpuce.model.runinput import TerminalGreeting
from gpuce.system import door, frames
from gpuce.system.terminals import open_terminal, resize

_PIECE = 1 << 16
# More than a terminal holds. Past that, its output is from some process that is not the job's.
_MOST_LAST_PIECES = 256
_TURN_SECONDS = 0.25
# After the program's end, how long a slow `run` may keep the job. It finds the rest in the log.
_PARTING_SECONDS = 5.0
# How long a job that can do without input keeps its cards idle for `run` to come.
_FIRST_PATIENCE = 30.0
# Ctrl-U and Ctrl-D. Without the first, a shell would run a line that was half typed.
_LAST_KEYS = b"\x15\x04"


class _Caller:
    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self.socket, self.frames, self.unsent = connection, frames.Unpacker(), bytearray()
        self.is_welcome = False


class Switchboard:
    """It takes over the listener. `wake` is called when `greeting` or `lost` is set."""

    def __init__(
        self, listener: socket.socket, log: int, patience: float, is_needed: bool, wake: Callable[[], None]
    ) -> None:
        self._full_patience, self._is_needed = patience, is_needed
        self.patience = patience if is_needed else min(patience, _FIRST_PATIENCE)
        # The first caller's. Once it is set, so is `programs_end`.
        self.greeting: TerminalGreeting | None = None
        self.programs_end: int | None = None
        # Nobody was heard for that long, and whoever calls now is told that it is too late.
        self.lost = False
        self.log_fault: str | None = None
        self._listener, self._log, self._wake = listener, log, wake
        self._caller: _Caller | None = None
        self._own_end: int | None = None
        self._has_terminal = False
        self._received, self._unwritten, self._unlogged = 0, b"", b""
        self._silence = 0.0
        self._is_stopping, self._notice = False, b""
        # The input has been given whole, or the program has ended.
        self._is_over = False
        self._closing, self._close = os.pipe()
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    @property
    def is_relied_on(self) -> bool:
        """The program must not take the loss of `run` for the end of its input."""
        return self._is_needed or bool(self._received and self.greeting and not self.greeting["typed"])

    def note_stop(self, why: str) -> None:
        """A shell ignores SIGTERM, and would keep the cards through the grace without a word."""
        if self._is_needed and self._has_terminal and not self._is_stopping:
            self._notice = f"\r\ngpuce: the job is being stopped: {why}\r\n".encode()
            self._is_stopping = True

    def close(self) -> None:
        """Once the job's processes have gone."""
        os.write(self._close, b".")
        self._thread.join()
        for descriptor in self._closing, self._close, self._own_end, self.programs_end:
            if descriptor is not None:
                os.close(descriptor)

    def _work(self) -> None:
        with self._listener:
            while not self._is_over:
                self._turn()
        for _ in range(_MOST_LAST_PIECES * self._has_terminal):
            if not self._pass_output():
                break
        self._write_log(self._unlogged)
        self._tell(runinput.OVER)
        self._part()

    def _turn(self) -> None:
        caller, own, before = self._caller, self._own_end, time.monotonic()
        # A slow terminal slows the program. With none, the output is only logged.
        reads = self._has_terminal and not (caller and len(caller.unsent) > _PIECE)
        waiting = select.poll()
        waiting.register(self._closing, select.POLLIN)
        waiting.register(self._listener, select.POLLIN)
        if caller:
            waiting.register(caller.socket, select.POLLIN | select.POLLOUT * bool(caller.unsent))
        if own is not None:
            waiting.register(own, select.POLLIN * reads | select.POLLOUT * bool(self._unwritten))
        ready = dict(waiting.poll(_TURN_SECONDS * 1000))
        # A longer turn was a suspension or a stalled file server, which `run` is not to blame for.
        self._silence += min(time.monotonic() - before, 2 * _TURN_SECONDS)
        if connection := door.admit(self._listener):
            self._hang_up()
            self._caller = _Caller(connection)
        self._listen()
        self._pass_input()
        if reads:
            self._pass_output()
        if notice := self._notice:
            self._notice = b""
            self._tell(runinput.OUTPUT, self._keep(notice), notice)
        self._flush()
        self._is_over |= self._closing in ready
        if self._is_stopping or (self.lost and not self.is_relied_on):
            self._end_typing()
        elif self._silence > self.patience and not (self.lost or self._is_over):
            self._give_up()

    def _listen(self) -> None:
        if (caller := self._caller) is None or (data := _receive(caller.socket)) is None:
            return
        if not data:
            self._hang_up()
            return
        self._silence = 0
        for kind, number, body in caller.frames.feed(data):
            if kind == runinput.HELLO:
                self._welcome(caller, json.loads(body))
            elif kind == runinput.SIZE and caller.is_welcome and self._has_terminal:
                assert self._own_end is not None
                resize(self._own_end, json.loads(body))
            elif kind == runinput.INPUT and caller.is_welcome:
                self._take(number, body)

    def _welcome(self, caller: _Caller, greeting: TerminalGreeting) -> None:
        caller.is_welcome = not self.lost and greeting["caller"] == (self.greeting or greeting)["caller"]
        if not caller.is_welcome:
            caller.unsent += frames.pack(runinput.OVER)
        elif self.greeting is None:
            if greeting["terminal"]:
                self._own_end, self.programs_end = open_terminal(greeting["size"])
            else:
                self.programs_end, self._own_end = os.pipe()
            os.set_blocking(self._own_end, False)
            self._has_terminal, self._received = greeting["terminal"], greeting["taken"]
            self.greeting, self.patience = greeting, self._full_patience
            self._wake()

    def _take(self, offset: int, data: bytes) -> None:
        if not data:
            self._end_pipe()
            self._is_over = True
        elif offset == self._received:
            self._received, self._unwritten = offset + len(data), data
        elif not self._unwritten:  # It came before a break, and the answer was lost.
            self._tell(runinput.TAKEN, self._received)

    def _pass_input(self) -> None:
        if self._unwritten and self._own_end is not None:
            with suppress(BlockingIOError):
                self._unwritten = self._unwritten[os.write(self._own_end, self._unwritten) :]
            if not self._unwritten:
                self._tell(runinput.TAKEN, self._received)

    def _end_pipe(self) -> None:
        if self._own_end is not None and not self._has_terminal:
            os.close(self._own_end)
            self._own_end = None

    def _end_typing(self) -> None:
        """A terminal has no lasting end, so a program that reads it gets Ctrl-D again and again. Any other goes on."""
        if self._has_terminal and self._silence > _TURN_SECONDS:
            assert self.programs_end is not None
            self._silence, unread = 0, select.poll()
            unread.register(self.programs_end, select.POLLIN)
            if not (self._unwritten or unread.poll(0)):
                self._unwritten = _LAST_KEYS

    def _pass_output(self) -> bool:
        """Whether there was any."""
        assert self._own_end is not None
        try:
            data = os.read(self._own_end, _PIECE)
        except OSError:
            return False
        self._tell(runinput.OUTPUT, self._keep(data), data)
        return bool(data)

    def _keep(self, shown: bytes) -> int:
        """Logs it with the line ends that the program wrote, and returns the log's length."""
        text = (self._unlogged + shown).replace(b"\r\n", b"\n")
        # Its other half may be yet to come.
        text, self._unlogged = (text[:-1], b"\r") if text.endswith(b"\r") else (text, b"")
        self._write_log(text)
        with suppress(OSError):
            return os.lseek(self._log, 0, os.SEEK_CUR)
        return 0

    def _write_log(self, text: bytes) -> None:
        try:
            while text:
                text = text[os.write(self._log, text) :]
        except OSError as error:
            self.log_fault = error.strerror

    def _tell(self, kind: int, number: int = 0, body: bytes = b"") -> None:
        if self._caller and self._caller.is_welcome:
            self._caller.unsent += frames.pack(kind, number, body)

    def _flush(self) -> None:
        if (caller := self._caller) and caller.unsent:
            try:
                del caller.unsent[: caller.socket.send(caller.unsent)]
            except BlockingIOError:
                pass
            except OSError:
                self._hang_up()

    def _give_up(self) -> None:
        self._hang_up()
        if not self.is_relied_on:
            self._end_pipe()
        self.lost = True
        self._wake()

    def _part(self) -> None:
        """`run` hangs up when it has heard all. A scheduler would end its step sooner, with the job."""
        give_up = time.monotonic() + _PARTING_SECONDS
        while (caller := self._caller) and (left := give_up - time.monotonic()) > 0:
            waiting = select.poll()
            waiting.register(caller.socket, select.POLLIN | select.POLLOUT * bool(caller.unsent))
            waiting.poll(left * 1000)
            if _receive(caller.socket) == b"":
                break
            self._flush()
        self._hang_up()

    def _hang_up(self) -> None:
        if self._caller:
            self._caller.socket.close()
            self._caller = None


def _receive(connection: socket.socket) -> bytes | None:
    """Nothing at its end, and None if more may come."""
    try:
        return connection.recv(_PIECE)
    except BlockingIOError:
        return None
    except OSError:
        return b""
