"""The shepherd on any node but the first. It has no files of its own, and does as the first node says."""

from __future__ import annotations

import json
import os
import select
import signal
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from math import inf
from typing import NoReturn

from gpuce.model.attempt import Order, Receipt
from gpuce.shepherd.allocation import is_the_schedulers
from gpuce.shepherd.attempt import Shepherd
from gpuce.shepherd.events import Events
from gpuce.shepherd.nodes import wire
from gpuce.shepherd.nodes.member import FOR_ANOTHER, NodeAttempt, node_name
from gpuce.shepherd.nodes.understudy import Understudy, fork_shepherd
from gpuce.shepherd.nodes.wire import LineSender, NodeWord, PrepareWord, Speaker
from gpuce.system import tree

# A scheduler sends these to every process of a task, so here they need no passing on.
_FOR_CHECKPOINTS = signal.SIGUSR1, signal.SIGUSR2


def main(task_variable: str, node_variable: str, address_variable: str) -> NoReturn:
    """Its status is 0 whenever it has reported, since the scheduler would otherwise kill the other nodes' tasks."""
    rank, name = int(os.environ[task_variable]) + 1, node_name(node_variable)
    speaker = Speaker(rank, name)
    words, to_first = _words(os.dup(0)), os.dup(1)
    nothing = os.open(os.devnull, os.O_RDWR)
    os.dup2(nothing, 0)
    os.dup2(nothing, 1)
    greeting = LineSender(to_first, speaker)
    greeting.send({"name": name, "address": os.environ.get(address_variable)})
    greeting.close()
    briefing = next(word for word in words if word["do"] in ("prepare", "stop"))
    if briefing["do"] != "prepare":
        os._exit(0)
    order = _own_order(briefing, rank)
    _take_variables(briefing, rank)
    (output, output_end), (errors, errors_end) = os.pipe(), os.pipe()
    shepherd = fork_shepherd()
    reports = LineSender(to_first, speaker)
    if not shepherd:
        tree.become_subreaper()
        attempt = OtherNode(Shepherd(Events()), order, briefing, words, reports)
        attempt.streams[1:] = output_end, errors_end
        attempt.run()
    else:
        # The understudy has the output, so that a program whose shepherd is killed can still write.
        understudy, forwarding = (
            Understudy(shepherd, order),
            _Forwarding({output: 1, errors: 2}, to_first, speaker),
        )
        if status := understudy.wait(_FOR_CHECKPOINTS):
            reports.send({"failed": True, "ended": True, "receipt": understudy.loss(status, name)})
            understudy.supervisor.end_orphans()
        forwarding.finish()
    reports.close()
    os._exit(0)


def _words(descriptor: int) -> Iterator[NodeWord]:
    """If the first node has gone, the last is to stop."""
    with open(descriptor, "rb") as lines:
        for line in lines:
            with suppress(ValueError):
                yield json.loads(line)
    yield {"do": "stop"}


def _own_order(briefing: PrepareWord, rank: int) -> Order:
    """Without what the first node sees to for the whole job."""
    order = briefing["order"]
    # Containers are named by the token, in a folder that nodes may share.
    order.update({"node_rank": rank, "token": f"{order['token']}.{rank}"})
    order.update({"stdout": None, "stderr": None, "append": False})
    order.pop("shared_logs", None)
    spec, meter = order["spec"], order["settings"]["meter"]
    spec.pop("time", None)
    spec.pop("resume_on", None)
    spec.pop("foreground", None)
    meter.pop("warn_idle", None)
    meter.pop("stop_idle", None)
    if briefing["meeting"]["once"]:
        spec.pop("image", None)
        spec.pop("isolate", None)
    return order


def _take_variables(briefing: PrepareWord, rank: int) -> None:
    """Those that describe our own task would mislead an `srun` or `mpirun` of the program's."""
    allocation = briefing["order"]["allocation"]
    launcher, environ = allocation["node_launcher"], os.environ
    own = {name: environ[name] for name in launcher["node_variables"] if name in environ}
    for name in [name for name in environ if is_the_schedulers(name, allocation["outer"])]:
        del environ[name]
    environ.update(
        {
            name: value
            for name, value in briefing["scheduler"].items()
            if name not in launcher["node_variables"]
        }
    )
    environ.update({**own, **dict.fromkeys(launcher["rank_variables"], str(rank))})


