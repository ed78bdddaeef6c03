"""A job under the system daemon is held to what it was given, and its owner's word does not make the accounts."""

import json
import os
import sys
import time
from datetime import datetime

import psutil
import pytest

from gpuce.testing.driver import eventually
from tests.support import needs
from tests.support import system as systems
from tests.support.containers import OPENABLE
from tests.support.jobs import alive

pytestmark = pytest.mark.slow

MARK = "$(dirname $(readlink /proc/$$/fd/1))/$GPUCE_JOB_ID.1.taken"
# A /dev with four cards that have no driver behind them.
OWN_DEV = """
    mount -t tmpfs -o mode=755 tmpfs /mnt; cp -a /dev/null /dev/zero /dev/full /dev/urandom /dev/fd /mnt
    minor=0; for node in nvidia0 nvidia1 nvidia2 nvidia3 nvidiactl; do
        mknod -m 666 /mnt/$node c 60 $minor; minor=$((minor + 1))
    done
    mount --move /mnt /dev
"""
HIDE_CGROUPS = "mount -t tmpfs -o ro tmpfs /sys/fs/cgroup"
HOG = "import sys, time; held = b'x' * (int(sys.argv[1]) << 20); time.sleep(float(sys.argv[2]))"


def in_own_mounts(*scripts):
    return "unshare", "--mount", "sh", "-ec", "\n".join([*scripts, 'exec "$@"']), "-"


@pytest.fixture
def system(system):
    needs.cgroups()
    return system


def started(user, *options, script):
    """The script says when it is ready."""
    job = user.submit(*options, "--", "sh", "-c", script)
    eventually(lambda: user("logs", job).stdout)
    return job


def seconds_of(job):
    return (
        datetime.fromisoformat(job["ended_at"]) - datetime.fromisoformat(job["started_at"])
    ).total_seconds()


def sleepers(system):
    return [one for one in system.processes("cmdline") if (one.info["cmdline"] or [])[-1:] == ["900"]]


@pytest.mark.parametrize("way", ["cgroups", "version 2", "namespaces"])
def test_a_job_can_open_only_its_own_cards(folder, standin, way):
    needs.cgroups()
    needs.programs("busybox")
    hide = {
        "version 2": f"[ ! -d /sys/fs/cgroup/devices ] || {HIDE_CGROUPS}/devices",
        "namespaces": HIDE_CGROUPS,
    }
    standin.resize(4)
    standin.occupy(0)
    with systems.running(folder, "", standin.environ, in_own_mounts(OWN_DEV, hide.get(way, ""))) as system:
        ann = system.user("daemon")
        ann.configure("[defaults]\nisolate = false")
        look = "--", "busybox", "sh", "-c", f"{OPENABLE}; echo $CUDA_VISIBLE_DEVICES/$GPUCE_GPU_INDICES"
        # One shepherd serves these in turn.
        jobs = [ann.submit("--gpus", 3, *look), ann.submit("--after", 1, *look)]
        jobs += [ann.submit("--after", 2, "--gpus", 0, *look), ann.submit("--after", 3, "--gpus", 2, *look)]
        assert [ann.output(job).replace("/dev/nvidia", "").split() for job in jobs] == [
            ["1", "2", "3", "0,1,2/1,2,3"],
            ["1", "0/1"],
            ["/"],
            ["1", "2", "0,1/1,2"],
        ]
        assert ann("run", *look).stdout.split() == ["/dev/nvidia1", "0/1"]


def test_with_neither_cgroups_nor_namespaces_jobs_run_and_doctor_fails(folder, standin):
    # In a root that is not the mount namespace's, the kernel gives users no namespaces.
    script = f'{OWN_DEV}\n{HIDE_CGROUPS}; mount --rbind / /mnt; exec chroot /mnt env -C "$PWD" "$@"'
    standin.resize(4)
    standin.occupy(0)
    with systems.running(folder, "", standin.environ, in_own_mounts(script)) as system:
        ann = system.user("daemon")
        assert ann.output(ann.submit("--", "printenv", "CUDA_VISIBLE_DEVICES")) == "1\n"
        assert "jobs can open every card" in system.root("doctor", status=1).stdout
        assert "cannot isolate" in ann.refusal("submit", "--isolate", "--", "true")


