import psutil
import pytest

from gpuce.testing.driver import eventually
from tests.support.jobs import alive, gated, lines, open_gate, started, states


def test_cancel_ends_every_kind_of_child(gpuce):
    script = (
        "sleep 1000 & echo $! >> children; (setsid sleep 1000 & echo $! >> children); "
        "sh -c 'trap \"\" TERM; echo $$ >> children; exec sleep 1000' & wait"
    )
    job = gpuce.submit("--grace", "0.3s", "--retries", 2, "--", "sh", "-c", script)
    children = [psutil.Process(int(pid)) for pid in lines(gpuce, "children", 3)]
    gpuce("cancel", job)
    ended = gpuce.finish(job)
    assert not any(map(alive, children))
    assert (ended["state"], ended["attempts"]) == ("cancelled", 1)
    assert "nothing to cancel" in gpuce("cancel", job).stderr


def test_hold_release_and_priority_decide_the_order(gpuce, standin):
    standin.resize(1)
    gpuce("drain", "local")
    note = "--", "sh", "-c", "echo $GPUCE_JOB_ID >> order"
    held, low, plain, high = (gpuce.submit("--priority", priority, *note) for priority in (9, -1, 0, 5))
    assert gpuce("hold", held).stdout == f"held job {held}\n"
    assert "`gpuce hold`" in gpuce.refusal("suspend", plain)
    gpuce("undrain", "local")
    gpuce("wait", low, plain, high)
    assert gpuce.json("release", "--state", "held")["changed"] == [str(held)]
    assert lines(gpuce, "order", 4) == [str(job) for job in (high, plain, low, held)]


@pytest.mark.slow
def test_a_suspended_job_keeps_its_card_through_a_restart(gpuce):
    job = gpuce.submit("--", "sh", "-c", "echo $$ > pid; exec sleep 1000")
    program = psutil.Process(int(lines(gpuce, "pid")[0]))
    assert "`gpuce suspend`" in gpuce.refusal("hold", job)
    gpuce("suspend", job)
    eventually(lambda: program.status() == psutil.STATUS_STOPPED)
    gpuce.kill_daemon()
    assert (states(gpuce), gpuce.json("gpus")[0]["jobs"]) == (["suspended"], [job])
    gpuce("resume", job)
    eventually(lambda: program.status() != psutil.STATUS_STOPPED)
    gpuce("suspend", job)
    gpuce("cancel", job)
    assert gpuce.finish(job)["signal"] == 15


@pytest.mark.slow
def test_retries_keep_the_id_and_append_to_the_logs(gpuce):
    job = gpuce.submit("--retries", 1, "--", "sh", "-c", "echo $GPUCE_ATTEMPT; test $GPUCE_ATTEMPT = 4")
    assert "exited with status 1" in gpuce("wait", job, status=1).stderr
    gpuce("retry", job)
    assert gpuce.output(job) == "1\n2\n3\n4\n"
    assert "cannot retry" in gpuce.refusal("retry", job)


def test_dependencies_wait_cancel_and_come_back_with_a_retry(gpuce):
    first = gpuce.submit("--", "sh", "-c", "until [ -e gate ]; do sleep 0.1; done; test $GPUCE_ATTEMPT = 2")
    second = gpuce.submit("--after", first, "--", "true")
    third = gpuce.submit("--after", second, "--", "true")
    anyway = gpuce.submit("--after-any", f"{first},{third}", "--", "true")
    assert f"waits for job {first}" in gpuce("why", second).stdout
    open_gate(gpuce)
    gpuce("wait", anyway)
    assert states(gpuce) == ["failed", "cancelled", "cancelled", "succeeded"]
    assert gpuce.show(third)["reason_code"] == "dependency"
    assert "retry that one too" in gpuce.refusal("retry", third)
    gpuce("retry", "--all")
    gpuce("wait", f"{first}-{anyway}")


def test_jobs_are_chosen_by_range_sweep_name_and_state_and_purged_with_their_files(gpuce):
    gpuce("drain", "local")
    gpuce.sweep("--param", "n=1..6", "--name", "part{n}", "--", "true", env={"TOKEN": "hush"})
    other = gpuce.submit("--", "true")
    assert gpuce("cancel", "1-2", 4).stdout == "cancelled 3 jobs: 1-2, 4\n"
    assert gpuce("hold", "--name", "part3").stdout == "held job 3\n"
    assert [job["id"] for job in gpuce.json("ls", "sweep:2", "--state", "waiting")] == [5, 6]
    assert "cancel it first" in gpuce.refusal("purge", 5)
    for words, message in [
        (["cancel"], "which jobs?"),
        (["cancel", 99], "no job 99"),
        (["cancel", "x"], "not a job's id"),
        (["ls", "--state", "faild"], "did you mean failed?"),
        (["wait", "--name", "prat1"], "no job is named"),
        (["show", "sweep:1"], "several jobs"),
        (["drain", 99], "neither a device nor a target"),
    ]:
        assert message in gpuce.refusal(*words)

    gpuce("release", "--all")
    gpuce("undrain", "local")
    gpuce("wait", "--all")
    gpuce("purge", "sweep:1")
    assert [job["id"] for job in gpuce.json("ls")] == [other]
    assert {path.stem for path in gpuce.home.glob("[js]*/0/*")} == {str(other)}
    assert "purged" in gpuce.refusal("show", 1)


@pytest.mark.slow
def test_a_sweep_runs_no_more_at_once_than_it_may(gpuce):
    jobs = gpuce.sweep("--param", "n=0,0,0", "--max-running", 2, *gated("{n}"))
    started(gpuce, jobs[1])
    assert gpuce.show(jobs[2])["reason_code"] == "throttled"
    open_gate(gpuce)
    gpuce("wait", *jobs)


def test_jobs_are_chosen_by_how_long_ago_they_ended(gpuce):
    gpuce("submit", "--wait", "--param", "n=1..2", "--", "echo", "{n}")
    unfinished = gpuce.submit("--", "sleep", 1000)
    assert "--older-than" in gpuce.refusal("purge", "--older-than", "30")
    assert gpuce.json("purge", "--older-than", "30d")["count"] == 0
    assert [job["id"] for job in gpuce.json("ls", "--older-than", "0s")] == [1, 2]
    assert gpuce.json("purge", "--older-than", "0s")["changed"] == ["1-2"]
    assert [job["id"] for job in gpuce.json("ls", "--all")] == [unfinished]
