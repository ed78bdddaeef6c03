"""Dealing a submission's jobs among several targets. Pure."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

# A large sweep is dealt in about so many hands.
_HANDS = 1000


class Capacity(NamedTuple):
    """Of one target, in jobs like the ones that are being dealt."""

    # How many could start now, how many more once our own have ended, and how many if all its cards were free.
    free: int = 0
    ours: int = 0
    total: int = 0
    # Our jobs that wait there already.
    waiting: int = 0

    @property
    def spare(self) -> int:
        return max(self.free - self.waiting, 0)


def deal(count: int, capacities: Mapping[str, Capacity]) -> Counter[str]:
    """Free cards are filled first, in the targets' order. The rest are to wait about equally long everywhere."""
    dealt: Counter[str] = Counter()
    for target, capacity in capacities.items():
        dealt[target] = min(capacity.spare, count - dealt.total())
    weights = _weights(capacities)

    def wait_of_one_more(target: str) -> float:
        capacity = capacities[target]
        return (capacity.waiting + dealt[target] - capacity.free + 1) / weights[target]

    while left := count - dealt.total():
        dealt[min(weights, key=wait_of_one_more)] += min(max(count // _HANDS, 1), left)
    return +dealt


def _weights(capacities: Mapping[str, Capacity]) -> dict[str, int]:
    """Cards that others hold may stay theirs for weeks, so they count only if there are no others."""
    within_reach = {target: one.free + one.ours for target, one in capacities.items() if one.free + one.ours}
    in_all = {target: one.total for target, one in capacities.items() if one.total}
    return within_reach or in_all or dict.fromkeys(capacities, 1)
