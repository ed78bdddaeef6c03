"""Several daemons on one state folder: login nodes, workstations and allocations. The scheduler is a stand-in."""

import asyncio
import contextlib
import os
import shlex

import psutil
import pytest

from gpuce.api.calls import job_filter
from gpuce.connections.local import SocketConnection
from gpuce.daemon.access import Caller
from gpuce.daemon.hosts import messages
from gpuce.daemon.hosts.neighbour import Neighbour
from gpuce.daemon.hosts.neighbourhood import Neighbourhood
from gpuce.daemon.settings import SettingsFollower
from gpuce.home import Home
from gpuce.model.errors import Forbidden
from gpuce.model.job import Principal
from gpuce.testing.driver import Driver, eventually
from tests.support import damage, needs
from tests.support.jobs import GATED, alive, gated, host_folder, kill, open_gate, started, starts
from tests.support.queues import on_a_bench
from tests.support.schedulers import pbs

ON_TORQUE = "--on", "torque", "--gpus", 0


@pytest.fixture
def gpuce(make_driver, standin, folder):
    standin.resize(2)
    cluster = pbs.Torque(folder / "cluster")
    driver = make_driver(standin.environ | cluster.install())
    driver.configure('[targets.torque]\npoll_interval = "0.4s"\n')
    yield driver
    driver.close()
    eventually(lambda: not cluster.busy(), "the scheduler's jobs to end")


@pytest.fixture
def login2(gpuce):
    """Its queue begins while the first host's daemon is running, so it is not taken for that host renamed."""
    needs.root()
    needs.programs("unshare")
    other = Driver(gpuce.folder, prefix=["unshare", "--uts", "sh", "-c", 'hostname login2; exec "$@"', "sh"])
    other.environ = gpuce.environ
    gpuce.configure('[targets.torque]\npoll_interval = "0.4s"\n')
    gpuce("ls")
    other("ls")
    with contextlib.closing(other):
        yield other


def crash(gpuce):
    """As when the host loses its power: no shepherd is left to start another daemon."""
    daemon = psutil.Process(gpuce.daemon_pid())
    daemon.suspend()
    kill(*[child for child in daemon.children() if child.name() == "gpuce-shepherd"], daemon)


@contextlib.contextmanager
def unreachable(gpuce):
    qstat = "../cluster/bin/qstat"
    working = (gpuce.folder / qstat).read_text()
    gpuce.write(qstat, "#!/bin/sh\necho cannot connect to server >&2; exit 1\n", 0o755)
    try:
        yield
    finally:
        gpuce.write(qstat, working, 0o755)


def inside(gpuce, *words):
    return "--", *gpuce.program, "submit", *words


def test_every_control_works_from_another_host(gpuce, login2):
    batch, local = gpuce.submit(*ON_TORQUE, *gated(3)), gpuce.submit(*gated())
    later = gpuce.submit(*ON_TORQUE, "--after-any", batch, "--", "echo", "later")
    started(gpuce, local)
    # Its copy of the other host's queue may be a second old.
    hosts = dict.fromkeys([batch, local, later], os.uname().nodename)
    eventually(lambda: {job["id"]: job["host"] for job in login2.json("ls")} == hosts, "all three jobs")
    assert f"local@{os.uname().nodename}" in login2("ls").stdout

    for verb, job, state in [
        ("hold", later, "held"),
        ("suspend", local, "suspended"),
        ("resume", local, "running"),
        ("cancel", local, "cancelled"),
        ("release", later, "waiting"),
    ]:
        login2(verb, job)
        gpuce.reach(job, state)
    assert "cancel it first" in login2.refusal("purge", later)
    open_gate(gpuce)
    login2("retry", local)
    assert (login2.output(later), login2.finish(local)["attempts"]) == ("later\n", 2)
    assert login2.json("why")["id"] == later
    assert [job["id"] for job in login2.json("wait", later, "--state", "succeeded")] == [later]
    login2("purge", f"{batch}-{later}")
    assert gpuce.json("ls", "--all") == login2.json("ls", "--all") == []


def test_another_host_knows_a_job_as_soon_as_it_has_its_id(gpuce, login2):
    for _ in range(3):
        assert login2.show(gpuce.submit("--", "true"))["host"] == os.uname().nodename


