"""A visitor's command, on a terminal of its own or on pipes."""

from __future__ import annotations

import fcntl
import os
import pwd
import select
import signal
import termios
import threading
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

from gpuce.model.visits import FromVisit, ToVisit, VisitCommand
from gpuce.shepherd.program import not_started
from gpuce.shepherd.spawn import spawn
from gpuce.system import tree
from gpuce.system.strands import PIECE, Braid, Strand
from gpuce.system.terminals import open_terminal, resize

if TYPE_CHECKING:
    from gpuce.shepherd.attempt import Attempt

# More than a pipe holds. Past that, what is read after the command's exit is some other process's.
_MOST_LEFT_OVER = 2 << 20


class Guest:
    def __init__(self, attempt: Attempt, braid: Braid, wanted: VisitCommand) -> None:
        """Starts it, or raises Failure."""
        self._attempt, self._braid = attempt, braid
        self._mark = tree.visitors_mark(attempt.order["token"], os.getpid())
        self._status: int | None = None
        self._exited, self._tell_of_exit = os.pipe()
        # For each standard stream, our end and the command's.
        ends = (
            dict.fromkeys(wanted["on_terminal"], open_terminal(wanted["size"]))
            if wanted["on_terminal"]
            else {}
        )
        self._terminal = ends[0][0] if ends else None
        ends[0] = ends.get(0) or os.pipe()[::-1]
        ends[1] = ends.get(1) or os.pipe()
        ends[2] = ends[1] if wanted["joined"] else ends.get(2) or os.pipe()
        self.pid = self._start(wanted, [ends[number][1] for number in range(3)])
        for theirs in {theirs for _, theirs in ends.values()}:
            os.close(theirs)
        # Each thread closes a descriptor of its own, and a terminal is hung up with the last of them.
        threading.Thread(target=_feed, args=[braid.strand(0), self._own(ends[0][0])], daemon=True).start()
        numbers = {ends[number][0]: number for number in (2, 1)}
        outputs = {self._own(ours): braid.strand(number) for ours, number in numbers.items()}
        threading.Thread(target=self._report, args=[outputs], daemon=True).start()

    def obey(self, messages: Iterable[ToVisit]) -> None:
        """When they end, it is hung up on."""
        for message in messages:
            if "size" in message and self._terminal is not None:
                resize(self._terminal, message["size"])
            if "signal" in message:
                self._signal(signal.Signals[message["signal"]])
        self._signal(signal.SIGHUP)
        self._signal(signal.SIGCONT)
        if self._terminal is not None:
            os.close(self._terminal)

    def has_exited(self, status: int) -> None:
        self._status = status
        os.close(self._tell_of_exit)

    def _start(self, wanted: VisitCommand, streams: list[int]) -> int:
        attempt = self._attempt
        if attempt.container:
            variables = {**wanted["variables"], tree.MARK: self._mark}
            has_terminal = self._terminal is not None
            command, environ = attempt.container.let_in(wanted["words"], variables, has_terminal)
        else:
            environ = {**attempt.environment(), **wanted["variables"]}
            command = wanted["words"] or [_shell(environ)]
        options = {
            **dict(zip(("stdin", "stdout", "stderr"), streams)),
            "cwd": attempt.cwd,
            "env": environ,
            "umask": attempt.context.get("umask", -1),
            "start_new_session": True,
            "preexec_fn": self._set_up_child,
        }
        try:
            return spawn(command, options)
        except OSError as error:
            raise not_started(command[0], attempt.cwd, environ, error) from None

    def _set_up_child(self) -> None:
        # The job may have been started under `nohup`, or in a script's background.
        for number in signal.SIGHUP, signal.SIGINT, signal.SIGQUIT:
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        if self._terminal is not None:
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        for action in self._attempt.child_setup:
            action()

    def _signal(self, number: int) -> None:
        if self._status is None:
            # An engine's `exec` passes no signal on.
            contained = tree.Marked(self._mark).processes() if self._attempt.container else []
            with suppress(OSError):
                os.killpg(os.getpgid(contained[0]) if contained else self.pid, number)

    def _own(self, descriptor: int) -> int:
        return os.dup(descriptor) if descriptor == self._terminal else descriptor

    def _report(self, outputs: dict[int, Strand]) -> None:
        senders = [threading.Thread(target=self._send, args=pair, daemon=True) for pair in outputs.items()]
        for sender in senders:
            sender.start()
        for sender in senders:
            sender.join()
        os.read(self._exited, 1)
        status = self._status or 0
        ending: FromVisit = {"status": status if status >= 0 else 128 - status}
        self._braid.say(ending)

    def _send(self, descriptor: int, strand: Strand) -> None:
        """Up to the command's exit, although what it has left in the background may hold the stream open."""
        left_over = 0
        waiting = select.poll()
        for one in descriptor, self._exited:
            waiting.register(one, select.POLLIN)

        def read() -> bytes:
            nonlocal left_over
            waiting.poll()
            # In this order, or its last words could come between the two.
            has_exited = self._status is not None
            if descriptor not in dict(waiting.poll(0)) or left_over > _MOST_LEFT_OVER:
                return b""
            try:
                data = os.read(descriptor, PIECE)
            except OSError:
                return b""  # A terminal that nothing has open.
            left_over += len(data) * has_exited
            return data

        strand.send_from(read)
        os.close(descriptor)


def _feed(strand: Strand, descriptor: int) -> None:
    def write(data: bytes) -> bool:
        with suppress(OSError):
            while data:
                data = data[os.write(descriptor, data) :]
        return not data

    strand.deliver_to(write)
    os.close(descriptor)


def _shell(environ: dict[str, str]) -> str:
    shells = [environ.get("SHELL", "")]
    with suppress(KeyError):
        shells.append(pwd.getpwuid(os.getuid()).pw_shell)
    return next((shell for shell in shells if os.access(shell, os.X_OK)), "/bin/sh")
