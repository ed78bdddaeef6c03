"""When a scheduler is asked, on a clock that the test moves."""

import asyncio
from itertools import pairwise
from types import SimpleNamespace

import pytest

from gpuce.targets.batch import polling

INTERVAL = 60


@pytest.fixture
def polls(monkeypatch):
    """The seconds at which polls are made in ten minutes. `happen` gets the poller at every second."""

    async def no_answers(*_, **__):
        return []

    async def simulate(happen):
        poller = polling.Poller(SimpleNamespace(settings=SimpleNamespace(poll_interval=INTERVAL)))
        made = []
        for clock.second in range(600):
            happen(poller, clock.second)
            if poller.due:
                made.append(clock.second)
                await poller.poll([])
        return made

    clock = SimpleNamespace(second=0, monotonic=lambda: clock.second)
    monkeypatch.setattr(polling, "time", clock)
    monkeypatch.setattr(polling, "ask", no_answers)
    return lambda happen: asyncio.run(simulate(happen))


def gaps(moments):
    return [later - earlier for earlier, later in pairwise(moments)]


def test_news_at_every_second_gets_one_poll_an_interval(polls):
    assert set(gaps(polls(lambda poller, second: poller.expect_news()))[1:]) == {INTERVAL}


def test_polls_grow_rarer_while_nothing_happens(polls):
    assert gaps(polls(lambda poller, second: None)) == [90, 135, 203]


def test_a_command_buys_one_poll_and_no_more(polls):
    made = polls(lambda poller, second: second == 20 and poller.hurry())
    assert made[:2] == [0, 20]
    assert min(gaps(made[1:])) >= INTERVAL


def test_a_person_who_goes_on_waiting_is_served_less_and_less_often(polls):
    assert gaps(polls(lambda poller, second: poller.hurry()))[:5] == [2, 3, 4, 5, 6]
