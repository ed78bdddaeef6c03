import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuce.model.device import DeviceProcess, Reading
from gpuce.shepherd.gauge import SERIES_POINTS, Gauge


def gauged(*readings, before=None):
    gauge = Gauge(before or Reading(), 1)
    for at, reading in readings:
        gauge.add(at, reading)
    return gauge.report("unread")


def test_readings_are_weighted_by_the_time_that_they_stand_for():
    use = gauged((1, Reading(utilization=1, memory_used=9)), (4, Reading(utilization=0.2, memory_used=5)))
    assert (use["mean_utilization"], use["peak_utilization"], use["peak_memory_bytes"]) == (0.4, 1, 9)
    assert (use["measured_seconds"], use["series"][:4]) == (4, [100, 20, 20, 20])


def test_a_failed_reading_and_a_long_gap_are_unmeasured_and_not_idle():
    busy, idle = Reading(utilization=0.5), Reading(utilization=0)
    use = gauged((1, busy), (2, Reading(fault="lost")), (3, busy), (103, busy))
    assert (use["measured_seconds"], use["mean_utilization"]) == (12, 0.5)
    assert use["series"][:4] == [50, None, 50, None]
    assert gauged((1, busy), (2, idle), (5, idle))["idle_seconds"] == 4
    assert gauged((1, idle), (2, Reading(fault="lost")))["idle_seconds"] is None


def test_energy_comes_from_the_counter_across_a_reload_of_the_driver():
    counters = [(at, Reading(energy_joules=joules)) for at, joules in enumerate([1100, 1300, 20, 70], 1)]
    assert gauged(*counters, before=Reading(energy_joules=1000))["energy_joules"] == 350


def test_energy_comes_from_power_where_there_is_no_counter():
    powers = [(1, Reading(power_watts=300)), (3, Reading(power_watts=300))]
    assert gauged(*powers, before=Reading(power_watts=100))["energy_joules"] == 200 + 600


def test_the_reading_after_the_end_gives_only_energy():
    gauge = Gauge(Reading(energy_joules=0), 1)
    gauge.add(1, Reading(utilization=0.8, energy_joules=100))
    gauge.finish(1.5, Reading(utilization=0, energy_joules=150))
    use = gauge.report("")
    assert (use["measured_seconds"], use["mean_utilization"], use["energy_joules"]) == (1.5, 0.8, 150)


@pytest.mark.parametrize("after", [None, Reading(fault="it does not answer")])
def test_the_last_power_stands_for_an_end_that_was_not_read(after):
    gauge = Gauge(Reading(power_watts=100), 1)
    gauge.add(1, Reading(utilization=0.8, power_watts=100))
    gauge.finish(3, after)
    assert gauge.report("")["energy_joules"] == 300
    unread = Gauge(Reading(power_watts=100), 1)
    unread.finish(3, after)
    assert unread.report("")["energy_joules"] is None


def test_what_cannot_be_read_is_null_with_a_reason():
    assert set(gauged()["unknown"].values()) == {"unread"}
    assert gauged((1, Reading(fault="lost")))["unknown"]["energy_joules"] == "lost"
    unified = gauged((1, Reading(utilization=0.5, processes=[DeviceProcess(7, None)])))
    assert unified["peak_memory_bytes"] is None
    assert set(unified["unknown"]) == {"peak_memory_bytes", "energy_joules"}
    assert gauged((1, Reading(processes=[DeviceProcess(7, 99)])))["peak_memory_bytes"] == 99


@pytest.mark.parametrize(
    ("loads", "ours", "expected"),
    [
        ({1: 0.6, 2: 0.3}, {2}, (0.3, 20)),
        ({1: 0.6}, set(), (0, 0)),
        (None, {2}, (None, 20)),
        ({}, None, (None, None)),
    ],
)
def test_on_a_shared_card_only_the_jobs_processes_count(loads, ours, expected):
    gauge = Gauge(Reading(energy_joules=0), 1)
    card = Reading([DeviceProcess(1, 70), DeviceProcess(2, 20)], 90, 0.9, energy_joules=500)
    gauge.add_shared(1, card, loads, ours)
    use = gauge.report("")
    assert (use["mean_utilization"], use["peak_memory_bytes"]) == expected
    assert use["energy_joules"] is None and "shared" in use["unknown"]["energy_joules"]


@given(st.lists(st.tuples(st.floats(0.01, 10), st.floats(0, 1)), min_size=1, max_size=40), st.integers(1, 50))
def test_the_series_stays_bounded_and_loses_nothing(steps, repeats):
    gauge, at, used = Gauge(Reading(), 0.05), 0, 0
    for seconds, utilization in steps * repeats:
        at, used = at + seconds, used + seconds * utilization
        gauge.add(at, Reading(utilization=utilization))
    use = gauge.report("")
    assert len(use["series"]) <= SERIES_POINTS
    assert use["measured_seconds"] == pytest.approx(at, abs=0.002)
    assert use["mean_utilization"] == pytest.approx(used / at, abs=0.0002)


@pytest.mark.parametrize(
    ("loads", "utilization"),
    [({7: 0.4, 8: 0.5}, 0.4), ({8: 0.99}, 0), ({3999999: 0.99}, None), ({}, None)],
    ids=["its own", "a colleague's", "under the host's pid", "nobody's"],
)
def test_load_that_cannot_be_attributed_is_unknown(loads, utilization):
    gauge = Gauge(Reading(), 1)
    gauge.add_shared(1, Reading([DeviceProcess(7, 1), DeviceProcess(8, 1)], 2, 0.99), loads, {7})
    assert gauge.report("")["mean_utilization"] == utilization
    assert bool(gauge.idle_seconds) == (utilization == 0)


@pytest.mark.parametrize(("unattributed", "figure"), [(1, 0), (3, None)])
def test_the_zeros_before_a_program_opens_the_card_do_not_stand_for_the_rest(unattributed, figure):
    gauge = Gauge(Reading(), 1)
    for at in 1, 2:
        gauge.add_shared(at, Reading([], 0, 0), {}, set())
    for at in range(3, 3 + unattributed):
        gauge.add_shared(at, Reading([DeviceProcess(3999999, 5)], 5, 0.99), {3999999: 0.99}, None)
    use = gauge.report("")
    assert use["mean_utilization"] == use["peak_utilization"] == use["peak_memory_bytes"] == figure
    assert use["measured_seconds"] == (0 if figure is None else 2)
    assert ("PID namespace" in use["unknown"].get("mean_utilization", "")) == (figure is None)
