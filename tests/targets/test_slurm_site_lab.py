"""The system daemon in front of the real Slurm, with users who tamper with their own jobs."""

import shlex
import time

import pytest

from gpuce.testing.driver import eventually
from tests.support import lab
from tests.targets.owned import end, figures, files_of, forge_receipt, outlast_a_poll, site_on, start_gated

pytestmark = pytest.mark.lab

ON = "--on", "slurm"
WHILE_WANTED = 'while [ -d "$once" ] && [ ! -e "$once/found" ]; do sleep 0.2; done'
SHORT_PATIENCE = 'patience = "2s"\n'


@pytest.fixture(scope="module")
def slurm():
    with lab.running("slurm") as running:
        yield running


def in_sacct(slurm, user, job):
    """Its start, its seconds and its GPUs."""
    command = "env", "SLURM_TIME_FORMAT=%s", "sacct", "-XnP", "--format=Start,End,AllocTRES"

    def row():
        fields = slurm.admin(*command, "--jobs", user.show(job)["native_id"]).strip().split("|")
        return fields if len(fields) == 3 and fields[1].isdecimal() else None

    began, ended, tres = eventually(row, "Slurm's record")
    gpus = dict(part.split("=") for part in tres.split(","))["gres/gpu"]
    return int(began), int(ended) - int(began), int(gpus)


def wrapped(folder, program, script):
    """The system daemon's variables for a scheduler whose `program` runs `script` first."""
    (wrappers := folder / "wrappers").mkdir(exist_ok=True)
    wrappers.chmod(0o755)
    (wrappers / program).write_text(f'#!/bin/sh\n{script}\nexec /usr/bin/{program} "$@"\n')
    (wrappers / program).chmod(0o755)
    return {"PATH": f"{wrappers}:/usr/bin:/bin"}


def test_a_job_that_is_renamed_and_moved_and_ends_while_the_daemon_is_down_is_counted(folder, slurm):
    with slurm.changed("MinJobAge=2"), site_on(folder, slurm, "slurm", SHORT_PATIENCE) as site:
        ann = site.user("daemon")
        job = ann.submit(*ON, "--native=--hold", "--", "true")
        native_id = ann.reach(job, "held")["native_id"]
        site.stop()
        ann.execute("scontrol", "update", f"JobId={native_id}", "JobName=renamed", "WorkDir=/tmp")
        ann.execute("scontrol", "release", native_id)
        listed = "squeue", "--noheader", "--states=all", "--format=%i"
        eventually(lambda: native_id not in slurm.admin(*listed).split(), "Slurm to forget it", 200)
        assert slurm.admin("sacct", "-XnP", "-oJobName,WorkDir", "-j", native_id).strip() == "renamed|/tmp"
        site.start()
        assert figures(ann, job)[1:] == in_sacct(slurm, ann, job)


def test_a_forged_receipt_changes_neither_the_outcome_nor_the_accounts(folder, slurm):
    with site_on(folder, slurm, "slurm") as site:
        ann = site.user("daemon")
        job = start_gated(ann, "slurm", "--gpus", 2, "--gpu-model", "a100")
        forge_receipt(ann, job, devices=[{"model": "toy", "share": 0.001}])
        outlast_a_poll(ann, "slurm")
        assert ann.show(job)["state"] == "running"
        end(ann, job, 3)
        assert figures(ann, job) == ("failed", *(accounted := in_sacct(slurm, ann, job)))
        assert accounted[1] > 0 and [gpu["model"] for gpu in ann.show(job)["gpus"]] == ["a100", "a100"]
        assert site.root.json("usage")["total"]["gpu_hours"] == pytest.approx(
            2 * accounted[1] / 3600, rel=0.01
        )


def test_an_honest_job_keeps_its_own_exit_status(folder, slurm):
    with site_on(folder, slurm, "slurm") as site:
        ann = site.user("daemon")
        jobs = ann.sweep(*ON, "--param", "n=0,7", "--", "sh", "-c", "exit {n}")
        assert [ann.finish(job)["exit_code"] for job in jobs] == [0, 7]
        assert figures(ann, jobs[0]) == ("succeeded", *in_sacct(slurm, ann, jobs[0]))


@pytest.mark.parametrize(
    "spoil", ['rm "$0".*; ln -s void "$0.taken"', 'chmod 0 "$0".*'], ids=["void", "unreadable"]
)
def test_a_job_whose_files_are_spoilt_is_counted_all_the_same(folder, slurm, spoil):
    with site_on(folder, slurm, "slurm", SHORT_PATIENCE) as site:
        ann = site.user("daemon")
        job = start_gated(ann, "slurm")
        outlast_a_poll(ann, "slurm")
        ann.execute("sh", "-c", spoil, files_of(ann, job))
        end(ann, job, 3)
        assert figures(ann, job) == ("failed", *in_sacct(slurm, ann, job))


