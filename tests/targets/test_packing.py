"""The parts of packing that need no scheduler."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpuce.model.allocation import Allocation, Contents
from gpuce.model.job import JobSpec, Principal, StoredJob, Submission
from gpuce.model.states import State
from gpuce.shepherd import files, packfolder
from gpuce.store import usage
from gpuce.store.accounts.sources import faults_among
from gpuce.targets.batch.packing import Setbacks, ending_inside, surplus

SWEEP = Submission(
    id=1, count=9, sweep=True, owner=Principal(0), spec=JobSpec(gpus=2, pack=3), submitted_at=0, tag="t"
)
START = 1_700_000_000.0


def allocation(serial=1, **fields):
    made = Allocation.after(serial, SWEEP, 3600)
    for name, value in fields.items():
        setattr(made, name, value)
    return made


def add_batch(folder, tag, jobs, is_last=True):
    (folder / tag).mkdir()
    orders = ({"job": job, "token": f"t.{job}.1", "files": f"{folder}/{job}.1"} for job in jobs)
    (folder / tag / "orders").write_text("".join(json.dumps(order) + "\n" for order in orders))
    packfolder.add_batch(f"{folder}/pack", jobs[0], tag, is_last)


def take_all(folder):
    """The jobs that one taker wins, and how many it tries in vain."""
    waiting, won, lost = packfolder.WaitingOrders(f"{folder}/pack"), [], 0
    while order := waiting.first():
        if files.take(order["files"], files.Taker("node", os.getpid(), "token", allocation=1)):
            won.append(order["job"])
        else:
            lost += 1
        waiting.drop_first()
    return won, lost


def test_takers_at_once_take_every_order_once(tmp_path):
    add_batch(tmp_path, "second", range(300, 600), is_last=False)
    add_batch(tmp_path, "first", range(1, 300))
    files.void(f"{tmp_path}/7.1")
    with ThreadPoolExecutor(8) as pool:
        shares = [won for won, _ in pool.map(take_all, [tmp_path] * 8)]
    assert sorted(job for share in shares for job in share) == [job for job in range(1, 600) if job != 7]
    assert all(share == sorted(share) for share in shares)
    assert os.listdir(tmp_path / "pack") == []


def test_a_late_taker_starts_where_the_others_are(tmp_path):
    add_batch(tmp_path, "batch", range(1, 101))
    early = packfolder.WaitingOrders(f"{tmp_path}/pack")
    for _ in range(90):
        files.void(early.first()["files"])
        early.drop_first()
    assert take_all(tmp_path) == (list(range(91, 101)), 0)


def charged(seconds, *receipts):
    contents, job = Contents(), StoredJob(id=1, submission=SWEEP, name="")
    for receipt in receipts:
        contents = usage.with_attempt(contents, job, {"started_at": START, **receipt})
    whole = {"started_at": START, "seconds": seconds, "devices": [{"model": "A"}] * 2}
    (run,) = usage.from_rows(
        usage.rows_of(allocation(contents=contents, native_id="5"), "hpc", "slurm", whole)
    )
    # A store has no column for the offset, which comes first.
    return run._replace(utc_offset=None, verified=run.utc_offset, jobs=run.verified, idle_part=run.jobs)


def test_an_allocation_has_its_jobs_readings_and_the_rest_is_idle():
    device = {"measured_seconds": 30, "mean_utilization": 0.5, "energy_joules": 100}
    run = charged(100, {"seconds": 30, "devices": [device] * 2, "cpu_seconds": 7}, {"seconds": 45})
    (held,) = run.holdings
    assert (run.native_id, run.jobs, run.idle_part, run.cpu_seconds) == ("5", 2, 0.25, 7)
    assert (held.devices, held.measured_seconds, held.used_seconds, held.energy_joules) == (2, 110, 30, 200)


@pytest.mark.parametrize("seconds", [0, 10])
def test_no_receipt_makes_an_allocations_record_impossible(seconds):
    device = {"measured_seconds": 1e9, "mean_utilization": 1, "energy_joules": 1e15}
    run = charged(seconds, {"seconds": 5, "devices": [device] * 99, "cpu_seconds": 1e15}, {"seconds": 1e9})
    assert run.ended_at - run.started_at == seconds and run.idle_part == 0 and faults_among([run]) == []


def test_the_job_of_a_dead_allocation_has_its_cause_or_else_is_lost():
    progress, stopped = {"started_at": START}, {"ended_at": START, "cause": "terminated"}
    preempted = {"cause": "preempted", "message": "hpc preempted it"}
    assert {ending_inside(own, preempted, "hpc")["cause"] for own in (progress, stopped)} == {"preempted"}
    assert ending_inside(stopped, {"exit_code": 0}, "hpc") == stopped
    assert ending_inside(progress, {"signal": 9}, "hpc")["cause"] == "lost"


def test_only_repeated_faults_give_a_pack_up():
    broken = allocation(receipt={"cause": "not_started"}, reason="no Python")
    cancelled = allocation(receipt={"cause": "cancelled"})

    def after(*tries):
        setbacks = Setbacks()
        for one, batch in tries:
            setbacks = setbacks.after(one, batch, 0, was_stopped=False)
        return setbacks

    assert not after(*[(broken, "a")] * 8).is_hopeless and after(*[(cancelled, "a")] * 8).pause_ends == 0
    assert after(*((broken, batch) for batch in "abc")).fault == {
        "cause": "not_started",
        "message": "no Python",
    }
    assert after(*((broken, batch) for batch in "abc")).is_hopeless
    interrupted = after(*((cancelled, batch) for batch in range(50)))
    assert not interrupted.is_hopeless and interrupted.pause_ends == 300


def test_the_allocations_that_would_start_last_are_the_surplus():
    first, second, running = allocation(1), allocation(2), allocation(3, state=State.RUNNING)
    assert surplus([first, second, running], 2) == [second]


def test_a_target_that_cannot_pack_refuses_it_and_one_job_is_not_packed(gpuce):
    sweep = "submit", "--gpus", "0", "--param", "n=1,2"
    assert "cannot honour --pack" in gpuce.refusal(*sweep, "--pack", "2", "echo", "{n}")
    assert "needs --pack" in gpuce.refusal(*sweep, "--pack-time", "1h", "echo", "{n}")
    assert gpuce.output(gpuce.submit("--gpus", "0", "--pack", "2", "echo", "alone")) == "alone\n"
