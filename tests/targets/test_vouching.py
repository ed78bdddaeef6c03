"""What a shared site takes from a scheduler's word, its own sightings and an owner's claims."""

import pytest

from gpuce.targets.batch import JobSpec, Status
from gpuce.targets.batch.endings import Evidence
from gpuce.targets.batch.vouching import Sightings, as_granted, vouched_ending

FORGED = {"started_at": 5000.0, "ended_at": 5000.0, "seconds": 0, "exit_code": 0, "cpus": 9999}
HONEST = {"started_at": 1015.0, "ended_at": 1065.0, "seconds": 50, "exit_code": 3}
# It waits at 1010, runs at 1020 and at 1060, and is no longer listed at 1070.
LISTINGS = [(1010, Status("waiting")), (1020, Status("running")), (1060, Status("running"))]


def ending(status, receipt, listings=LISTINGS, now=1100, **more):
    seen = Sightings(opened_at=1000, queued_at=1000)
    for at, listed in [*listings, (1070, status)]:
        seen.add(listed, at)
    evidence = Evidence(status=status, receipt=receipt, receipt_came_first=True, **more)
    return vouched_ending(evidence, seen, JobSpec(), "site", True, False, False, now)


@pytest.mark.parametrize(
    "status", [Status("waiting"), Status("running"), Status("unknown"), Status("ended", parked=True)]
)
def test_no_receipt_ends_a_job_that_the_scheduler_still_has(status):
    assert ending(status, FORGED) is None


def test_a_history_that_lags_is_waited_for():
    assert ending(None, HONEST, now=1075) is None
    assert ending(None, HONEST)["exit_code"] == 3


@pytest.mark.parametrize(
    ("receipt", "span"),
    [(HONEST, (1015, 1065)), (FORGED, (1020, 1070)), ({**FORGED, "started_at": 1.0}, (1010, 1060))],
)
def test_sightings_bound_what_no_scheduler_confirms(receipt, span):
    found = ending(None, receipt)
    assert (found["started_at"], found["ended_at"], found["seconds"]) == (*span, span[1] - span[0])
    assert found["cpus"] is None


@pytest.mark.parametrize(
    ("status", "receipt", "expected"),
    [
        (Status("ended", exit_code=1), FORGED, (1, None)),
        (Status("ended", exit_code=1), HONEST, (3, None)),
        (Status("ended", exit_code=0), HONEST, (0, None)),
        (Status("ended", exit_code=1), {**FORGED, "cause": "cancelled"}, (1, None)),
        (Status("ended", cause="timeout"), {**HONEST, "cause": "cancelled"}, (3, "timeout")),
    ],
)
def test_the_outcome_is_the_schedulers_and_a_receipt_only_explains_it(status, receipt, expected):
    found = ending(status, receipt)
    assert (found["exit_code"], found["cause"]) == expected


def test_a_request_may_shrink_only_while_it_waits():
    listings = [(1010, Status("waiting", gpus=8)), (1020, Status("running", gpus=2))]
    assert len(ending(Status("ended", gpus=0), HONEST, listings)["devices"]) == 2


def test_a_record_that_its_owner_has_edited_stays_possible():
    found = ending(Status("ended", started_at=1, ended_at=1e9, gpus=10**9), HONEST)
    assert found["seconds"] < 1000 and len(found["devices"]) == 1024


def test_gpus_that_do_not_divide_among_the_nodes_add_up():
    devices = as_granted({"devices": [{"share": 0.01}]}, 3, JobSpec(nodes=2))
    assert sum(2 * device.get("share", 1) for device in devices) == 3
