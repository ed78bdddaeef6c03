"""task-spooler as a gpuce target. A slot stands for a GPU, and the shepherd picks idle cards."""

import os
import re
from collections.abc import Sequence

from gpuce.targets.batch import Batch, Card, Handover, Node, Scheduler, Shell, Status, Unreadable

STATES = {"queued": "waiting", "allocating": "waiting", "running": "running", "finished": "ended"}


class TaskSpooler(Scheduler):
    # The shepherd keeps to a time limit by itself. Any other option is refused for us.
    expresses = frozenset({"gpus", "time"})
    programs = ("tsp",)
    site_variables = ("TS_SOCKET",)

    def inventory(self, shell: Shell) -> list[Node]:
        slots = int(shell("tsp", "-S"))
        used = sum(int(n) for n in re.findall(r"\[run=(\d+)/", shell("tsp", "-l")))
        cards = [Card(state="allocated" if slot < used else "free") for slot in range(slots)]
        return [Node(name=os.uname().nodename, cards=cards)]

    def render(self, batch: Batch) -> Handover:
        slots = str(max(batch.spec.gpus, 1))
        return Handover(
            batch.script([]), ["tsp", "-N", slots, "-L", batch.name, "sh", "-c", "exec ./script >log.1 2>&1"]
        )

    def parse_ids(self, reply: str, size: int) -> list[str]:
        return [str(int(reply))]

    def find(self, shell: Shell, name: str, size: int) -> list[str] | None:
        return [row[0] for row in listing(shell) if f"[{name}]" in row[2]] or None

    def status(self, shell: Shell, ids: Sequence[str]) -> dict[str, Status]:
        return {
            job: Status(STATES.get(state, "unknown"), state, label=rest)
            for job, state, rest in listing(shell)
        }

    def control(self, shell: Shell, verb: str, ids: Sequence[str]) -> None:
        for job, state, _ in listing(shell):
            if job in ids and state != "finished":
                # It may have ended meanwhile, which is no error.
                shell.run(["tsp", "-k" if state == "running" else "-r", job], ok=None)


def listing(shell: Shell) -> list[list[str]]:
    """Each job's id, its state, and the rest of its row."""
    header, *rows = shell("tsp", "-l").splitlines()
    if not header.startswith("ID "):
        raise Unreadable(f"tsp printed {header!r}")
    return [row.split(None, 2) for row in rows]
