"""Which turns a queue takes beside other users' queues. Cards are letters."""

import pytest

from gpuce.model.device import Device, Need
from gpuce.placement.policy import HeldResources, NodeState, Shape, Waiting
from gpuce.placement.waiting import PlaceInLine


def job(gpus, suitable="abcd", number=1):
    return Waiting(number, Shape(Need(gpus), frozenset(suitable)))


def turns(place, jobs, foreign, usable="abcd", own="", rivals=(), now=100):
    devices = [Device("nvidia", index, uuid) for index, uuid in enumerate(usable)]
    node = NodeState(devices, [HeldResources((uuid,)) for uuid in foreign + own], 8, 8)
    return "".join(sorted(place.turns(jobs, node, set(foreign), dict(rivals), now)))


@pytest.mark.parametrize(
    ("jobs", "state", "expected"),
    [
        # It keeps the idle card, and waits for the others, its own queue's too.
        ([job(4)], {"foreign": "ab", "own": "c"}, "abcd"),
        # No other queue is about.
        ([job(4)], {"foreign": "", "own": "c"}, ""),
        # A card that it needs is busy, unhealthy or drained.
        ([job(4)], {"foreign": "ab", "usable": "abc"}, ""),
        ([job(3)], {"foreign": "ab", "usable": "abc"}, "abc"),
        ([job(4), job(2, number=2)], {"foreign": "ab", "usable": "abc"}, "abc"),
        # It waits for something other than cards.
        ([job(2)], {"foreign": "ab"}, ""),
        # An older waiter has the turn on a card that it needs, and a younger one's does not count.
        ([job(4)], {"foreign": "ab", "rivals": {"a": 99}}, ""),
        ([job(3)], {"foreign": "ab", "rivals": {"a": 99}}, "bcd"),
        ([job(4)], {"foreign": "ab", "rivals": {"a": 101}}, "abcd"),
        # A later job waits for other cards, and keeps none idle.
        ([job(1, "a"), job(2, "cd", 2)], {"foreign": "ac"}, "ac"),
    ],
)
def test_the_turns_that_a_queue_takes(jobs, state, expected):
    assert turns(PlaceInLine(), jobs, **state) == expected


def test_it_gives_way_once_after_ten_idle_minutes_and_then_waits_twice_as_long():
    place = PlaceInLine()
    giving_way = [now for now in range(4300) if not turns(place, [job(4)], "a", now=now)]
    assert giving_way == [600, 601, 602, 1803, 1804, 1805, 4206, 4207, 4208]
    assert place.since == 4206


def test_it_never_gives_way_while_no_card_is_idle():
    place = PlaceInLine()
    assert all(turns(place, [job(4)], "abcd", now=now) for now in range(0, 100_000, 100))


def test_a_job_keeps_its_place_through_a_busy_spell_and_the_next_goes_to_the_back():
    place = PlaceInLine()
    turns(place, [job(4)], "a", now=1)
    turns(place, [job(4)], "a", usable="abc", now=2)
    assert turns(place, [job(4)], "a", rivals={"a": 2}, now=3) == "abcd"
    assert turns(place, [job(4, number=2)], "a", rivals={"a": 2}, now=4) == ""