class OtherNode(NodeAttempt):
    def __init__(
        self,
        shepherd: Shepherd,
        order: Order,
        briefing: PrepareWord,
        words: Iterator[NodeWord],
        reports: LineSender,
    ) -> None:
        super().__init__(shepherd, order)
        self.meeting, self.deadline, self.folders = (
            briefing["meeting"],
            briefing["deadline"],
            briefing["folders"],
        )
        self._briefing, self._reports = briefing, reports
        self._heard: deque[NodeWord] = deque()
        self._may_start = self._may_finish = self._has_told_failure = False
        if self.meeting["once"]:
            # The command's own tasks come to this node's devices, which are held and metered for them.
            self.launch = lambda command: 0
        self.supervisor.on_signal = self._take_signal
        threading.Thread(target=self._listen, args=(words,), daemon=True).start()

    def run(self) -> Receipt:
        receipt = super().run()
        self._tell_failure()
        if self._has_told_failure and receipt.get("cause") == FOR_ANOTHER:
            # The stop was the answer to its own failure, and came while its program's leftovers were being ended.
            receipt["cause"] = receipt["message"] = None
        self._reports.send({"ended": True, "receipt": receipt})
        return receipt

    def bind(self) -> None:
        self.named.update(self._briefing["named"])
        super().bind()
        self.variables.update(self._briefing["variables"])
        if "payload" in self.order:
            self.variables["GPUCE_REPLY"] = os.devnull  # The job's reply is the first node's.

    def announce_start(self) -> None:
        """That is for the first node."""

    def look_for_word(self) -> None:
        """So is this."""

    def muster(self) -> None:
        self.report()
        self._reports.send({"ready": True, "receipt": self.receipt})
        while self.supervisor.cause is None and not self._may_start:
            self.supervisor.pause(inf)

    def after_program(self) -> None:
        super().after_program()
        if not self.has_failed():
            self._reports.send({"exited": True})
            while self.supervisor.cause is None and not self._may_finish:
                self.supervisor.pause(inf)

    def collect_answers(self) -> None:
        """Only a container's are out of the first node's sight."""
        if self.answers.stem != self.answers.own:
            super().collect_answers()

    def save_progress(self, wait: bool = False) -> None:
        if self.has_mustered:
            self.report()
            self._reports.send({"receipt": self.receipt})
            if self.is_spreading():
                self._reports.send({"spreads": True})

    def tick(self) -> float:
        had_word = bool(self._heard)
        while self._heard:
            self._obey(self._heard.popleft())
        soonest = super().tick()
        self._tell_failure()
        return 0 if had_word else soonest

    def _listen(self, words: Iterator[NodeWord]) -> None:
        for word in words:
            self._heard.append(word)
            self.shepherd.events.wake()

    def _obey(self, word: NodeWord) -> None:
        if word["do"] == "start":
            self._may_start = True
        elif word["do"] == "finish":
            self._may_finish = True
        elif word["do"] == "warn":
            self.supervisor.give_warning()
        elif word["do"] == "signal":
            self.supervisor.pass_to_program(word["number"])
        elif word["do"] == "stop":
            self.supervisor.stop(FOR_ANOTHER, "the job was stopped")

    def _tell_failure(self) -> None:
        if not self._has_told_failure and self.has_failed() and self.supervisor.cause != FOR_ANOTHER:
            self._has_told_failure = True
            self._reports.send({"failed": True})

    def _take_signal(self, number: int) -> None:
        if number not in _FOR_CHECKPOINTS:
            self.supervisor.pass_to_program(number)
        elif self.order["node_rank"] == 1 and not self.meeting["once"]:
            self._reports.send({"signal": number})


class _Forwarding:
    """Sends what the program writes to the first node. `streams` are by their pipes."""

    def __init__(self, streams: dict[int, int], to_first: int, speaker: Speaker) -> None:
        self._thread = threading.Thread(target=self._run, args=(streams, to_first, speaker), daemon=True)
        self._ending, self._end = os.pipe()
        self._thread.start()

    def finish(self) -> None:
        """The pipes' end cannot tell, since a service that the program has started may keep them."""
        os.close(self._end)
        self._thread.join()

    def _run(self, streams: dict[int, int], to_first: int, speaker: Speaker) -> None:
        while readable := set(select.select([*streams, self._ending], [], [])[0]) - {self._ending}:
            for pipe in readable:
                wire.send_frames(to_first, speaker, streams[pipe], os.read(pipe, 1 << 16))
