"""Tells a program's helpers from the work that it left running when it exited. Pure."""

from __future__ import annotations

from collections.abc import Callable, Collection

from gpuce.system.snapshot import Process, Snapshot, list_names

# Work is what was started this shortly before the program's exit, and is still there this long after it.
LAST_SECONDS = 1.0
PATIENCE_SECONDS = 2.0


def started_last(snapshot: Snapshot, exited: float, sleeps: Collection[tuple[str, ...]]) -> list[Process]:
    """Apart from what an older helper has started, as a loop that watches the cards does all the time.

    If that loop has been killed, its `sleep` has no parent, and is known by its words being among the `sleeps`.
    """
    return [
        process
        for process in snapshot
        if process.words not in sleeps
        and all(one.born >= exited - LAST_SECONDS for one in [process, *snapshot.above(process)])
    ]


def abandoned_work(
    young: list[Process], session: int, on_cards: Callable[[], Collection[int]]
) -> list[Process]:
    """What has left the job's `session` and uses no card is a daemon, such as ssh's master."""
    users = on_cards() if any(process.session != session for process in young) else ()
    return [process for process in young if process.session == session or process.pid in users]


def failure(work: list[Process]) -> str:
    return (
        f"the program exited just after starting {list_names(work)} in the background, so gpuce ended that; "
        "end the script with `wait`, or leave out the `&`"
    )
