"""What a shepherd waits for: signals, and word from its daemon if it has one."""

from __future__ import annotations

import os
import select
import signal
from typing import TYPE_CHECKING, Literal, TypedDict, Union

from gpuce.model.attempt import ToShepherd

if TYPE_CHECKING:
    from gpuce.shepherd.link import Link

_CAUGHT = "SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU"
# `gpuce run` tells its shepherd of each signal from the terminal, with a signal that has a number of its own.
ECHOES: dict[int, int] = {
    one: signal.SIGRTMIN + one for one in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT)
}


class SignalEvent(TypedDict):
    do: Literal["signal"]
    number: int


Event = Union[ToShepherd, SignalEvent]


class Events:
    def __init__(self, link: Link | None = None) -> None:
        self.link = link
        self.terminated = False
        self._signals, self._wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(self._wakeup, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, _only_wake)
        for echo in ECHOES.values():
            signal.signal(echo, _only_wake)
        for name in _CAUGHT:
            # What `nohup` has us ignore, the program should ignore too.
            if signal.getsignal(signal.Signals[name]) != signal.SIG_IGN:
                signal.signal(signal.Signals[name], _only_wake)

    def wake(self) -> None:
        """Cuts a wait short, from any thread."""
        os.write(self._wakeup, bytes([signal.SIGCHLD]))

    def wait(self, timeout: float, waker: int | None = None) -> list[Event]:
        """The messages and signals that have come.

        A child's end only cuts the wait short, and so does the descriptor `waker` when it can be read.
        """
        waiting = select.poll()
        waiting.register(self._signals, select.POLLIN)
        if waker is not None:
            waiting.register(waker, select.POLLIN)
        if self.link is not None:
            if (channel := self.link.mended()) is None:
                timeout = min(timeout, self.link.RETRY_SECONDS)
            else:
                waiting.register(channel.socket, select.POLLIN)
        messages: list[Event] = []
        for descriptor, _ in waiting.poll(max(timeout, 0) * 1000):
            if descriptor == self._signals:
                numbers = [number for number in os.read(descriptor, 4096) if number != signal.SIGCHLD]
                self.terminated = self.terminated or signal.SIGTERM in numbers
                messages += [{"do": "signal", "number": number} for number in numbers]
            elif descriptor != waker and self.link is not None:
                messages += self.link.receive()
        return messages


def _only_wake(number: int, frame: object) -> None:
    """The wakeup pipe carries the signal; a handler must merely exist."""