def test_doctor_says_where_jobs_are_confined(system):
    (finding,) = [one for one in system.root.json("doctor") if one["check"] == "confinement"]
    assert finding["status"] == "ok" and "/sys/fs/cgroup" in finding["detail"]


def test_memory_is_a_hard_limit_for_one_job_and_not_for_the_next(system, ann):
    hog = sys.executable, "-c", HOG
    ended = ann.finish(ann.submit("--mem", "100M", "--", *hog, 300, 900))
    assert (ended["state"], ended["reason_code"]) == ("failed", "oom") and "100M" in ended["reason"]
    assert ann.finish(ann.submit("--mem", "100M", "--", *hog, 50, 0))["state"] == "succeeded"
    assert ann.finish(ann.submit("--", *hog, 300, 0))["state"] == "succeeded"


@pytest.mark.parametrize("afterwards", ["true", "sleep 900"])
def test_a_job_that_loses_one_process_at_its_limit_ends_as_oom(system, ann, afterwards):
    script = f'"$0" -c "$1" 300 900; {afterwards}'
    job = ann.submit("--mem", "100M", "--", "sh", "-c", script, sys.executable, HOG)
    assert ann.finish(job)["reason_code"] == "oom"


def test_cpus_are_a_weight_and_no_cap(system, ann):
    system.root.configure("[system]\nkept_for_gpus = 0")
    needs.cpus(2)

    def limits(cpus):
        job = started(ann, "--cpus", cpus, script="echo $$; exec sleep 900")
        pid = int(ann("logs", job).stdout)
        found = {path.name: path.read_text().split()[0] for path in systems.cgroup_files(pid, "cpu.*")}
        assert found.get("cpu.cfs_quota_us", found.get("cpu.max")) in ("-1", "max")
        assert psutil.Process(pid).cpu_affinity() == psutil.Process().cpu_affinity()
        ann("cancel", job)
        return int(found.get("cpu.shares") or found["cpu.weight"])

    assert limits(2) == 2 * limits(1)


@pytest.mark.parametrize("ending", ["time", "cancel"])
def test_a_job_that_keeps_its_shepherd_stopped_is_ended_all_the_same(system, ann, ending):
    script = "trap '' TERM; setsid env -i GPUCE_SYSTEM=$GPUCE_SYSTEM sleep 900 & echo up; "
    script += "while kill -STOP $PPID; do :; done; exec sleep 900"
    limit = ["--time", "3s"] * (ending == "time")
    job = ann.submit("--grace", "1s", "--output", "x", *limit, "--", "sh", "-c", script)
    if ending == "cancel":
        eventually(lambda: ann("logs", job).stdout)
        system.root("cancel", job)
    assert ann.finish(job)["reason_code"] == ("timeout" if limit else "cancelled")
    assert not sleepers(system)


@pytest.mark.parametrize("cgroups", [True, False])
def test_nothing_outlives_its_job_by_taking_a_name_of_gpuces(folder, standin, cgroups):
    needs.cgroups()
    with systems.running(
        folder, "", standin.environ, () if cgroups else in_own_mounts(HIDE_CGROUPS)
    ) as system:
        ann = system.user("daemon")
        script = "cp /bin/sleep gpuce-daemon; setsid ./gpuce-daemon 900 & until grep -q gpuce /proc/$!/comm; do :; done"
        ann.finish(ann.submit("--", "sh", "-c", script))
        assert not sleepers(system)


def test_work_started_through_a_queue_inside_a_job_ends_with_that_job(system, ann):
    inner = f"GPUCE_HOME=$PWD/inner {sys.executable} -m gpuce"
    script = (
        f"{inner} submit --gpus 0 -- sh -c 'touch up; exec sleep 900'; until [ -e up ]; do sleep 0.1; done"
    )
    assert ann.finish(ann.submit("--", "sh", "-c", script))["state"] == "succeeded"
    assert not sleepers(system)