@pytest.mark.parametrize("ending", [crash, lambda gpuce: gpuce("daemon", "stop")], ids=["crashed", "stopped"])
def test_a_host_takes_over_orphaned_batch_jobs_once(gpuce, login2, ending):
    first = gpuce.submit(*ON_TORQUE, "--key", "k", *gated())
    second = gpuce.submit(*ON_TORQUE, "--after", first, *gated())
    unwanted = gpuce.submit(*ON_TORQUE, *gated(gate="never"))
    at_home = gpuce.submit("--after", second, *gated())
    started(gpuce, first), started(gpuce, unwanted)
    ending(gpuce)

    login2("cancel", unwanted)
    assert login2.finish(unwanted)["state"] == "cancelled"
    open_gate(gpuce)
    assert (login2.finish(second)["state"], login2.show(second)["host"]) == ("succeeded", None)
    assert "no daemon is running" in login2.show(at_home)["reason"]

    # The first host comes back, and its own job still hears of the one that was taken over.
    assert gpuce.finish(at_home)["state"] == "succeeded"
    assert [job["host"] for job in gpuce.json("ls", "--all")] == ["login2", "login2", "login2", None]
    assert [starts(gpuce, job) for job in (first, second, unwanted, at_home)] == [1] * 4
    assert gpuce.json("usage")["total"]["jobs"] == 4
    assert gpuce.submit(*ON_TORQUE, "--key", "k", *gated()) == first
    assert "is different" in gpuce.refusal("submit", *ON_TORQUE, "--key", "k", *gated(3))


def test_a_host_that_was_only_stalled_starts_nothing_twice(gpuce, login2):
    first = gpuce.submit(*ON_TORQUE, *gated())
    second = gpuce.submit(*ON_TORQUE, "--after", first, *gated())
    started(gpuce, first)
    stalled = psutil.Process(gpuce.daemon_pid())
    stalled.suspend()
    try:
        open_gate(gpuce)
        assert login2.show(second)["host"] is not None
        os.utime(gpuce.home / "hosts" / os.uname().nodename / "heartbeat", (0, 0))
        assert login2.finish(second)["state"] == "succeeded"
    finally:
        stalled.resume()
    eventually(lambda: not alive(stalled), "the stalled daemon to notice")
    assert [(job["state"], job["host"]) for job in gpuce.json("ls", "--all")] == [("succeeded", "login2")] * 2
    assert (starts(gpuce, first), starts(gpuce, second), gpuce.json("usage")["total"]["jobs"]) == (1, 1, 2)


def test_a_host_that_cannot_reach_the_scheduler_takes_nothing_but_can_still_stop_a_job(gpuce, login2):
    job = gpuce.submit(*ON_TORQUE, *gated())
    started(gpuce, job)
    gpuce("daemon", "stop")
    login2("daemon", "stop")
    with unreachable(gpuce):
        assert login2.show(job)["stale"]
        assert "no daemon is running" in login2.refusal("cancel", job)
        assert login2.finish(job)["state"] == "cancelled"
    assert gpuce.finish(job)["state"] == "cancelled" and gpuce.show(job)["host"] is None


def test_a_cancel_that_was_left_for_a_host_comes_before_any_start(gpuce, login2):
    first = gpuce.submit(*gated())
    unwanted = gpuce.submit("--after", first, "--", "true")
    started(gpuce, first)
    gpuce("daemon", "stop")
    open_gate(gpuce)
    login2.finish(first)
    assert "no daemon is running" in login2.refusal("cancel", unwanted)
    assert (gpuce.finish(unwanted)["state"], gpuce.show(unwanted)["attempts"]) == ("cancelled", 0)


def test_the_host_that_takes_over_carries_out_such_a_cancel_first_and_only_once(gpuce, login2):
    old = gpuce.submit("--", "true")
    gpuce.finish(old)
    gpuce("drain", "torque")
    job = gpuce.submit(*ON_TORQUE, *gated())
    with unreachable(gpuce):
        gpuce("daemon", "stop")
        assert "no daemon is running" in login2.refusal("cancel", job)
        login2("daemon", "stop")
    assert (login2.show(job)["state"], login2.show(job)["attempts"]) == ("cancelled", 0)
    login2("retry", job)
    login2("purge", old)  # That is another take-over from the same host.
    assert not list(gpuce.home.glob("hosts/login2/messages/ask.*"))
    open_gate(gpuce)
    assert login2.finish(job)["state"] == "succeeded"


