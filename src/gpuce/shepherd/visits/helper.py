"""The process that looks after one visit. It stays for as long as the visitor does, or anything that they started."""

from __future__ import annotations

import gc
import os
import signal
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

from gpuce.model.visits import FromVisit, ToVisit
from gpuce.shepherd.steps import Failure
from gpuce.shepherd.visits import NOTICE_SECONDS, kill_started_by, started_by
from gpuce.shepherd.visits.command import Guest
from gpuce.shepherd.visits.port import serve_port
from gpuce.system import tree
from gpuce.system.descriptors import close_all_but
from gpuce.system.splicing import SocketEnd
from gpuce.system.strands import Braid

if TYPE_CHECKING:
    from gpuce.shepherd.attempt import Attempt


class VisitHelper:
    """For a fresh fork of the shepherd, in which every signal is blocked."""

    def __init__(self, attempt: Attempt, visitor: socket.socket, shepherd: int) -> None:
        self._shepherd = shepherd
        # The claims stand until its processes have gone, even if the shepherd is killed.
        _leave_the_shepherd([visitor.fileno(), *(claim.fileno() for claim in attempt.claims)])
        self._attempt = attempt
        end = SocketEnd(visitor)
        self._braid = Braid(end.read, end.write)
        self._guest: Guest | None = None
        # No command starts while children are reaped, nor once the job has ended.
        self._children = threading.Lock()
        self._visitor_has_left = False

    def serve(self) -> None:
        threading.Thread(target=self._attend, daemon=True).start()
        while not self._visitor_has_left or started_by([os.getpid()], self._attempt):
            if os.getppid() != self._shepherd or _await_signal() == signal.SIGTERM:
                self._see_out()
                return
            self._reap()

    def _attend(self) -> None:
        messages: Iterator[ToVisit] = self._braid.messages()
        try:
            first = next(messages, ToVisit())
            if "run" in first:
                with self._children:
                    self._guest = Guest(self._attempt, self._braid, first["run"])
                self._guest.obey(messages)
            elif "forward" in first:
                serve_port(self._attempt, self._braid, messages)
            else:
                raise Failure("not_started", "the job's gpuce is too old for that")
        except Exception as error:
            self._say({"problem": str(error), "status": getattr(error, "exit_code", None) or 125})
            for _ in messages:
                pass  # The visitor leaves once it has read that.
        finally:
            self._visitor_has_left = True
            os.kill(os.getpid(), signal.SIGCHLD)

    def _reap(self) -> None:
        with self._children, suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if self._guest and self._guest.pid == ended[0]:
                    self._guest.has_exited(os.waitstatus_to_exitcode(ended[1]))

    def _see_out(self) -> None:
        """As when a terminal closes, so that a shell saves its history and an editor its text."""
        self._children.acquire()
        own, kill_at = [os.getpid()], time.monotonic() + NOTICE_SECONDS
        self._say({"over": True})
        for number in signal.SIGHUP, signal.SIGCONT:
            tree.send(started_by(own, self._attempt), number)
        while started_by(own, self._attempt) and time.monotonic() < kill_at:
            time.sleep(0.005)
        kill_started_by(own, self._attempt)
        self._braid.flush(NOTICE_SECONDS / 2)

    def _say(self, message: FromVisit) -> None:
        self._braid.say(message)


def _await_signal() -> int:
    return signal.sigwait({signal.SIGTERM, signal.SIGCHLD})


def _leave_the_shepherd(kept: list[int]) -> None:
    """Keeps none of its descriptors but these: not its link to the daemon, nor the terminal of `run`."""
    # An object that was collected here would close a number that has been given out again.
    gc.freeze()
    signal.set_wakeup_fd(-1)
    os.setsid()
    nowhere = os.open(os.devnull, os.O_RDWR)
    for standard in 0, 1, 2:
        os.dup2(nowhere, standard)
    close_all_but([0, 1, 2, *kept])
    tree.become_subreaper()
    tree.die_with_parent(signal.SIGTERM)
