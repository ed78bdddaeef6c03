"""Ids and keys that are unique among all the hosts that share a state folder.

Each is a symbolic link, since that is created exclusively and whole, on NFS too. `ids/N` says
"COUNT INSTANCE": the ids from N on were given to one submission. The next free id is at the chain's end.
`keys/KEY` names the instance that has taken a key, or says why none may.
"""

from __future__ import annotations

import os
import secrets
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress

from gpuce.home import Home

# In place of an instance, for the key of a batch from another queue: it has been given up, or its jobs purged.
GIVEN_UP, PURGED = "+given-up", "+purged"


def folder_name(home: Home) -> str:
    """It is random, and tells this state folder from all others."""
    if not os.path.islink(path := f"{home.root}/name"):
        with suppress(FileExistsError):
            os.symlink(secrets.token_hex(8), path)
    return os.readlink(path)


def take_ids(home: Home, start: int, count: int) -> int:
    """The first of `count` new ids. `start` is any id at which a link of the chain begins."""
    os.makedirs(f"{home.root}/ids", exist_ok=True)
    while True:
        try:
            os.symlink(f"{count} {home.instance}", f"{home.root}/ids/{start}")
            return start
        except FileExistsError:
            start += int(os.readlink(f"{home.root}/ids/{start}").split()[0])


def given_out(home: Home, start: int) -> Iterator[tuple[range, str]]:
    """The ids of each submission from `start` on, and the instance that it was made on."""
    with suppress(FileNotFoundError):
        while True:
            count, instance = os.readlink(f"{home.root}/ids/{start}").split(" ", 1)
            yield range(start, start + int(count)), instance
            start += int(count)


def was_given_out(home: Home, job_id: int, start: int) -> bool:
    """`start` is any id at which a link of the chain begins."""
    return job_id > 0 and (job_id < start or any(job_id in ids for ids, _ in given_out(home, start)))


def origins(home: Home, ranges: Sequence[range]) -> set[str]:
    """The instances on which any of these ids were given out."""
    try:
        starts = sorted(map(int, os.listdir(f"{home.root}/ids")))
    except FileNotFoundError:
        return set()
    links = {
        start
        for ids in ranges
        for start in starts[max(bisect_right(starts, ids.start) - 1, 0) : bisect_left(starts, ids.stop)]
    }
    return {os.readlink(f"{home.root}/ids/{start}").split(" ", 1)[1] for start in links}


def has_folder(home: Home, job_id: int) -> bool:
    """Whether any job of its submission is still kept, on whatever host."""
    first_id = max(
        (start for start in map(int, os.listdir(f"{home.root}/ids")) if start <= job_id), default=0
    )
    return os.path.isdir(home.submission_folder(first_id))


def take_key(home: Home, key: str) -> str:
    """The instance that has this key, which is ours unless another had it first."""
    os.makedirs(f"{home.root}/keys", exist_ok=True)
    with suppress(FileExistsError):
        os.symlink(home.instance, f"{home.root}/keys/{key}")
    return os.readlink(f"{home.root}/keys/{key}")


def holder(home: Home, key: str) -> str | None:
    with suppress(FileNotFoundError):
        return os.readlink(f"{home.root}/keys/{key}")
    return None


def foreign_holder(home: Home, key: str) -> str | None:
    """The instance that has this key, if that is another than ours."""
    instance = holder(home, key)
    return None if instance is None or instance in (GIVEN_UP, PURGED) or home.is_own(instance) else instance


def move_key(home: Home, key: str) -> None:
    """To this instance, if a user gave it."""
    if holder(home, key) not in (None, GIVEN_UP, PURGED):
        _replace(home, key, home.instance)


def close_key(home: Home, key: str, why: str) -> None:
    """For good, unless another instance has it."""
    if home.is_own(take_key(home, key)):
        _replace(home, key, why)


def release_key(home: Home, key: str) -> None:
    if (instance := holder(home, key)) is not None and home.is_own(instance):
        with suppress(FileNotFoundError):
            os.unlink(f"{home.root}/keys/{key}")


def _replace(home: Home, key: str, text: str) -> None:
    path = f"{home.root}/keys/{key}"
    os.symlink(text, draft := f"{path}.{secrets.token_hex(4)}")
    os.rename(draft, path)
