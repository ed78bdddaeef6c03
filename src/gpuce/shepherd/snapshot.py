"""A job that runs in a copy of its project: the links before the program, and its files brought back after."""

from __future__ import annotations

import os
from contextlib import suppress
from glob import glob
from typing import TYPE_CHECKING

from gpuce.model.attempt import Receipt
from gpuce.shepherd.steps import Failure, Step
from gpuce.system import tree
from gpuce.workspace import links
from gpuce.workspace.layout import Workspace
from gpuce.workspace.returning import bring_back

if TYPE_CHECKING:
    from gpuce.shepherd.attempt import Attempt


class InCopy(Step):
    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        self._workspace = Workspace(**attempt.order["workspace"])
        self._has_entered = False

    def begin(self) -> None:
        attempt, workspace = self.attempt, self._workspace
        if not os.path.isdir(workspace.copy):
            raise Failure(
                "not_started", f"its copy of the project, {workspace.copy}, has gone; submit it anew"
            )
        if not os.path.isdir(workspace.project):
            raise Failure(
                "not_started",
                f"{attempt.shepherd.node} has no {workspace.project}, which its files go back to",
            )
        try:
            links.enter(workspace, attempt.order["job"], attempt.cwd)
        except OSError as error:
            raise Failure("not_started", f"cannot prepare {workspace.copy}: {error.strerror}") from None
        self._has_entered = True
        attempt.folders += [workspace.project, workspace.copy]

    def deliver(self) -> None:
        links.leave(self._workspace, self.attempt.order["job"])
        if self._has_entered:
            self.attempt.save_ending()
            _, warnings, problem = bring_back(self._workspace, self.attempt.order["job"], self._being_written)
            for warning in warnings:
                self.attempt.warn(warning)
            if problem:
                note_undelivered(self.attempt.receipt, problem)

    def _being_written(self) -> set[int]:
        """By the sweep's other jobs on this node. A file that is only appended to is whole at any time."""
        inodes = set()
        if links.is_in_use(self._workspace):
            folder = os.path.realpath(self._workspace.folder)
            for pid in tree.of_submission(self.attempt.order["token"]):
                for link in glob(f"/proc/{pid}/fd/*"):
                    with suppress(OSError):
                        if os.readlink(link).startswith(folder) and _overwrites(link):
                            inodes.add(os.stat(link).st_ino)
        return inodes


def note_undelivered(receipt: Receipt, problem: str) -> None:
    """A job that would succeed fails instead, so that its dependants do not start. Any other keeps its own reason."""
    cause = receipt.get("cause")
    was_only_slow_to_exit = receipt.get("done") and cause in ("timeout", "terminated")
    if receipt.get("exit_code") == 0 and (cause is None or was_only_slow_to_exit):
        receipt["cause"], receipt["message"] = "transfer", problem
    else:
        receipt["warnings"] = [*receipt.get("warnings", ()), problem]


def _overwrites(link: str) -> bool:
    with open(link.replace("/fd/", "/fdinfo/")) as about:
        flags = int(about.read().partition("flags:")[2].split()[0], 8)
    return flags & os.O_ACCMODE != os.O_RDONLY and not flags & os.O_APPEND
