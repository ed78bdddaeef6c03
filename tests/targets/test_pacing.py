from math import inf
from types import SimpleNamespace

import pytest

from gpuce.targets.batch import pacing

SWEEP, SINGLE, ANOTHER_USERS = (
    SimpleNamespace(id=number, pool=cluster) for number, cluster in enumerate("aab")
)


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(pacing, "time", clock)
    return clock


def test_one_users_trouble_holds_up_no_other(clock):
    pace = pacing.Pacing()
    for _ in range(3):
        pace.unreachable(SWEEP, "over quota")
    clock.now = 3
    assert [pace.room(one) for one in (SWEEP, SINGLE, ANOTHER_USERS)] == [0, 0, inf]
    assert (pace.why(SINGLE), pace.why(ANOTHER_USERS)) == (("unreachable", "over quota"), None)
    clock.now = 4
    assert pace.room(SWEEP) == inf
    pace.accepted(SWEEP, 1)
    assert pace.why(SWEEP) is None


def test_offers_to_a_full_scheduler_shrink_pause_and_grow(clock):
    pace = pacing.Pacing()
    pace.full(SWEEP, 1000, "too many", 30)
    assert (pace.room(SWEEP), pace.room(SINGLE)) == (500, inf)
    pace.full(SWEEP, 1, "too many", 30)
    assert pace.room(SWEEP) == 0
    clock.now = 30
    assert pace.room(SWEEP) == 1
    pace.accepted(SWEEP, 1)
    assert (pace.room(SWEEP), pace.why(SWEEP)) == (2, None)
