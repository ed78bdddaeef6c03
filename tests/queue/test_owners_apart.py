"""Under the system daemon, what one user does to their own files keeps no other user waiting."""

import asyncio
import contextlib
import os
import threading

import pytest

from gpuce.daemon.access import Caller
from gpuce.daemon.remote.sandboxes import SandboxHandlers
from gpuce.model.errors import GpuceError
from gpuce.model.job import Principal
from gpuce.model.life import Ended
from gpuce.queue import recovery
from gpuce.settings import Settings, convert
from gpuce.system import export, owners, ownertasks
from gpuce.testing.driver import eventually
from tests.support import needs
from tests.support import system as systems
from tests.support.queues import on_a_bench
from tests.support.schedulers import pbs

ANN, BEN = 1, 2


@contextlib.contextmanager
def with_threads_hung(bench, uid):
    needs.root()
    bench.home.system = True
    loop, released = asyncio.get_running_loop(), threading.Event()
    loop.set_default_executor(owners.OwnerPool(1))
    with owners.on_behalf_of(uid):
        loop.run_in_executor(None, released.wait)
    try:
        yield
    finally:
        released.set()


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.02)


async def succeeded(bench, uid):
    (job,) = await bench.submit(uid=uid)
    bench.queue.begin(bench.queue.job(job), bench.target, {}).report(Ended({"exit_code": 0, "ended_at": 1.0}))
    return job


def test_variables_are_deleted_beside_a_user_whose_threads_hang(tmp_path):
    async def test(bench):
        with with_threads_hung(bench, ANN):
            hung, _ = await succeeded(bench, ANN), await succeeded(bench, BEN)
            await until(
                lambda: [chore.subject for chore in bench.store.chores.pending("forget_variables")] == [hung]
            )

    on_a_bench(tmp_path, test)


def test_old_jobs_are_purged_beside_a_user_whose_threads_hang(tmp_path, monkeypatch):
    monkeypatch.setattr(ownertasks, "PATIENCE_SECONDS", 0.1, raising=False)

    async def test(bench):
        with with_threads_hung(bench, ANN):
            hung, _ = await succeeded(bench, ANN), await succeeded(bench, BEN)
            bench.queue.targets.configure(convert({"daemon": {"purge_after": "1d"}}, Settings, ""))
            await until(lambda: [job.id for job in bench.jobs()] == [hung])

    on_a_bench(tmp_path, test)


def test_an_administrator_does_not_wait_for_a_user_whose_threads_hang(tmp_path, monkeypatch):
    monkeypatch.setattr(ownertasks, "PATIENCE_SECONDS", 0.1, raising=False)

    async def test(bench):
        async def find(caller, word):
            return bench.queue.job(int(word))

        with with_threads_hung(bench, ANN):
            hung, _ = await succeeded(bench, ANN), await succeeded(bench, BEN)
            admin, handlers = Caller(Principal(0), 0, None, True), SandboxHandlers(bench.queue.site, find)
            async with asyncio.timeout(20):
                with pytest.raises(GpuceError, match="daemon's files do not answer"):
                    await handlers.open_log(admin, {"job": str(hung), "stream": "stdout"})
                assert "daemon's files do not answer" in (await bench.control("purge")).problems[0]
            await until(lambda: [job.id for job in bench.jobs()] == [hung])
        await until(lambda: not bench.jobs())

    on_a_bench(tmp_path, test)


def test_start_up_goes_on_without_a_user_whose_threads_hang(tmp_path, monkeypatch):
    monkeypatch.setattr(recovery, "_PATIENCE_SECONDS", 0.1, raising=False)

    async def test(bench):
        compared = []

        async def note(submission, marked):
            compared.append(submission.owner.uid)
            return []

        bench.target.find_lost = note
        await bench.submit(uid=ANN), await bench.submit(uid=BEN)
        with with_threads_hung(bench, ANN):
            await asyncio.wait_for(recovery.recover(bench.queue), 60)
            await until(lambda: compared == [BEN])
        await until(lambda: compared == [BEN, ANN])

    on_a_bench(tmp_path, test)


def folder_of(user, job):
    return os.path.dirname(user.finish(job)["stdout_path"])


def test_a_folder_of_any_depth_is_purged(folder):
    with systems.running(folder) as system:
        ann = system.user("daemon")
        own = folder_of(ann, job := ann.submit("--gpus", 0, "--", "true"))
        ann.execute("mkdir", "-p", own + "/d" * 1500)
        ann("purge", job)
        assert not os.path.exists(own)


def test_the_daemon_starts_whatever_a_purged_folder_holds(folder):
    with systems.running(folder) as system:
        ann = system.user("daemon")
        own = folder_of(ann, job := ann.submit("--gpus", 0, "--", "true"))
        ann.execute("sh", "-c", 'mkdir "$0/keepers"; touch "$0/keepers/1"; chmod 500 "$0/keepers"', own)
        ann("purge", job)
        system.stop()
        system.start()
        assert ann.finish(ann.submit("--gpus", 0, "--", "true"))["state"] == "succeeded"


def test_a_job_is_not_purged_while_the_export_with_its_files_is_away(folder):
    cluster, shared = pbs.Torque(folder / "cluster"), folder / "export"
    settings = f'[system]\nshared_folder = "{shared}"\n[targets.torque]\npoll_interval = "0.4s"\n'
    with systems.running(
        folder, settings, cluster.install(operators=f"root@{os.uname().nodename}")
    ) as system:
        root = system.root
        export.prepare(str(shared))
        root.finish(job := root.submit("--on", "torque", "--gpus", 0, "--", "true"))
        local = root.finish(root.submit("--gpus", 0, "--", "true"))["id"]
        # An empty mount point is left.
        shared.rename(folder / "unmounted")
        shared.mkdir()
        assert "shared_folder" in root("purge", job, local, status=None).stderr
        assert [one["id"] for one in root.json("ls", "--all")] == [job]
        (folder / "unmounted").replace(shared)
        root("purge", job)
        assert list(shared.glob("*/submissions/*/*")) == []
    eventually(lambda: not cluster.busy(), "the scheduler's jobs to end")
