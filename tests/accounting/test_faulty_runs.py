"""No run, whatever it holds, spoils another's record or a report."""

import json
import sqlite3
from contextlib import closing
from math import inf

import pytest

from gpuce.model.usage import HeldDevices
from gpuce.store.accounts.faults import UNREPORTABLE
from tests.support.apel import send

AT = 1736935200.0


def held(**fields):
    return {"holdings": (HeldDevices("A100", 1), HeldDevices(**{"model": "T4", "devices": 1, **fields}))}


SPOIL_REPORTS = [
    *({"ended_at": value} for value in (inf, 1e300, 3e10, AT - 1, -inf, "soon")),
    *({"started_at": value} for value in (0, -1e300, AT - 2e8, "long ago")),
    *(held(devices=value) for value in (-1, 1e308, inf, "many")),
    *(held(measured_seconds=value) for value in (-5, 1e12, "x")),
    *(held(used_seconds=value) for value in (-5, 1e12)),
    *(held(energy_joules=value) for value in (-1, 1e30, inf, "x")),
]
SPOIL_RECORDS = [
    *({"cpu_seconds": value} for value in (1e12, 2e9, -1, inf, "x")),
    *({"host_memory_bytes": value} for value in (-1024, 1e30, "x")),
    *({name: value} for name in ("cpus", "nodes") for value in (-1, 2**40, "x")),
]


def store(accounts, place, faults):
    """Each under its own id, and all in the same groups as two sound runs."""
    bad = [accounts.run(f"bad{n}", user="alice", **fields) for n, fields in enumerate(faults)]
    getattr(accounts, place)(accounts.run(1, cpu_seconds=10), *bad, accounts.run(2, cpu_seconds=20))
    return {run.native_id for run in bad}


@pytest.mark.parametrize("place", ["own", "imported"])
def test_faulty_runs_are_held_back_and_named_each_time_and_the_others_are_stored(
    accounts, deliver, server, place
):
    bad = store(accounts, place, SPOIL_REPORTS + SPOIL_RECORDS)
    for _ in range(2):
        outcome = deliver("--records=jobs,summaries,sync,accelerators")
        assert {run["id"] for run in outcome["held_back"]} == bad
        assert "job bad0 of alice on slurm is held back" in outcome["warnings"][0]
    json.dumps(outcome, allow_nan=False)
    assert server.rows("jobs", "LocalJobId") == [("1",), ("2",)]
    assert server.used("NumberOfJobs", "WallDuration", "CpuDuration") == [(2, 7200, 30)]
    assert server.rows("sync", "NumberOfJobs") == [(2,)]
    (message,) = map(json.loads, send(accounts.folder / "outgoing/accelerators"))
    assert [one["AssociatedRecord"] for one in message["UsageRecords"]] == ["1", "2"]
    assert {one["run"]["id"] for one in accounts.json("usage", "correct", "--faulty")["runs"]} == bad
    assert "bad0" in accounts("usage", "correct", "--faulty").out


@pytest.mark.parametrize("place", ["own", "imported"])
def test_reports_leave_faulty_runs_out_and_say_so(accounts, place):
    bad = store(accounts, place, SPOIL_REPORTS)
    report = accounts.json("usage", "--by", "day,model")
    assert [(row["day"], row["model"], row["gpu_hours"]) for row in report["rows"]] == [
        ("2025-01-15", "A100", 2)
    ]
    assert report["warnings"][-1].startswith(f"{len(bad) - 1} jobs left out")  # One ended before all time.
    assert "is left out" in accounts("usage", "--html").out


def test_a_huge_name_does_not_widen_everyones_row(accounts):
    accounts.own(accounts.run(1), accounts.run(2, model="x" * 100_000))
    assert max(map(len, accounts("usage", "--by", "model").out.splitlines())) < 400


def test_what_is_too_long_for_apel_is_cut_or_left_out(accounts, deliver, server):
    accounts.own(accounts.run(1, queue="é" * 90, host_memory_bytes=3 << 40, system="x" * 200))
    assert not deliver()["held_back"]
    ((queue, memory),) = server.rows("jobs", "Queue", "MemoryReal")
    assert (len(queue), memory) == (100, None)


def test_true_runs_that_apel_cannot_store_are_named_and_still_summed(accounts, deliver, server):
    large = accounts.run(1, hours=10, cpus=100_000, nodes=1000, cpu_seconds=3e9)
    twin = accounts.run(3, system="local", target="local", user="bob")
    accounts.own(large, accounts.run("None"), accounts.run(3), twin)
    for _ in range(2):
        held_back = deliver()["held_back"]
        assert [(run["id"], run["user"]) for run in held_back] == [
            ("1", "alice"),
            ("None", "alice"),
            ("3", "bob"),
        ]
    assert server.rows("jobs", "LocalJobId", "LocalUserId") == [("3", "alice")]
    assert sorted(server.used("CpuDuration", "NumberOfJobs")) == [(0, 1), (0, 2), (3_000_000_000, 1)]
    accounts("usage", "correct", 3, "--on=local", "--set=ended=2025-01-15T11:00:01Z", "--reason=same key")
    deliver()
    assert server.rows("jobs", "LocalUserId") == [("alice",), ("bob",)]


def test_subjects_that_the_server_cannot_tell_apart_share_a_summary(accounts, deliver, server):
    subjects = "/CN=ann", "/CN=Ann", "x" * 254 + " a", "x" * 254, "none", "NULL"
    accounts.own(*(accounts.run(n, subject=subject) for n, subject in enumerate(subjects)))
    deliver()
    assert server.used("NumberOfJobs") == [(2,)] * 3


@pytest.mark.parametrize("place", ["own", "imported"])
def test_a_report_finds_faulty_runs_by_an_index(accounts, place):
    getattr(accounts, place)(accounts.run(1))
    (path,) = (accounts.folder / "state").rglob("*.db")
    with closing(sqlite3.connect(path)) as table:
        plan = table.execute(f"EXPLAIN QUERY PLAN SELECT rowid - part, model FROM usage WHERE {UNREPORTABLE}")
        assert "usage_unreportable" in str(plan.fetchall())
