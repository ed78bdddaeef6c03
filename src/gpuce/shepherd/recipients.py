"""Which of a job's processes get a signal. Pure.

The process that can act on a signal is seldom the one that gpuce started. Above it are wrappers, which would
die of the signal. Beneath it are its workers, without which it cannot save its work.
"""

from __future__ import annotations

from collections.abc import Collection
from signal import SIGILL, SIGINT, SIGSYS, SIGTERM, SIGVTALRM
from typing import NamedTuple

from gpuce.system.snapshot import Process, Snapshot

# These start their next command when one ends.
_RUNNERS = {"make", "gmake", "xargs"}
# These catch a signal only for ends of their own, or to pass it on, and seldom to the right processes.
_FORWARDERS = {
    *("torchrun", "torch.distributed.run", "torch.distributed.launch"),
    *("accelerate", "deepspeed", "deepspeed.launcher.launch"),
    *("mpirun", "mpiexec", "prterun", "timeout", "snakemake"),
    *("uv", "uvx", "micromamba", "mamba", *_RUNNERS),
}


class FirstToStop(NamedTuple):
    # Those that catch SIGTERM. The rest of the job is left alone until they have gone.
    savers: list[Process]
    # Those above them, which must not go on to their next command.
    wrappers: list[Process]
    # Those above them whose end would harm them, and which are paused until they have gone.
    paused: list[Process]


def to_warn(snapshot: Snapshot, number: int) -> list[Process]:
    """The topmost process on each branch that catches the signal."""
    catchers = [process for process in snapshot if _catches(process, number)]
    passed_over = [one for one in snapshot.wrappers(catchers) if _may_only_seem_to_catch(one, number)]
    return snapshot.topmost([process for process in catchers if process not in passed_over])


def first_to_stop(snapshot: Snapshot) -> FirstToStop:
    """With no savers, there is no reason for any process to wait."""
    savers = snapshot.topmost([one for one in snapshot if _catches(one, SIGTERM) and not one.is_shell])
    above = snapshot.wrappers(savers)
    paused = [one for one in above if _must_wait(one, snapshot)]
    return FirstToStop(savers, [one for one in above if one not in paused and not _forwards(one)], paused)


def last_to_stop(snapshot: Snapshot, signalled: Collection[int], earlier: Collection[int]) -> list[Process]:
    """Once the savers have gone. `earlier` are the processes that the job had when the stop began.

    What a wrapper has started since its SIGTERM is its way of clearing up, and is left to finish.
    """
    return [
        process
        for process in snapshot
        if process.pid not in signalled
        and (process.pid in earlier or not _started_by(snapshot.above(process), signalled, earlier))
    ]


def _started_by(ancestors: list[Process], signalled: Collection[int], earlier: Collection[int]) -> bool:
    return next((one.pid for one in ancestors if one.pid in earlier), None) in signalled


def _must_wait(wrapper: Process, snapshot: Snapshot) -> bool:
    """An EXIT trap may remove what a saver needs, and a launcher may end the rest when its shell dies."""
    if wrapper.is_shell:
        return _has_exit_trap(wrapper) or any(map(_forwards, snapshot.above(wrapper)))
    return wrapper.program in _RUNNERS


def _catches(process: Process, number: int) -> bool:
    # A program that reads its signals from a descriptor blocks them. One that is forking blocks every signal.
    awaited = number in process.blocked and SIGILL not in process.blocked and not process.is_shell
    return (number in process.caught or awaited) and not _forwards(process)


def _may_only_seem_to_catch(process: Process, number: int) -> bool:
    """A shell catches SIGINT for ends of its own."""
    return process.is_shell and (number == SIGINT or _has_exit_trap(process))


def _has_exit_trap(shell: Process) -> bool:
    """With one, bash catches every signal that it then dies of."""
    return {SIGSYS, SIGVTALRM} <= shell.caught


def _forwards(process: Process) -> bool:
    return (process.script or process.program) in _FORWARDERS
