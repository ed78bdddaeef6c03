"""An attempt that a host has. Its job's `native_id` is the id there, once the host has stored it."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from typing import TypedDict

from gpuce.api.handover import QueueName
from gpuce.connections.answers import plain
from gpuce.model.ids import merged
from gpuce.targets.target import OpenAttempt


class HostHandle(TypedDict):
    # The queue that it was handed to.
    queue: QueueName
    # Of its batch, and its place in that.
    key: str
    place: int
    # How many attempts the job has had there before this one.
    earlier: int


HandedAttempt = OpenAttempt[HostHandle]


def stored(attempts: Iterable[HandedAttempt]) -> list[HandedAttempt]:
    """Those that are open, and that the host is known to have been given."""
    return [one for one in attempts if one.life and one.job.native_id]


def id_there(attempt: HandedAttempt) -> int:
    """Two attempts may have the same, if they were handed to different queues."""
    return int(attempt.job.native_id or 0)


def by_id_there(attempts: Iterable[HandedAttempt]) -> dict[int, HandedAttempt]:
    return {id_there(one): one for one in sorted(stored(attempts), key=lambda one: not one.job.stale)}


def is_elsewhere(handed_to: QueueName, answering: QueueName) -> bool:
    """Another state folder on the same node has taken the place of the first. On another node, both may be there."""
    return handed_to["folder"] != answering["folder"] and handed_to["node"] != answering["node"]


def other_node(host: str, handed_to: QueueName) -> str:
    node = plain(handed_to["node"], 100)
    return f"it went to {node}, and {host} now leads to a login node with another state folder"


def in_our_ids(text: str, host: str, attempts: dict[int, HandedAttempt]) -> str:
    """A host's words about its jobs, which it knows by other ids."""

    def ours(match: re.Match[str]) -> str:
        attempt = attempts.get(int(match[1]))
        return f"job {attempt.job.id}" if attempt else f"{host}'s {match[0]}"

    return re.sub(r"\bjob ([0-9]{1,18})\b", ours, plain(text))


def among(words: list[str], attempts: dict[int, HandedAttempt]) -> list[HandedAttempt]:
    """Those whose ids are in a host's list of ranges."""
    found = (re.fullmatch(r"([0-9]{1,18})(?:-([0-9]{1,18}))?", word) for word in words)
    ranges = [range(int(match[1]), int(match[2] or match[1]) + 1) for match in found if match]
    return [attempts[there] for ids in merged(ranges) for there in _within(ids, attempts)]


def _within(ids: range, known: Collection[int]) -> Iterable[int]:
    return filter(known.__contains__, ids) if len(ids) < len(known) else filter(ids.__contains__, known)
