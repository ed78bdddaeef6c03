"""What is the same on every node: the program's variables, and starting and failing together."""

from __future__ import annotations

import json
import os

from gpuce.model.attempt import Order
from gpuce.shepherd.attempt import Shepherd
from gpuce.shepherd.batch import BatchAttempt
from gpuce.shepherd.nodes.spreading import SPREADERS
from gpuce.shepherd.nodes.wire import MeetingPoint
from gpuce.shepherd.steps import Step
from gpuce.system import tree
from gpuce.system.context import CHANGES

# The cause with which a node is stopped for another's sake. No job's receipt keeps it.
FOR_ANOTHER = "other_node"


def meeting_variables(meeting: MeetingPoint, rank: int, processes: int) -> dict[str, str]:
    """torchrun takes each of its options from a variable that begins with `PET_`."""
    nodes, address, port = str(meeting["nodes"]), meeting["address"], meeting["port"]
    variables = {"MASTER_ADDR": address, "PET_NNODES": nodes, "PET_NPROC_PER_NODE": str(processes)}
    if port:
        variables.update(MASTER_PORT=port, PET_MASTER_PORT=port)
    if not meeting["once"]:
        variables.update(NODE_RANK=str(rank), PET_NODE_RANK=str(rank), PET_MASTER_ADDR=address)
    elif port:
        # The tasks of all nodes inherit these, so they must do without a rank.
        variables.update(PET_RDZV_BACKEND="c10d", PET_RDZV_ENDPOINT=f"{meeting['host']}:{port}")
    return variables


class NodeAttempt(BatchAttempt):
    meeting: MeetingPoint

    def __init__(self, shepherd: Shepherd, order: Order) -> None:
        shepherd.node = node_name(order["allocation"]["assignment"]["node_variable"])
        super().__init__(shepherd, order)
        self.has_mustered = False
        self._understudy = os.getppid()

    def muster(self) -> None:
        """Returns once every node is ready for its program, or the attempt has been stopped."""
        raise NotImplementedError

    def disband(self) -> None:
        """Once the program has ended, while the attempt still has its streams."""

    def prepare(self) -> None:
        super().prepare()
        self.find_the_others()
        # The variables that the job names may refer to these.
        self.inherited.update(self._meeting_variables())

    def find_the_others(self) -> None:
        """Sets `meeting`, unless that is known."""

    def bind(self) -> None:
        super().bind()
        if chosen := self.named.get("MASTER_ADDR"):
            self.meeting["address"] = self.meeting["host"] = chosen
        self.meeting["port"] = self.meeting["port"] or self.environment().get("MASTER_PORT")
        ours = {name: value for name, value in self._meeting_variables().items() if name not in self.named}
        # A job that this one submits must not take itself for one of our nodes.
        changes = {name: (self.context["environ"].get(name), None) for name in ours}
        changes = {**json.loads(self.variables[CHANGES] or "{}"), **changes}
        self.variables.update({**ours, CHANGES: json.dumps(changes, separators=(",", ":"))})

    def has_failed(self) -> bool:
        """It is known as soon as the program has exited, whatever that has left running."""
        receipt = self.receipt
        if self.supervisor.cause or receipt.get("cause") or receipt.get("exit_code") or receipt.get("signal"):
            return True
        # The programs of its steps run before the muster, or once there is an exit code.
        return self.has_mustered and "exit_code" not in receipt and self.supervisor.program_has_failed

    def is_spreading(self) -> bool:
        return any(process.program in SPREADERS for process in tree.snapshot(self.supervisor.processes()))

    def tick(self) -> float:
        if os.getppid() != self._understudy:
            self.supervisor.stop("terminated", f"its task on {self.shepherd.node} was killed")
        return super().tick()

    def _meeting_variables(self) -> dict[str, str]:
        spec = self.order["spec"]
        tasks = spec.get("tasks_per_node", 1)
        processes = tasks if tasks > 1 else spec.get("gpus", 1) or 1
        return meeting_variables(self.meeting, self.order.get("node_rank", 0), processes)


class Muster(Step):
    """No program starts until every node's devices have been checked, and so none meets another's on its cards."""

    attempt: NodeAttempt

    def begin(self) -> None:
        self.attempt.muster()
        self.attempt.has_mustered = True

    def end(self) -> None:
        self.attempt.disband()


def node_name(variable: str | None) -> str:
    """The scheduler's, by which its devices are listed."""
    return os.environ.get(variable or "") or os.uname().nodename
