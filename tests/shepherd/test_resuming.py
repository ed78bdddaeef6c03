"""`--resume-on` with real signals and time limits."""

import time
from math import inf

import pytest

from gpuce.model.job import JobSpec
from gpuce.shepherd import timelimit
from gpuce.targets.slurm.deadline import slurms_warning
from gpuce.testing.driver import eventually

SAVES = 'trap "exit 0" USR1; echo up; while :; do sleep 0.1; done'


def test_a_running_job_that_is_told_to_resume_times_out_after_its_warning(gpuce):
    options = "--time", "2h", "--signal", "USR1@1h"
    told, other = (gpuce.submit(*options, "--", "sh", "-c", SAVES) for _ in range(2))
    for job in told, other:
        eventually(lambda job=job: gpuce("logs", job).stdout)
    gpuce("update", told, "--resume-on", "timeout", "--max-resumes", 0)
    gpuce("update", told, other, "--time", "3600.1s")
    shown = gpuce.finish(told)
    assert (shown["state"], shown["reason_code"], shown["exit_code"]) == ("failed", "timeout", 0)
    assert "$GPUCE_DONE" in shown["reason"] and "--max-resumes (0)" in shown["reason"]
    assert gpuce.finish(other)["state"] == "succeeded"


def test_a_warning_that_no_process_could_take_does_not_count(gpuce):
    script = 'until grep -qs "was not sent" "${GPUCE_RESULT%.result.json}.progress"; do sleep 0.1; done'
    job = gpuce.submit(
        "--time", "3600.1s", "--signal", "USR1@1h", "--resume-on", "timeout", "--", "sh", "-c", script
    )
    shown = gpuce.finish(job)
    assert (shown["state"], shown["attempts"]) == ("succeeded", 1)


def test_resuming_that_cannot_happen_is_warned_of(gpuce):
    def said(*options):
        return gpuce("submit", "--dry-run", "--resume-on", *options, "--", "true").stderr

    assert "give a --time" in said("timeout")
    assert "add timeout" in said("preempted", "--time", "1h")
    assert "cannot act" not in said("timeout,preempted", "--time", "1h")


@pytest.mark.parametrize(
    ("options", "exported", "expected"),
    [
        ({"native": ("--signal=B:USR1@90",)}, "USR2", (10, 150, False)),
        ({"native": ("--signal", "R:sigusr2")}, "", (12, 120, True)),
        ({}, "15@5", (15, 65, True)),
        ({"signal": ("SIGUSR1", 5)}, "USR2", None),
        ({"native": ("--signal=NOSUCH",)}, "", None),
        ({}, "", None),
    ],
)
def test_a_warning_that_slurm_sends_is_known(options, exported, expected):
    warning = slurms_warning(JobSpec(**options), {"SBATCH_SIGNAL": exported})
    assert (warning and tuple(warning.values())) == expected


def test_a_schedulers_end_is_a_time_or_never_or_unknown():
    now = int(time.time())
    assert list(map(timelimit.end_in, [str(now), str(now + 365 * 86400), "", "soon"])) == [
        now,
        inf,
        None,
        None,
    ]
    ends = [timelimit.Asker(f"echo {said}", {}).end() for said in ("1:00:00 0:30", "UNLIMITED 0:30", "")]
    assert now + 3570 <= ends[0] <= time.time() + 3570 and ends[1:] == [inf, None]
