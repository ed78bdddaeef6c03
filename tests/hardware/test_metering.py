"""A receipt says what the job did with its card, alone or beside another job."""

import json
import subprocess

import psutil
import pytest

from tests.hardware.bench import GIB, Load
from tests.support import needs
from tests.support.metered import showing

pytestmark = pytest.mark.slow

# A CUDA context takes memory of its own, which differs from card to card.
CONTEXT_AT_MOST = GIB


def test_a_receipt_agrees_with_what_the_program_did(bench, note):
    before = bench.witness()
    size = before["free"] // 4
    burner = bench.start("burn", size)
    early = bench.witness()
    bench.measure(burner.job, 4)
    late, row = bench.witness(), bench.row()
    bench.measure(burner.job, 0)
    used = bench.finish(burner)
    after = bench.witness()
    note("a burning job's receipt", used)
    assert burner.report["pid"] in late["pids"] and row["state"] == "allocated"
    assert used["unknown"] == {} and bench.gpuce.show(burner.job)["warnings"] == []
    assert size <= used["peak_memory_bytes"] <= size + before["total"] - before["free"] + CONTEXT_AT_MOST
    assert max(filter(None, used["series"])) >= 90
    if before["joules"] is None:
        assert used["energy_joules"] > 0
    else:
        # The job ran through the inner two readings of the counter, and within the outer two.
        least, most = late["joules"] - early["joules"], after["joules"] - before["joules"]
        assert 0 < 0.9 * least <= used["energy_joules"] <= 1.1 * most


def test_the_meter_reads_a_card_that_is_flooded_with_launches(bench, note):
    """Listing a card's processes takes a lock in the driver, so this is where a meter would cost most."""
    for _ in range(2):
        bare = Load(bench.gpuce.folder, "launch", seconds=2)
        note("launches in 2 s, bare", json.loads(bench.gpuce.execute(*bare.command).stdout))
        metered = bench.submit("launch", seconds=2)
        note("launches in 2 s, under gpuce", json.loads(bench.gpuce.output(metered.job)))
    flood = bench.start("launch")
    bench.measure(flood.job, 2)
    used = bench.finish(flood)
    assert used["unknown"] == {} and used["peak_utilization"] > 0


def share(bench, size):
    """Starts a burning job, and then an idle one beside it."""
    options = "--share", "--gpu-mem", f"{(size + CONTEXT_AT_MOST) >> 20}M"
    burner = bench.start("burn", size, *options)
    idler = bench.start("hold", size, *options)
    assert bench.gpuce.show(burner.job)["state"] == "running"
    return idler, burner


def test_jobs_that_share_a_card_are_each_charged_their_own_use(bench, note):
    size = bench.witness()["free"] // 8
    loads = share(bench, size)
    for load in loads:
        bench.measure(load.job, 2)
    idler, burner = map(bench.finish, loads)
    assert idler["unknown"].keys() | burner["unknown"].keys() <= {"energy_joules"}
    note("a context's own memory", f"{(idler['peak_memory_bytes'] - size) >> 20} MiB")
    for used in idler, burner:
        assert size <= used["peak_memory_bytes"] <= size + CONTEXT_AT_MOST
    assert idler["peak_utilization"] <= 0.1 and burner["peak_utilization"] >= 0.5


@pytest.fixture
def pod():
    """A `Driver` prefix that enters a PID namespace."""
    needs.root()
    needs.programs("unshare", "nsenter")
    # Its first process adopts the daemon, and must reap it.
    reaper = "bash", "-c", "sleep infinity & echo; wait"
    command = "unshare", "--pid", "--fork", "--mount-proc", "--kill-child", *reaper
    with subprocess.Popen(command, stdout=subprocess.PIPE) as outer:
        try:
            assert outer.stdout.readline(), "cannot make a PID namespace"
            (first,) = psutil.Process(outer.pid).children()
            yield "nsenter", f"--target={first.pid}", "--pid", "--mount"
        finally:
            outer.kill()


def shows_more_than_its_start(job):
    """Some load has been seen, or else the start, when there is none, has become a small part of the job."""
    return any(
        used["peak_utilization"] or (used["seconds"] > 5 and used["seconds"] > 3 * used["measured_seconds"])
        for used in job["usage"]["devices"]
    )


def test_in_a_pid_namespace_jobs_share_and_load_is_right_or_unknown(pod, make_bench, note):
    bench = make_bench(pod)
    with bench.outsider() as outsider:
        note(f"pid {outsider.report['pid']} of a PID namespace is listed as", bench.witness()["pids"])
    loads = share(bench, bench.witness()["free"] // 8)
    showing(bench.gpuce, loads[1].job, shows_more_than_its_start, "the meter's readings")
    idler, burner = map(bench.finish, loads)
    note("a burning sharer's receipt in a PID namespace", burner)
    assert idler["peak_utilization"] is None or idler["peak_utilization"] <= 0.1
    assert burner["peak_utilization"] is None or burner["peak_utilization"] >= 0.5