def test_cancelling_what_has_ended_on_a_host_that_has_gone_does_nothing(gpuce, login2):
    job = gpuce.submit("--", "false")
    gpuce.finish(job)
    gpuce("daemon", "stop")
    login2("cancel", job)
    assert not list(gpuce.home.glob("hosts/*/messages/ask.*"))


def test_the_copy_that_is_taken_over_is_not_changed_by_a_listing(gpuce):
    """An attempt that ended in the copy would be missing from the accounts, and from the scheduler's verdict."""
    job = gpuce.submit(*ON_TORQUE, *gated())
    started(gpuce, job)
    gpuce("daemon", "stop")
    open_gate(gpuce)

    async def both_views():
        neighbour = Neighbour(Home(gpuce.environ), os.uname().nodename)
        exact = await neighbour.reader(fresh=True)
        while (await neighbour.reader()).store.jobs.get(job).life is not None:
            await asyncio.sleep(0.2)
        assert exact.store.jobs.get(job).life is not None

    asyncio.run(both_views())


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_a_copy_may_be_dropped_in_any_thread(tmp_path):
    async def test(bench):
        readers = [await Neighbour(bench.home, bench.home.instance).reader(fresh=True)]
        await asyncio.to_thread(readers.clear)

    on_a_bench(tmp_path, test)


def test_a_target_that_is_newer_than_the_daemon_that_takes_over_is_known(gpuce, login2):
    gpuce.configure('[targets.big]\nkind = "torque"\npoll_interval = "0.4s"\n')
    job = gpuce.submit("--on", "big", "--gpus", 0, *gated())
    started(gpuce, job)
    gpuce("daemon", "stop")
    login2("cancel", job)
    assert (login2.finish(job)["state"], login2.show(job)["host"]) == ("cancelled", None)


def test_nothing_is_taken_over_from_a_damaged_store(gpuce, login2):
    job = gpuce.submit(*ON_TORQUE, *gated())
    started(gpuce, job)
    login2("daemon", "stop"), gpuce("daemon", "stop")
    store = host_folder(gpuce) / "store.db"
    damage.zero_page(store, damage.root_page(store, "events"))
    said = login2("cancel", job, status=None).stderr
    login2("daemon", "stop"), login2("ls")
    gpuce("repair")
    open_gate(gpuce)
    assert gpuce.finish(job)["state"] == "succeeded"
    assert f"`gpuce repair` on {os.uname().nodename}" in said


def test_a_live_hosts_store_is_not_copied_unasked(gpuce, login2):
    gpuce.finish(gpuce.submit(*ON_TORQUE, "--", "true"))
    login2("daemon", "stop")
    login2.finish(login2.submit("--", "sleep", 1))
    assert (
        "store.db (deleted)"
        not in login2.execute("ls", "-l", f"/proc/{login2.daemon_pid()}/fd", status=None).stdout
    )


def test_no_job_starts_inside_a_batch_job_that_has_ended(gpuce):
    again = f'trap "{shlex.join(gpuce.program)} submit --gpus 0 -- touch ran; exit" TERM; {GATED}'
    outer = gpuce.submit("--on", "torque", *inside(gpuce, "--", "sh", "-c", again, "never"))
    started(gpuce, outer + 1)
    gpuce("cancel", outer)
    gpuce.finish(outer)
    assert gpuce.finish(outer + 2)["state"] == "cancelled"
    assert not (gpuce.folder / "ran").exists()


def test_another_hosts_job_is_changed_but_a_token_cannot_change_what_it_runs(gpuce, login2):
    login2("drain", "local")
    job = login2.submit("--", "sh", "-c", "echo $GPUCE_GPU_COUNT $WORD")
    gpuce("update", job, "--env", "WORD=mine")
    with SocketConnection(gpuce.environ) as connection:
        connection.bearer = gpuce("token", "create").stdout.strip()
        assert connection.control("update", job_filter([str(job)]), {"gpus": 2})["count"] == 1
        with pytest.raises(Forbidden, match="cannot change --env"):
            connection.control("update", job_filter([str(job)]), {"env": ["WORD=theirs"]})
    login2("undrain", "local")
    assert login2.output(job) == "2 mine\n"


