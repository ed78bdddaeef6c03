import os

import psutil
import pytest

from gpuce.devices.idle import Thresholds, judge
from gpuce.model.device import DESKTOP, DRIVER, KERNEL, WINDOWS, DeviceProcess, Reading, Verdict

MIB, GIB = 1 << 20, 1 << 30
UNSEEN = 1 << 30  # Above any pid.
XORG = DeviceProcess(UNSEEN, 300 * MIB, computes=False, draws=True)
BROWSER = DeviceProcess(UNSEEN + 1, 155 * MIB, computes=True, draws=True)
SIMULATOR = BROWSER._replace(memory_bytes=6 * GIB)
TRAINER = DeviceProcess(UNSEEN + 2, 155 * MIB)


@pytest.mark.parametrize(
    "reading",
    [
        Reading(),
        Reading([], GIB // 2, 0.1, 85),
        Reading([XORG._replace(memory_bytes=GIB)], GIB),
        Reading([BROWSER], 170 * MIB, 0),
        Reading([XORG, BROWSER], 470 * MIB, 0.5),
        Reading([], 2 * MIB, 1.0, context_bytes=32 * MIB),
        Reading([], 2900 * MIB, 0.25, background=WINDOWS),
        Reading([], 3000 * MIB, 0, background=KERNEL),
        Reading([], 1600 * MIB, 0.25, background=DESKTOP),
        Reading([], 869 * MIB, 0, background=DRIVER),
        Reading([], 0, warning="a row will be remapped", failed=["a call failed"]),
    ],
)
def test_a_card_that_nobody_works_on_is_free(reading):
    assert judge(reading, Thresholds()) == Verdict("free")


@pytest.mark.parametrize(
    ("reading", "cause", "setting"),
    [
        (Reading([XORG._replace(memory_bytes=3 * GIB)], 3 * GIB), "3G", "max_display_memory"),
        (Reading([XORG, SIMULATOR], 6 * GIB), "6G", "max_display_memory"),
        (Reading([BROWSER], 170 * MIB, 0.51), "51%", "max_display_utilization"),
        (Reading([XORG], 30 * GIB), "not listed", "max_memory"),
        (Reading([], 3000 * MIB), "2.9G of memory", "max_memory"),
        (Reading([], 1500 * MIB, background=DRIVER), "1.5G of memory", "max_memory"),
        (Reading([], 5 * GIB, background=WINDOWS), "5G of memory", "max_system_memory"),
        (Reading([], 5 * GIB, background=KERNEL), "5G of memory", "max_system_memory"),
        (Reading([], 3 * GIB, background=DESKTOP), "3G of memory", "max_display_memory"),
        (Reading([], 2 * GIB, 0.9, background=WINDOWS), "90%", "max_display_utilization"),
        (Reading([], 2 * GIB, 0.25, background=KERNEL), "25%", "max_utilization"),
        (Reading([], 445 * MIB, 0.13, context_bytes=32 * MIB), "13%", "max_utilization"),
        (Reading(utilization=0.5), "50%", "max_utilization"),
        (Reading(temperature=86), "86 C", "max_temperature"),
    ],
)
def test_the_setting_that_a_reason_names_lifts_it(reading, cause, setting):
    state, reason, _ = judge(reading, Thresholds())
    assert state == ("unhealthy" if reading.temperature else "busy")
    assert cause in reason and reason.endswith(f"raise idle.{setting}")
    assert judge(reading, Thresholds(**{setting: 1 << 40})).state == "free"


@pytest.mark.parametrize(
    ("reading", "state", "reason"),
    [
        (Reading([DeviceProcess(UNSEEN)], 0, 0), "busy", "not visible here"),
        (
            Reading([XORG, BROWSER, TRAINER], 610 * MIB, 0),
            "busy",
            f"(pid {TRAINER.pid}, 155M); wait for its end",
        ),
        (Reading([TRAINER], GIB, 0, background=WINDOWS), "busy", "idle.ignore_processes"),
        (Reading([DeviceProcess(UNSEEN + n) for n in range(5)]), "busy", "and 2 more"),
        (Reading(throttle="heat"), "unhealthy", "throttled by heat; check its cooling"),
        (Reading(mode="prohibited"), "unhealthy", "nvidia-smi -c DEFAULT"),
        (Reading(fault="lost"), "unhealthy", "lost"),
    ],
)
def test_a_card_in_use_or_at_fault_is_not_free(reading, state, reason):
    verdict = judge(reading, Thresholds())
    assert verdict.state == state and reason in verdict.reason


def test_just_after_a_job_only_utilisation_is_excused():
    assert judge(Reading([], GIB // 4, 1.0), Thresholds()).state == "busy"
    assert judge(Reading([], GIB // 4, 1.0), Thresholds(), just_released=True).state == "free"
    assert judge(Reading([], GIB, 1.0), Thresholds(), just_released=True).state == "busy"


def test_a_process_is_named_with_its_owner_unless_it_is_to_be_ignored():
    me, reading = psutil.Process(), Reading([DeviceProcess(os.getpid(), GIB)], GIB)
    name = me.name()[:15]
    assert f"used by {me.username()}'s {name} (pid {me.pid}, 1G);" in judge(reading, Thresholds()).reason
    ignoring = Thresholds(ignore_processes=[name])
    states = [judge(reading._replace(utilization=load), ignoring).state for load in (0, 0.25, 0.9)]
    assert states == ["free", "free", "busy"]