def test_a_made_up_later_attempt_does_not_replace_the_one_that_runs(folder, slurm):
    with site_on(folder, slurm, "slurm") as site:
        ann = site.user("daemon")
        job = start_gated(ann, "slurm")
        native_id = ann.show(job)["native_id"]
        script = (
            'cd "$(dirname "$0")"; mkdir g0000000000000; echo "$1" >g0000000000000/orders; touch "$0.taken"'
        )
        ann.execute("sh", "-c", script, files_of(ann, job, 7), f'{{"token": "mine.{job}.7"}}')
        site.stop()
        site.start()
        assert ann.show(job)["native_id"] == native_id
        end(ann, job, 0)
        assert figures(ann, job) == ("succeeded", *in_sacct(slurm, ann, job))


@pytest.mark.parametrize(
    "spoil",
    [
        "rm submitting script",
        "rm submitting; mkfifo submitting",
        f"touch -d tomorrow submitting; ({WHILE_WANTED}) >/dev/null 2>&1 & :",
    ],
    ids=["cleared", "pipe", "lock held and dated ahead"],
)
def test_a_handover_is_found_whatever_is_done_to_its_folder(folder, slurm, spoil):
    # As if its owner had killed sbatch just before it answered.
    once = shlex.quote(str(folder / "daemon/once"))
    script = f'once={once}; if mkdir "$once"; then /usr/bin/sbatch --hold "$@" >"$once/id"; {spoil}; kill -9 $$; fi'
    with site_on(
        folder, slurm, "slurm", 'command_timeout = "10s"\n', wrapped(folder, "sbatch", script)
    ) as site:
        ann = site.user("daemon")
        job = ann.submit(*ON, "--", "true")
        native_id = eventually(lambda: ann.show(job)["native_id"])
        assert native_id == (ann.folder / "once/id").read_text().strip()
        ann.write("once/found", "")


def test_a_job_that_its_owner_requeues_is_removed_and_counted(folder, slurm):
    with site_on(folder, slurm, "slurm", SHORT_PATIENCE) as site:
        ann = site.user("daemon")
        job = start_gated(ann, "slurm", "--native=--requeue")
        outlast_a_poll(ann, "slurm")
        forge_receipt(ann, job)
        ann.execute("scontrol", "requeuehold", native_id := ann.show(job)["native_id"])
        state, _, seconds, gpus = figures(ann, job)
        assert (state, ann.show(job)["reason_code"], gpus) == ("failed", "preempted", 1) and seconds > 0
        assert slurm.admin("squeue", "--noheader", "--jobs", native_id) == ""


def test_without_a_history_the_daemons_own_sightings_bound_the_claim(folder, slurm):
    wrapped(folder, "sacct", "exit 1")
    environ = wrapped(folder, "squeue", 'set -- "$@" --states=pending,running,completing')
    with site_on(folder, slurm, "slurm", SHORT_PATIENCE, environ) as site:
        ann = site.user("daemon")
        job = start_gated(ann, "slurm")
        running_at = time.time()
        outlast_a_poll(ann, "slurm")
        forge_receipt(ann, job, started_at=running_at + 1000)
        end(ann, job, 0)
        _, started_at, seconds, gpus = figures(ann, job)
        assert (started_at, gpus) == (in_sacct(slurm, ann, job)[0], 1)
        assert running_at < started_at + seconds < time.time()


def test_the_status_is_not_asked_for_as_the_owner(folder, slurm):
    # A command that runs as a user can be traced by that user, and made to print anything.
    environ = wrapped(folder, "squeue", '[ "$(id -u)" = 0 ] || exit 0')
    wrapped(folder, "sacct", '[ "$(id -u)" = 0 ] || exit 0')
    with site_on(folder, slurm, "slurm", SHORT_PATIENCE, environ) as site:
        ann = site.user("daemon")
        job = start_gated(ann, "slurm")
        forge_receipt(ann, job)
        end(ann, job, 3)
        assert figures(ann, job) == ("failed", *in_sacct(slurm, ann, job))


def test_gpus_that_native_words_ask_for_are_in_the_accounts(folder, slurm):
    with site_on(folder, slurm, "slurm") as site:
        ann = site.user("daemon")
        job = start_gated(ann, "slurm", "--gpus", 0, "--native=--gres=gpu:4")
        end(ann, job, 0)
        assert figures(ann, job) == ("succeeded", *in_sacct(slurm, ann, job))
        assert len(ann.show(job)["gpus"]) == 4


