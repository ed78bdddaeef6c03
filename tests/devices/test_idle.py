import os

import psutil
import pytest

from gpuce.devices.idle import Thresholds, judge
from gpuce.model.device import Process, Reading

GIB = 1 << 30
UNSEEN = 1 << 30  # Above any pid.


@pytest.mark.parametrize(
    ("reading", "state", "reason"),
    [
        (Reading(), "free", None),
        (Reading([], GIB // 2, 0.1, 85), "free", None),
        (Reading([Process(UNSEEN, GIB, computes=False)], GIB), "free", None),
        (Reading([Process(UNSEEN, 3 * GIB, computes=False)], 3 * GIB), "busy", "3G"),
        (Reading([Process(UNSEEN)], 0, 0), "busy", "not visible here"),
        (Reading([Process(UNSEEN + n) for n in range(5)]), "busy", "and 2 more"),
        (Reading([], 30 * GIB), "busy", "30G of memory"),
        (Reading(utilization=0.5), "busy", "50%"),
        (Reading(temperature=86), "unhealthy", "86 C"),
        (Reading(throttle="heat"), "unhealthy", "throttled by heat"),
        (Reading(mode="prohibited"), "unhealthy", "prohibited"),
        (Reading(fault="lost"), "unhealthy", "lost"),
    ],
)
def test_the_verdict(reading, state, reason):
    verdict = judge(reading, Thresholds())
    assert verdict.state == state
    assert reason in verdict.reason if reason else verdict.reason is None


def test_just_after_a_job_only_utilisation_is_excused():
    assert judge(Reading([], 0, 1.0), Thresholds(), just_released=True).state == "free"
    assert judge(Reading([], GIB, 1.0), Thresholds(), just_released=True).state == "busy"


def test_a_process_is_named_with_its_owner_unless_it_is_to_be_ignored():
    me, reading = psutil.Process(), Reading([Process(os.getpid(), GIB)], GIB)
    name = me.name()[:15]
    assert judge(reading, Thresholds()).reason == f"used by {me.username()}'s {name} (pid {me.pid}, 1G)"
    assert judge(reading, Thresholds(ignore_processes=[name])).state == "free"