def test_a_subjects_control_reaches_only_its_own_jobs_on_another_host(tmp_path):
    async def test(bench):
        anns, bobs = [(await bench.submit(subject=name)).start for name in ("ann", "bob")]
        await bench.close()
        os.rename(bench.home.local, f"{bench.home.hosts}/other")
        bench.home.create()
        bench._open()
        neighbourhood = Neighbourhood(bench.queue, SettingsFollower(bench.queue))
        (reader,) = await neighbourhood.holding([range(anns, bobs + 1)])
        ann = Caller(Principal(0, "ann"), 0, ("", False, ""), admin=False)
        await neighbourhood.control(
            reader, ann, {"verb": "cancel", "asked_at": 0, **job_filter([f"{anns}-{bobs}"])}
        )
        assert [one["ids"] for one in messages.read(bench.home, "other").cancels.values()] == [[str(anns)]]

    on_a_bench(tmp_path, test)


def test_damage_to_another_hosts_store_does_not_end_the_daemon(gpuce, login2):
    first = gpuce.submit(*ON_TORQUE, *gated())
    gpuce.submit("--after", first, "--", "true")
    gpuce("daemon", "stop")
    open_gate(gpuce)
    login2.finish(first)
    login2("daemon", "stop")
    store = gpuce.home / "hosts/login2/store.db"
    sound = store.read_bytes()
    damage.zero_page(store, damage.root_page(store, "jobs"))
    try:
        gpuce.finish(gpuce.submit("--", "sleep", 2))
    finally:
        store.write_bytes(sound)
    assert "to be restarted" not in (host_folder(gpuce) / "daemon.log").read_text()


def test_a_job_does_not_wait_for_one_that_was_purged_from_its_sweep_elsewhere(gpuce, login2):
    first, second = gpuce.sweep(*ON_TORQUE, "--param", "n=0..1", *gated("{n}"))
    at_home = gpuce.submit("--after-any", first, "--", "true")
    gpuce("daemon", "stop")
    open_gate(gpuce)
    login2.finish(first), login2.finish(second)
    login2("purge", first)
    gpuce.reach(at_home, "succeeded")


def test_a_batch_job_lasts_until_the_queue_inside_it_is_empty_and_those_jobs_can_be_read_afterwards(gpuce):
    outer = gpuce.submit(
        "--on", "torque", *inside(gpuce, "--param", "n=1..3", "--", "sh", "-c", "sleep 0.5; echo {n}")
    )
    ids = list(map(int, gpuce.output(outer).split()))
    assert [job["state"] for job in gpuce.json("ls", *ids)] == ["succeeded"] * 3
    assert [gpuce("logs", job).stdout for job in ids] == ["1\n", "2\n", "3\n"]
    assert [job["id"] for job in gpuce.json("ls")] == [outer, *ids]
    (allocation,) = gpuce.home.glob("hosts/*+*")

    def is_small():
        with contextlib.suppress(FileNotFoundError):  # Its daemon is still clearing up.
            return sum(path.lstat().st_size for path in allocation.rglob("*")) < 200_000

    eventually(is_small)
    gpuce("purge", f"sweep:{ids[0]}")
    assert [job["id"] for job in gpuce.json("ls", "--all")] == [outer]


@pytest.mark.parametrize("ending", ["cancel", "timeout", "kill"])
def test_the_jobs_inside_end_with_the_batch_job(gpuce, ending):
    limit = ["--time", "8s"] * (ending == "timeout")
    outer = gpuce.submit("--on", "torque", *limit, *inside(gpuce, "--param", "n=1..3", *gated("{n}")))
    running, *waiting = range(outer + 1, outer + 4)
    program, _ = started(gpuce, running)
    if ending == "cancel":
        gpuce("cancel", outer)
    elif ending == "kill":
        kill(*[one for one in program.parents() if "shepherd.pyz" in one.cmdline()])
    ended = gpuce.json("wait", running, *waiting, status=1)
    reason = {"cancel": "cancelled on request", "timeout": "time limit", "kill": "has ended"}[ending]
    assert all(job["state"] == "cancelled" and reason in job["reason"] for job in ended), ended[0]["reason"]
    assert not alive(program) and not any(starts(gpuce, job) for job in waiting)