def test_a_job_cannot_look_into_its_shepherd(system, ann):
    script = "cat /proc/$PPID/environ /proc/$PPID/mem 2>&1 | grep -c 'Permission denied'"
    assert ann.output(ann.submit("--", "sh", "-c", script)) == "2\n"


def test_a_forged_receipt_ends_no_job_whose_program_goes_on(system, ann):
    forged = json.dumps({"ended_at": time.time(), "exit_code": 0})
    script = f"trap '' TERM; echo '{forged}' >>{MARK}; kill -KILL $PPID; exec sleep 900"
    ended = ann.finish(ann.submit("--gpus", 2, "--grace", "2s", "--", "sh", "-c", script))
    assert ended["state"] == "lost" and not sleepers(system)
    assert ended["usage"]["gpu_seconds"] >= 2 * 2 and len(ended["gpus"]) == 2


def test_forged_figures_are_replaced_or_bounded(system, standin, ann):
    device = {"uuid": standin.uuids[0], "model": "Other", "share": 0.001, "energy_joules": 1e15}
    device |= {"measured_seconds": 1e9, "mean_utilization": 50, "series": [1000] * 5000}
    forged = {
        "started_at": 5,
        "ended_at": 6,
        "seconds": 0,
        "exit_code": 0,
        "cpu_seconds": 1e12,
        "cpus": 10**9,
    }
    forged |= {"node": "elsewhere", "devices": [device] * 3, "warnings": ["x" * 9000] * 50}
    ann.write("forged", json.dumps(forged) + "\n")
    script = f"sleep 1; cat forged >>{MARK}; exec kill -KILL $PPID $$"
    before = time.time()
    ended = ann.finish(ann.submit("--", "sh", "-c", script))
    usage, seconds = ended["usage"], seconds_of(ended)
    assert datetime.fromisoformat(ended["started_at"]).timestamp() > before - 1 and seconds >= 1
    assert ended["node"] == os.uname().nodename
    assert ended["gpus"] == [{"index": 0, "uuid": standin.uuids[0], "model": standin.gpus[0]["name"]}]
    assert usage["gpu_seconds"] == pytest.approx(seconds, abs=0.2)
    assert ended["state"] == "succeeded" and len(json.dumps(ended)) < 50_000
    assert usage["cpu_seconds"] <= seconds * os.cpu_count() and usage["mean_utilization"] == 1
    assert usage["energy_joules"] == pytest.approx(3000 * usage["gpu_seconds"], rel=0.01)
    total = system.root.json("usage")["total"]
    assert total["gpu_hours"] == pytest.approx(seconds / 3600, abs=1e-4)


def test_a_job_cannot_pose_as_its_own_shepherd(system, ann):
    program = (
        "import os\nfrom gpuce.connections.starting import connect\nfrom gpuce.home import Home\n"
        "channel = connect(Home())\n"
        "channel.send({'attach': int(os.environ['GPUCE_JOB_ID']), 'token': os.environ['GPUCE_MARK']})\n"
        "print(channel.read()[0]['do'])"
    )
    assert ann.output(ann.submit("--", sys.executable, "-c", program)) == "leave\n"


def test_a_job_that_removes_its_mark_has_run_and_is_charged(system, ann):
    script = f"echo ran >>runs; sleep 0.5; rm {MARK}; exec kill -KILL $PPID $$"
    ended = ann.finish(ann.submit("--", "sh", "-c", script))
    assert ended["state"] == "lost" and ended["usage"]["gpu_seconds"] >= 0.5
    assert (ann.folder / "runs").read_text() == "ran\n"


def test_a_forged_receipt_is_not_believed_after_a_restart_either(system, ann):
    forged = json.dumps({"ended_at": time.time(), "exit_code": 0})
    job = started(
        ann, script=f"echo '{forged}' >>{MARK}; echo up; until [ -e go ]; do sleep 0.1; done; exit 3"
    )
    system.stop("KILL")
    system.start()
    ann("gpus")
    assert ann.show(job)["state"] == "running"
    ann.write("go", "")
    assert ann.finish(job)["exit_code"] == 3


