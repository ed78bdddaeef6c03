"""What a scheduler says about itself, so that `--each-node` works on it."""

from __future__ import annotations

from msgspec import Struct


class NodeLauncher(Struct, frozen=True, kw_only=True):
    """How the shepherd in a batch script starts another on each of the job's other nodes."""

    # Shell text that runs `"$@"` once on each of the `$others`, with all that the job has there, and waits.
    # Each task gets the whole of its input, and their lines of up to 1,000 bytes come back whole. If a task fails,
    # it ends the rest. It must leave the job free to start tasks of its own.
    command: str
    # Those of `job_variables` that the command reads. It gets no others.
    reads: tuple[str, ...]
    # The batch script's variable with the number of the job's nodes.
    count_variable: str
    # A task's variables with its number, from 0, and with the address at which it reaches the first node.
    task_variable: str
    address_variable: str | None = None
    # On every node the program has the batch script's `job_variables`, but for those that describe a node.
    # It has these as its task got them, and `rank_variables` are set to its node's rank.
    node_variables: tuple[str, ...] = ()
    rank_variables: tuple[str, ...] = ()
