"""Which host looks after a batch submission, where several share the state folder.

Its folder has a chain of numbered links, each created exclusively and naming a host. A host adds one before every
hand-over, and another host adds one to take the submission over. So a host that was only stalled finds that the
chain is no longer its own, and hands nothing over a second time.
"""

from __future__ import annotations

import asyncio
import os

from gpuce.home import Home
from gpuce.model.errors import GpuceError
from gpuce.model.job import Submission


class TakenOver(Exception):
    """It ends the daemon. The next one lets go of such submissions before it does anything else."""


async def confirm(home: Home, submission: Submission) -> None:
    """Before a hand-over, and after its attempts are on the disk, where a host that takes over will see them."""
    try:
        if not home.system and not await asyncio.to_thread(take, home, submission.id, home.instance):
            raise TakenOver(f"another host has taken over submission {submission.id}")
    except OSError as error:
        raise GpuceError(f"{error.strerror}: {error.filename}") from None


def take(home: Home, first_id: int, last_keeper: str) -> bool:
    """Adds a link for this host, unless the chain now ends with another than `last_keeper`. It blocks."""
    os.makedirs(_folder(home, first_id), exist_ok=True)
    number, instance = _last(home, first_id)
    if instance not in (None, last_keeper) and not home.is_own(instance or ""):
        return False
    try:
        os.symlink(home.instance, f"{_folder(home, first_id)}/{number + 1}")
    except FileExistsError:
        # It may be our own, since NFS repeats requests.
        return os.readlink(f"{_folder(home, first_id)}/{number + 1}") == home.instance
    return True


def keeper(home: Home, first_id: int) -> str | None:
    """None if nothing has been handed over or taken over. It blocks."""
    return _last(home, first_id)[1]


def _last(home: Home, first_id: int) -> tuple[int, str | None]:
    try:
        number = max(map(int, os.listdir(_folder(home, first_id))))
    except (FileNotFoundError, ValueError):
        return 0, None
    return number, os.readlink(f"{_folder(home, first_id)}/{number}")


def _folder(home: Home, first_id: int) -> str:
    return f"{home.submission_folder(first_id)}/keepers"
