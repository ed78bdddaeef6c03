"""The other nodes, as the first sees them: starting their shepherds, and taking in their reports and output."""

from __future__ import annotations

import json
import os
import re
import sys
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from math import inf
from typing import Literal

from gpuce.model.attempt import BatchAllocation
from gpuce.shepherd.allocation import is_the_schedulers
from gpuce.shepherd.nodes import OTHER_NODE, wire
from gpuce.shepherd.nodes.wire import LineSender, NodeNews, NodeWord, Speaker
from gpuce.shepherd.spawn import spawn
from gpuce.shepherd.supervisor import Supervisor

# The name keeps the command from being taken for one of the job's processes.
_AS_A_SERVICE = "printf gpuce-nodes >/proc/$$/comm\nothers={}\n{}\nexit"
# Output with no end of line is passed on once there is this much.
_LONGEST_LINE = 1 << 16
# How long after its grace a node may take to clear up and report.
_LAST_WORD_SECONDS = 60


class Crew:
    """It is made before the shepherd is forked, so that its understudy can take it over."""

    def __init__(self) -> None:
        # What is known of each node, by its rank.
        self.nodes: dict[int, NodeNews] = {}
        # The first of them to say that it has failed.
        self.failed: NodeNews | None = None
        self.signals: deque[int] = deque()
        # The scheduler's command has ended.
        self.is_gone = False
        self._their_input, self._to_them = os.pipe()
        self._from_them, self._their_output = os.pipe()
        self._sender: LineSender | None = None
        self._dismissed = self._given_up = False
        self._complaints: deque[str] = deque(maxlen=3)
        # The start of a line, by node and stream.
        self._unended: dict[tuple[Speaker, int], bytes] = defaultdict(bytes)

    def launch(self, allocation: BatchAllocation, others: int, node: Mapping[str, str]) -> None:
        """`node` has the batch script's variables."""
        launcher, outer = allocation["node_launcher"], allocation["outer"]
        # The others would shape these tasks as they do the job's own, or name this node's devices.
        environ = {
            name: value
            for name, value in node.items()
            if name in launcher["reads"] or not (is_the_schedulers(name, outer) or name in outer["devices"])
        }
        names = (
            launcher["task_variable"],
            allocation["assignment"]["node_variable"] or "",
            launcher["address_variable"] or "",
        )
        shepherd = sys.executable, "-I", "-S", "-X", "utf8", os.path.abspath(sys.argv[0]), OTHER_NODE, *names
        streams = {"stdin": self._their_input, "stdout": self._their_output, "stderr": self._their_output}
        command = ["/bin/sh", "-c", _AS_A_SERVICE.format(others, launcher["command"]), "sh", *shepherd]
        # A signal for the script's process group is meant for the program.
        spawn(command, {**streams, "env": environ, "start_new_session": True})

    def listen(self, logs: Sequence[int | None], wake: Callable[[], None]) -> None:
        """`logs` are descriptors by stream, where None is our own. `wake` is called for each report."""
        os.close(self._their_input)
        os.close(self._their_output)
        self._sender = LineSender(self._to_them)
        threading.Thread(target=self._read, args=(logs, wake), daemon=True).start()

    def leave_to_the_shepherd(self) -> None:
        """For its understudy, whose copies of these would hide the end of the scheduler's command."""
        nothing = os.open(os.devnull, os.O_RDWR)
        for descriptor in self._their_input, self._their_output:
            os.dup2(nothing, descriptor)

    def tell(self, word: NodeWord) -> None:
        if self._sender and not self._dismissed:
            self._sender.send(word)

    def dismiss(self, how: Literal["finish", "stop"]) -> None:
        self.tell({"do": how})
        self._dismissed = True

    def see_off(self, supervisor: Supervisor, grace: float) -> None:
        """Waits for the last of their reports and output. A node that hangs is left to the scheduler."""
        give_up = time.monotonic() + grace + _LAST_WORD_SECONDS
        while self._sender and not self.is_gone and not self._given_up:
            supervisor.pause(1)
            self._given_up = time.monotonic() > give_up

    def count(self, state: Literal["name", "ready", "exited", "spreads"]) -> int:
        return sum(state in report for report in list(self.nodes.values()))

    def idle_seconds(self) -> float:
        """For how long all of their devices had been idle when they last reported."""
        receipts = [report.get("receipt", {}) for report in list(self.nodes.values())]
        return min(
            (use.get("idle_seconds") or 0 for one in receipts for use in one.get("devices", ())), default=inf
        )

    def complaint(self) -> str:
        return "; ".join(self._complaints) or "it gave no reason"

    def _read(self, logs: Sequence[int | None], wake: Callable[[], None]) -> None:
        try:
            with open(self._from_them, "rb") as lines:
                for line in lines:
                    if frame := wire.frame_in(line):
                        self._take(*frame, logs)
                        if frame[1] == wire.REPORTS:
                            wake()
                    elif line.strip():
                        self._complaints.append(line.decode(errors="replace").strip()[:300])
            for (node, stream), rest in list(self._unended.items()):
                if rest:
                    self._take(node, stream, b"\n", logs)
        finally:
            self.is_gone = True
            wake()

    def _take(self, node: Speaker, stream: int, data: bytes, logs: Sequence[int | None]) -> None:
        *lines, rest = (self._unended[node, stream] + data).split(b"\n")
        if stream != wire.REPORTS and len(rest) >= _LONGEST_LINE:
            lines, rest = [*lines, rest], b""
        self._unended[node, stream] = rest
        if stream == wire.REPORTS:
            for line in lines:
                with suppress(ValueError):
                    self._note(node.rank, json.loads(line))
        elif lines and not self._given_up:  # By then a log's descriptor may be another file's.
            label = os.fsencode(f"[{node.name}] ")
            # On a terminal, a progress bar would otherwise write over its label.
            shown = (re.sub(rb"\r(?=.)", lambda _: b"\r" + label, line) for line in lines)
            wire.write_all(logs[stream] or stream, b"".join(label + line + b"\n" for line in shown))

    def _note(self, rank: int, report: NodeNews) -> None:
        if "signal" in report:
            self.signals.append(report["signal"])
        known = self.nodes.setdefault(rank, {})
        if "receipt" in report:
            report["receipt"] = {**known.get("receipt", {}), **report["receipt"]}
        # Before the rest, lest a node be seen to have exited and not to have failed.
        if report.get("failed") and self.failed is None:
            self.failed = known
        known.update(report)
