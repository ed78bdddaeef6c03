"""The first of a job's nodes, which leads the others."""

from __future__ import annotations

import copy
import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Literal, NoReturn

from gpuce.model.attempt import DeviceUse, Order, Receipt
from gpuce.shepherd import files
from gpuce.shepherd.allocation import is_the_schedulers
from gpuce.shepherd.attempt import Shepherd
from gpuce.shepherd.batch import BatchAttempt
from gpuce.shepherd.nodes import merging
from gpuce.shepherd.nodes.crew import Crew
from gpuce.shepherd.nodes.member import FOR_ANOTHER, NodeAttempt, node_name
from gpuce.shepherd.nodes.spreading import SPREADERS, spreader_in, spreader_in_text
from gpuce.shepherd.nodes.understudy import Understudy, fork_shepherd
from gpuce.shepherd.nodes.wire import NodeNews, write_all
from gpuce.shepherd.steps import Failure, Step

# A scheduler that has no address to give may give one of these.
_NO_ADDRESS = None, "", "0.0.0.0", "::"
_SPREAD_TWICE = (
    "srun or mpirun ran on several of its nodes, so their tasks may have run several times over; "
    "call it only where $NODE_RANK is 0"
)


def with_understudy(order: Order) -> Callable[[Shepherd, Order], BatchAttempt]:
    """Returns only in the shepherd, a new process, with what makes its attempt."""
    crew = Crew()
    if shepherd := fork_shepherd():
        _stand_by(Understudy(shepherd, order), crew, order)
    return partial(FirstNode, crew=crew)


def _stand_by(understudy: Understudy, crew: Crew, order: Order) -> NoReturn:
    began, path, token = time.time(), order["files"], order["token"]
    crew.leave_to_the_shepherd()
    if (status := understudy.wait()) >= 0:
        os._exit(status)
    crew.listen([None, _log(order["stdout"]), _log(order["stderr"])], understudy.events.wake)
    crew.dismiss("stop")
    understudy.supervisor.end_orphans()
    crew.see_off(understudy.supervisor, order["grace"])
    node = node_name(order["allocation"]["assignment"]["node_variable"])
    with suppress(OSError):
        progress = files.read_progress(path, token)
        if not progress.get("delivering") and files.read_receipt(path, token) is None:
            receipt: Receipt = {
                **progress,
                **understudy.loss(status, node),
                "node": node,
                "started_at": began,
            }
            receipt["seconds"] = time.time() - began
            if "workspace" in order:
                # The daemon brings its files back.
                files.write_progress(path, token, {**receipt, "delivering": True})
            elif files.add_receipt(path, token, {**receipt, "ended_at": time.time()}):
                files.tidy(path)
    os._exit(1)


def _log(path: str | None) -> int | None:
    try:
        return os.open(path, os.O_WRONLY | os.O_APPEND) if path else None
    except OSError:
        return None