def test_gpus_that_the_scheduler_gives_count_against_the_limit(folder, slurm):
    with site_on(folder, slurm, "slurm", "[limits]\ngpus = 3\n") as site:
        ann = site.user("daemon")
        greedy = ann.submit(*ON, "--gpus", 0, "--native=--gres=gpu:4", "--", "touch", "ran")
        assert "limit" in (ann.finish(greedy)["reason"] or "")
        assert not (ann.folder / "ran").exists()

        changed = ann.submit(*ON, "--gpus", 1, "--native=--hold", "--", "true")
        ann.execute("scontrol", "update", f"job={ann.reach(changed, 'held')['native_id']}", "gres=gpu:4")
        assert ann.finish(changed)["state"] == "cancelled"

        within = start_gated(ann, "slurm", "--gpus", 0, "--native=--gres=gpu:3")
        behind = ann.submit(*ON, "--", "true")
        assert ann.show(behind)["reason_code"] == "limit"
        end(ann, within, 0)
        assert ann.finish(behind)["state"] == "succeeded"


def test_a_job_that_native_words_hide_from_the_listing_does_not_run(folder, slurm):
    with site_on(folder, slurm, "slurm", SHORT_PATIENCE) as site:
        ann = site.user("daemon")
        job = ann.submit(
            *ON, "--gpus", 0, "--native=--gres=gpu:4", "--native=--array=1", "--", "touch", "ran"
        )
        assert ann.finish(job)["state"] != "succeeded"
        eventually(lambda: not slurm.admin("squeue", "--noheader", "--user=daemon"), "it to leave Slurm")
        assert not (ann.folder / "ran").exists()


def test_a_time_limit_holds_against_native_words_and_a_stopped_shepherd(folder, slurm):
    with site_on(folder, slurm, "slurm", 'device_wait = "1s"\n[system]\nmax_overrun = "1s"\n') as site:
        ann = site.user("daemon")
        words = "--time", "5s", "--grace", "1s", "--native=--time=600"
        job = ann.submit(*ON, *words, "--", "sh", "-c", "kill -STOP $PPID; sleep 900")
        assert ann.reach(job, "failed")["reason_code"] == "timeout"


def test_a_user_whose_submit_command_hangs_delays_nobody_else(folder, slurm):
    hang = f"touch {folder}/daemon/hung; until [ -e {folder}/daemon/go ]; do sleep 0.1; done"
    script = f'if [ "$(id -u)" = 1 ]; then {hang}; fi'
    environ = wrapped(folder, "sbatch", script)
    with site_on(folder, slurm, "slurm", 'command_timeout = "1h"\n', environ) as site:
        ann, ben = site.user("daemon"), site.user("bin")
        hung = ann.start("submit", *ON, "--", "true")
        try:
            eventually((ann.folder / "hung").exists)
            other = ben.start("submit", *ON, "--", "touch", "ran")
            eventually((ben.folder / "ran").exists, "the other user's job", timeout=60)
            assert ben.finish(int(other.communicate()[0]))["state"] == "succeeded"
        finally:
            ann.write("go", "")
            hung.communicate()


def test_a_submit_command_that_prints_without_end_is_stopped(folder, slurm):
    environ = wrapped(folder, "sbatch", '[ "$(id -u)" != 1 ] || exec head -c 1G /dev/zero')
    with site_on(folder, slurm, "slurm", environ=environ) as site:
        ann = site.user("daemon")
        assert "sbatch printed more than 256" in ann.show(ann.submit(*ON, "--", "true"))["reason"]


def test_a_user_who_fills_max_queued_leaves_others_a_part(folder, slurm):
    with site_on(folder, slurm, "slurm", "max_queued = 2\n") as site:
        ann, ben = site.user("daemon"), site.user("bin")
        jobs = ann.sweep(*ON, "--native=--hold", "--param", "n=1..3", "--", "echo", "{n}")
        ann.reach(jobs[1], "held")
        job = ben.submit(*ON, "--", "true")
        assert ben.show(job)["native_id"] and ben.finish(job)["state"] == "succeeded"
        assert ann.show(jobs[2])["reason_code"] == "throttled"


def test_an_inbox_is_its_users_alone_and_may_hold_anything(folder, slurm):
    with site_on(folder, slurm, "slurm") as site:
        ann, ben = site.user("daemon"), site.user("bin")
        own, others = start_gated(ann, "slurm"), start_gated(ben, "slurm")
        inboxes = list(site.state.glob("hosts/*/inbox/*"))
        (inbox,) = [one for one in inboxes if ann.execute("test", "-w", one, status=None).returncode == 0]
        assert ben.execute("test", "-w", inbox, status=None).returncode == 1
        ann.execute("sh", "-c", f"cd {inbox}; seq -f %g.ended 5000 | xargs touch; mkdir {own}.started x")
        for user, job in (ben, others), (ann, own):
            end(user, job, 0)
            assert user.finish(job)["state"] == "succeeded"
