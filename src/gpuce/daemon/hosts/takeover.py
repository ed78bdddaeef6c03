"""Moving a submission from the store of a host that has gone into this one's.

The taker adds a link to the submission's chain of keepers, copies the rows, and then tells the other host. That
host lets go of its rows once it has been told. If it finds a foreign link and has not been told, the taker died
halfway, and it takes the submission back in the same way. So at every moment some store has the jobs.
"""

from __future__ import annotations

import asyncio
import logging
from dataclasses import replace

from gpuce.api.calls import ControlParams
from gpuce.api.types import Changed, unchanged
from gpuce.connections.envelope import DaemonReply
from gpuce.daemon.hosts import messages, presence
from gpuce.daemon.hosts.neighbour import Neighbour
from gpuce.daemon.selection import select
from gpuce.home import Home
from gpuce.model.errors import Refused
from gpuce.model.job import Submission
from gpuce.model.states import UNFINISHED
from gpuce.queue.controls import Control
from gpuce.queue.queue import Queue
from gpuce.store import names
from gpuce.store.jobs import Criteria
from gpuce.store.selection import Selection
from gpuce.store.tallies import EVERY_ID
from gpuce.system.slices import in_slices
from gpuce.targets import keepers

log = logging.getLogger(__name__)


async def take_over(queue: Queue, neighbour: Neighbour, submissions: list[Submission]) -> list[Submission]:
    """Returns those that are now ours."""
    home = queue.site.home
    won = [
        one
        for one in submissions
        if await asyncio.to_thread(_become_keeper, home, one.id, neighbour.instance)
    ]
    # Only now, so that the copy has every hand-over that the other host was still allowed to make.
    if not won or (reader := await neighbour.reader(fresh=True)) is None:
        return []
    unacknowledged = {one.id for one in reader.store.submissions.in_part()}
    won = [one for one in won if reader.store.submissions.exists(one.id) and one.id not in unacknowledged]
    mail = await asyncio.to_thread(messages.read, home, neighbour.instance)
    for submission in won:
        # A cancel that the other host never got to must come before any hand-over.
        with queue.admission.keeping_back(Selection(queue.store, [submission.ids], Criteria())):
            if not queue.store.submissions.exists(submission.id):
                log.info("taking over submission %d from %s", submission.id, neighbour.instance)
                await queue.take_in(submission, reader.store)
            for params in mail.cancels.values():
                await _cancel(queue, params, submission.ids)
        queue.wake_all()
        await queue.durable()
        await asyncio.to_thread(
            _announce,
            home,
            submission.id,
            neighbour.instance,
            queue.store.submissions.key(submission.id).name,
        )
    neighbour.expect_change()
    return won


async def settle_at_start(queue: Queue) -> None:
    """Before any target follows a job: lets go of what was taken over, and takes back what was only half so."""
    home, store = queue.site.home, queue.store
    mail = await asyncio.to_thread(messages.read, home, home.instance)
    for first_id in mail.taken:
        keeper = await asyncio.to_thread(keepers.keeper, home, first_id)
        if store.submissions.exists(first_id) and not (keeper and home.is_own(keeper)):
            async for _ in in_slices(queue.ledger.let_go(store.submissions.get(first_id))):
                pass
            await queue.durable()
        await asyncio.to_thread(messages.forget_taken, home, first_id)
    for submission in store.submissions.in_part():
        # We were the taker, and the other host still has it.
        if submission.id == store.taking_over.get():
            async for _ in in_slices(queue.ledger.let_go(submission)):
                pass
    for first_id in store.tallies.submissions(UNFINISHED):
        if store.submissions.get(first_id).targets != ("local",):
            await asyncio.to_thread(_take_back, home, first_id, store.submissions.key(first_id).name)


async def cancel_as_asked(queue: Queue) -> None:
    """What other hosts asked while we were away. It comes once all attempts are known, and before any new one."""
    home = queue.site.home
    for name, call in (await asyncio.to_thread(messages.read, home, home.instance)).asked.items():
        if call.is_cancel:
            reply: DaemonReply = {"result": await _cancel(queue, call.params, EVERY_ID)}
        else:
            reply = {"error": f"gpuce on {home.instance} has been restarted; try again"}
        await queue.durable()
        await asyncio.to_thread(messages.answer, home, name, reply)


async def _cancel(queue: Queue, params: ControlParams, within: range) -> Changed:
    try:
        asked = await select(queue.store, messages.SENDER, params, looking=False)
    except Refused as error:
        return unchanged(str(error))
    ranges = (range(max(ids.start, within.start), min(ids.stop, within.stop)) for ids in asked.ranges)
    command = Control(queue, "cancel", replace(asked, ranges=list(filter(None, ranges))), params["asked_at"])
    await command.carry_out()
    return {
        "changed": command.changed.words(),
        "count": len(command.changed),
        "problems": command.problems,
        "warnings": [],
    }


def _become_keeper(home: Home, first_id: int, instance: str) -> bool:
    """The last keeper may be a third host, which died while it was taking the submission over."""
    last = keepers.keeper(home, first_id) or instance
    return (home.is_own(last) or presence.is_gone(home, last)) and keepers.take(home, first_id, last)


def _take_back(home: Home, first_id: int, key: str) -> None:
    if (
        (last := keepers.keeper(home, first_id))
        and not home.is_own(last)
        and keepers.take(home, first_id, last)
    ):
        _announce(home, first_id, last, key)


def _announce(home: Home, first_id: int, instance: str, key: str) -> None:
    names.move_key(home, key)
    messages.tell_taken(home, instance, first_id)