class FirstNode(NodeAttempt):
    def __init__(self, shepherd: Shepherd, order: Order, crew: Crew) -> None:
        super().__init__(shepherd, order)
        self._crew = crew
        # Both as they were before this node made them its own.
        self._given, self._script_environ = copy.deepcopy(order), dict(os.environ)
        count = os.environ.get(order["allocation"]["node_launcher"]["count_variable"], "")
        self._others = (int(count) if count.isdecimal() else order["spec"].get("nodes", 1)) - 1
        self._own_devices: list[DeviceUse] | None = None
        self._has_spread = False
        # Another node, if that failed before this one.
        self._blamed: NodeNews | None = None
        self.supervisor.on_warning = lambda: crew.tell({"do": "warn"})
        self.supervisor.on_signal = self._signal_all

    def find_the_others(self) -> None:
        address = host = "127.0.0.1"
        if self._others:
            self._crew.launch(self.order["allocation"], self._others, self._script_environ)
            self._crew.listen(self.streams, self.shepherd.events.wake)
            if not self._await_all("name"):
                raise Failure(self.supervisor.cause or "", self.supervisor.message or "")
            # A node's name need not resolve, so the address from which the others were started is better.
            host, seen = os.uname().nodename, self._crew.nodes[1]["address"]
            address = host if seen in _NO_ADDRESS else str(seen)
        once = self._starts_only_here()
        self.meeting = {
            "nodes": self._others + 1,
            "address": address,
            "host": host,
            "port": None,
            "once": once,
        }

    def brief(self) -> None:
        (named, variables), outer = self._as_bound, self.order["allocation"]["outer"]
        self._crew.tell(
            {
                "do": "prepare",
                "order": {**self._given, "command": self.command, "cwd": self.cwd},
                "meeting": self.meeting,
                "deadline": self.deadline,
                "scheduler": {
                    name: value
                    for name, value in self._script_environ.items()
                    if is_the_schedulers(name, outer)
                },
                "folders": self.folders,
                "named": dict(self.named.items() - named),
                "variables": dict(self.variables.items() - variables),
            }
        )

    def bind(self) -> None:
        super().bind()
        self._own_devices = self.receipt["devices"]
        self._as_bound = set(self.named.items()), set(self.variables.items())

    def announce_start(self) -> None:
        """Not before the muster, since the daemon keeps the first list of devices that it sees."""

    def muster(self) -> None:
        if self._await_all("ready"):
            self.has_mustered = True
            super().announce_start()
            self._crew.tell({"do": "start"})

    def save_progress(self, wait: bool = False) -> None:
        if self.has_mustered:
            super().save_progress(wait)

    def after_program(self) -> None:
        if not self.has_failed():
            self._await_all("exited")
        super().after_program()

    def disband(self) -> None:
        """Waits for the other nodes' ends, and takes the ending of the one that failed first. It may be repeated."""
        failed = self.has_failed()
        self._crew.dismiss("stop" if failed else "finish")
        self._crew.see_off(self.supervisor, self.order["grace"])
        self._heed_the_others()
        self.receipt.update({**merging.answers_of(self._reports()), **self.receipt})
        if self._blamed is not None:
            self.receipt.update(merging.ending_of(self._blamed))
            self.supervisor.cause = self.receipt["cause"]
        elif failed and self._others and not self.receipt.get("cause"):
            self.receipt["failed_on"] = self.shepherd.node

    def idle_elsewhere(self) -> float:
        return self._crew.idle_seconds()

    def report(self) -> None:
        self.receipt.pop("host_memory_bytes", None)
        self.receipt.pop("devices", None)
        if self._own_devices is not None:
            self.receipt["devices"] = self._own_devices
        super().report()
        own, others = self.receipt.copy(), self._reports()
        self.receipt.update(merging.use_of_all(own, others, self.order["spec"]))
        for warning in merging.warnings_of(others):
            self.warn(warning)
        self._has_spread |= self.is_spreading()
        if self._has_spread + self._crew.count("spreads") > 1:
            self.warn(_SPREAD_TWICE, aloud=True)

    def tick(self) -> float:
        was_stopped = self.supervisor.cause is not None
        self._heed_the_others()
        soonest = super().tick()
        if self.has_failed():
            self._crew.dismiss("stop")
        while self._crew.signals:
            self.supervisor.pass_to_program(self._crew.signals.popleft())
        # Whoever waits must see a new cause at once.
        return soonest if was_stopped or self.supervisor.cause is None else 0

    def _signal_all(self, number: int) -> None:
        self._crew.tell({"do": "signal", "number": number})
        self.supervisor.pass_to_program(number)

    def _heed_the_others(self) -> None:
        crew = self._crew
        if self._blamed is not None or self.has_failed():
            return
        if crew.failed is not None:
            self._blamed = crew.failed
            self.supervisor.stop(FOR_ANOTHER, "another node failed")
        elif crew.is_gone and crew.count("exited") < self._others:
            if crew.count("name") < self._others:
                self.supervisor.stop("not_started", f"cannot start on its other nodes: {crew.complaint()}")
            else:
                # The scheduler may know why, as after a preemption, and its word overrules this cause.
                self.supervisor.stop("terminated", f"it lost touch with its other nodes: {crew.complaint()}")

    def _await_all(self, state: Literal["name", "ready", "exited"]) -> bool:
        """False if the attempt was stopped first."""
        while self.supervisor.cause is None and self._crew.count(state) < self._others:
            self.supervisor.pause(1)
        self._heed_the_others()
        return self.supervisor.cause is None

    def _reports(self) -> list[NodeNews]:
        return [self._crew.nodes.get(rank, {}) for rank in range(1, self._others + 1)]

    def _starts_only_here(self) -> bool:
        if script := self.context.get("script"):
            spreader = spreader_in_text(script, None)
        elif line := self.order.get("line"):
            spreader = spreader_in_text(line, self.cwd)
        else:
            spreader = spreader_in(self.command, self.cwd)
        if spreader and self._others and os.path.basename(self.command[0]) not in SPREADERS:
            note = f"gpuce: it starts on the first node only, since it calls {spreader} and does not read $NODE_RANK\n"
            write_all(self.streams[2] or 2, note.encode())
        return spreader is not None


class Briefing(Step):
    """It follows the steps that only the first node has. So those begin before any other node, and end after all."""

    attempt: FirstNode

    def begin(self) -> None:
        self.attempt.brief()

    def end(self) -> None:
        self.attempt.disband()  # The muster may never have begun.
