"""The step that gives a batch job the input of its `run`, and ends an interactive job that has lost it."""

from __future__ import annotations

import os
from math import inf
from typing import TYPE_CHECKING

from gpuce.model.runinput import terminal_wait
from gpuce.model.units import format_duration
from gpuce.shepherd.leader import lead_session
from gpuce.shepherd.steps import Failure, Step
from gpuce.shepherd.switchboard import Switchboard
from gpuce.system import door

if TYPE_CHECKING:
    from gpuce.shepherd.attempt import Attempt


class GivingInput(Step):
    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        self._streams = list(attempt.streams)
        self._board: Switchboard | None = None
        self._terminal: os.stat_result | None = None

    def begin(self) -> None:
        attempt, log = self.attempt, self._streams[1]
        if "run_input" not in attempt.context or log is None:
            return
        listener = door.listen(door.name_of(attempt.order["token"], "terminal"))
        wait = terminal_wait({**attempt.context["environ"], **attempt.named})
        is_needed = attempt.context["run_input"] == "needed"
        board = self._board = Switchboard(listener, log, wait, is_needed, attempt.shepherd.events.wake)
        while not (board.greeting or board.lost or attempt.supervisor.cause):
            attempt.supervisor.pause(1)
        self.tick()
        if not (greeting := board.greeting):
            return
        if greeting["taken"] and not greeting["typed"]:
            raise Failure("cancelled", "an earlier attempt has had its input, which cannot be given again")
        attempt.streams[0] = board.programs_end
        if greeting["terminal"]:
            errors = self._streams[2]
            shares_log = errors is not None and os.path.sameopenfile(log, errors)
            self._terminal = os.fstat(board.programs_end or 0)
            attempt.streams[1] = board.programs_end
            if shares_log or (greeting["errors_too"] and "stderr" not in attempt.order["spec"]):
                attempt.streams[2] = board.programs_end
            attempt.child_setup.append(self._take_terminal)
            attempt.supervisor.in_own_session = True

    def tick(self) -> float:
        if (board := self._board) and board.lost:
            self._note_loss(board)
        if board and self.attempt.supervisor.cause:
            board.note_stop(self.attempt.supervisor.message or "")
        return inf

    def end(self) -> None:
        attempt = self.attempt
        attempt.streams[:] = self._streams
        if self._take_terminal in attempt.child_setup:
            attempt.child_setup.remove(self._take_terminal)
            attempt.supervisor.in_own_session = False
        if board := self._board:
            self._board = None
            board.close()
            # The program may have read the end of its input, and exited, since the last tick.
            if board.lost and not board.is_relied_on:
                self._note_loss(board)
            if board.log_fault:
                attempt.warn(f"some of its output is not in its log: {board.log_fault}")

    def _note_loss(self, board: Switchboard) -> None:
        gone = f"its `gpuce run` was out of touch for {format_duration(board.patience)}"
        if board.is_relied_on:
            self.attempt.supervisor.stop("cancelled", gone)
        else:
            self.attempt.warn(f"it had no {'more ' * bool(board.greeting)}input, since {gone}")

    def _take_terminal(self) -> None:
        """In a child. The command of `attach` is set up as the program is, but has streams of its own."""
        if self._terminal and os.path.samestat(os.fstat(0), self._terminal):
            lead_session()