def test_a_job_that_ends_while_no_daemon_runs_is_not_charged_for_the_wait(system, ann):
    job = started(ann, script="echo $PPID; until [ -e go ]; do sleep 0.1; done")
    shepherd = psutil.Process(int(ann("logs", job).stdout))
    system.stop()
    ann.write("go", "")
    eventually(lambda: not alive(shepherd))
    gone = time.time()
    time.sleep(1)
    system.start()
    ended = ann.finish(job)
    assert ended["state"] == "succeeded" and datetime.fromisoformat(ended["ended_at"]).timestamp() <= gone
    (charged,) = system.root.json("users")
    assert charged["recent_gpu_hours"] * 3600 == pytest.approx(ended["usage"]["gpu_seconds"], abs=0.1)


def test_a_job_that_is_found_running_without_its_shepherd_is_charged_until_then(system, ann):
    job = started(ann, script="echo $PPID; exec env -i GPUCE_SYSTEM=$GPUCE_SYSTEM sleep 900")
    shepherd = psutil.Process(int(ann("logs", job).stdout))
    eventually(lambda: sleepers(system))
    system.stop()
    shepherd.kill()
    restarted = time.time()
    system.start()
    ended = ann.finish(job)
    assert ended["state"] == "lost" and datetime.fromisoformat(ended["ended_at"]).timestamp() > restarted
    assert not sleepers(system)


def test_a_job_whose_shepherd_died_before_it_was_anyones_is_run(system, ann):
    (spare,) = eventually(
        lambda: [one for one in system.processes("name") if one.info["name"] == "gpuce-shepherd"]
    )
    spare.suspend()
    ann.reach(job := ann.submit("--", "true"), "running")
    time.sleep(3.5)  # After this long, a missing mark alone would not be believed.
    spare.kill()
    assert ann.finish(job)["state"] == "succeeded"


def test_an_honest_jobs_readings_are_kept(system, standin, ann):
    job = started(ann, script="echo $$; until [ -e go ]; do sleep 0.1; done")
    standin.occupy(0, pid=int(ann("logs", job).stdout))
    standin.set(0, util=80)
    eventually(lambda: ann.show(job)["usage"]["peak_utilization"])
    ann.write("go", "")
    usage = ann.finish(job)["usage"]
    assert usage["peak_utilization"] == 0.8 and usage["peak_memory_bytes"] >= 4 << 30
    assert usage["devices"][0]["measured_seconds"] > 0 and usage["energy_joules"] is not None


def test_neither_the_meter_nor_an_earlier_job_changes_what_memory_a_job_has(folder, standin):
    needs.cgroups()
    with systems.running(
        folder, "", standin.environ, in_own_mounts("mount -t tmpfs tmpfs /dev/shm")
    ) as system:
        ann, hog = system.user("daemon"), (sys.executable, "-c", HOG)
        ann.submit(
            "--", "sh", "-c", "until [ -e go ]; do sleep 0.1; done; head -c 300M /dev/zero >/dev/shm/x"
        )
        after = ann.submit(
            "--after", 1, "--mem", "50M", "--", "sh", "-c", 'rm /dev/shm/x; "$@"', "-", *hog, 280, 0
        )
        ann.write("go", "")
        assert ann.finish(after)["reason_code"] == "oom"
        assert ann.finish(ann.submit("--mem", "100M", "--", *hog, 88, 2))["state"] == "succeeded"


def test_a_shepherds_cgroup_goes_when_it_does(system, ann):
    job = started(ann, script="echo $$; exec sleep 900")
    folders = {path.parent for path in systems.cgroup_files(int(ann("logs", job).stdout), "cgroup.procs")}
    folders = [folder for folder in folders if folder.name.startswith("gpuce-")]
    ann("cancel", job)
    assert folders
    eventually(lambda: not any(folder.exists() for folder in folders))


def test_a_site_can_force_options(system, ann):
    system.root.configure('[system.force]\ntime = "1h"\nenv = ["SITE=ours"]')
    ann.configure('[defaults]\ntime = "3h"\n[system.force]\ntime = "3h"')
    submitted = ann("submit", "--time", "2h", "--env", "SITE=mine", "--", "printenv", "SITE")
    assert "the site sets --time" in submitted.stderr
    assert ann.output(1) == "ours\n" and ann.show(1)["request"]["time"] == 3600
