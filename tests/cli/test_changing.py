"""`update`, and `retry` with options. What every target must do is in the contract."""

import pytest

from gpuce import Client, Refused
from gpuce.testing.driver import eventually
from tests.support import jobs
from tests.support.service import serving

SAYS = "--", "sh", "-c", 'echo $GPUCE_GPU_COUNT "${WORD:-}"'


@pytest.fixture
def drained(gpuce):
    gpuce("drain", "local")
    return gpuce


def test_a_change_outlives_the_daemon_and_leaves_the_rest_of_the_sweep_alone(drained):
    first, second = drained.sweep("--param", "n=a,b", "--name", "old-{n}", "--time", "1h", *SAYS)
    drained("update", second, "--gpus", 3, "--name", "new-{n}", "--env", "WORD", env={"WORD": "{n} $x"})
    drained("update", second, "--unset", "time")
    drained.kill_daemon()
    listed = drained.json("ls")
    assert [(job["name"], job["request"]["gpus"], job["request"]["time"]) for job in listed] == [
        ("old-a", 1, 3600),
        ("new-b", 3, None),
    ]
    assert [job["id"] for job in drained.json("ls", "--name", "new-b")] == [second]
    assert drained.json("users")[0]["gpus_wanted"] == 4
    drained("undrain", "local")
    assert (drained.output(first), drained.output(second)) == ("1 \n", "3 b $x\n")
    eventually(lambda: not list(drained.home.rglob("context.json*")), "the variables to be deleted")


def test_a_higher_priority_goes_first_and_a_smaller_request_starts_at_once(gpuce):
    jobs.started(gpuce, gpuce.submit("--gpus", 7, *jobs.gated()))
    order = "--", "sh", "-c", "echo $GPUCE_JOB_ID >>order"
    a, b, c = (gpuce.submit("--gpus", 8, *order) for _ in range(3))
    gpuce("update", b, "--priority", 5)
    gpuce("update", c, "--gpus", 1, "--priority", 9)
    gpuce.output(c)
    jobs.open_gate(gpuce)
    assert jobs.lines(gpuce, "order", 3) == list(map(str, [c, b, a]))


def test_a_sweeps_throttle_is_widened_while_it_runs(gpuce):
    first, *rest = gpuce.sweep("--param", "n=1..3", "--name", "{n}", "--max-running", 1, *jobs.gated())
    jobs.started(gpuce, first)
    said = gpuce("update", f"sweep:{first}", "--max-running", 3)
    assert said.stdout == "updated 3 jobs: 1-3\n"
    for job in rest:
        jobs.started(gpuce, job)


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ([], "what is to change"),
        (["--gpus", 9], "this machine has"),
        (["--gpus", "x"], "not a whole number"),
        (["--signal", "USR1@2h"], "longer --time"),
        (["--share"], "needs --gpu-mem"),
        (["--queue", "long"], "cannot honour --queue"),
        (["--on", "slurm"], "--on cannot be changed"),
        (["--after", 1], "--after cannot be changed"),
        (["--env", "CUDA_VISIBLE_DEVICES=0"], "gpuce sets"),
        (["--env", "NOT_SET_ANYWHERE"], "not set here"),
        (["--unset", "tiem"], "did you mean time"),
    ],
)
def test_a_change_that_a_submission_could_not_have_is_refused_and_changes_nothing(drained, words, complaint):
    job = drained.submit("--time", "1h", *SAYS)
    before = drained.show(job)
    assert complaint in drained.refusal("update", job, *words)
    assert drained.show(job) == before


def test_a_retry_that_is_refused_leaves_the_job_failed(gpuce):
    gpuce.finish(job := gpuce.submit("--", "false"))
    assert "this machine has" in gpuce.refusal("retry", job, "--gpu-mem", "900G")
    assert "`gpuce retry` takes options" in gpuce.refusal("update", job, "--gpus", 2)
    assert (gpuce.show(job)["state"], gpuce.show(job)["attempts"]) == ("failed", 1)


def test_a_retry_names_the_dependants_that_stay_cancelled(gpuce):
    job = gpuce.submit("--", "sh", "-c", '[ "$WORD" ]')
    dependant = gpuce.submit("--after", job, *SAYS)
    gpuce.finish(dependant)
    assert f"`gpuce retry {dependant}`" in gpuce("retry", job).stderr
    gpuce.finish(job)
    assert gpuce("retry", job, dependant, "--env", "WORD=w").stderr == ""
    assert gpuce.output(dependant) == "1 w\n"


def test_name_chooses_jobs_unless_ids_have(gpuce):
    for name in "a", "b":
        gpuce.finish(gpuce.submit("--name", name, "--", "false"))
    assert gpuce.json("retry", "--name", "a")["changed"] == ["1"]
    assert gpuce.json("retry", 2, "--name", "c")["changed"] == ["2"]
    assert gpuce.show(2)["name"] == "c"


def test_what_goes_with_the_gpus_follows_their_number(drained):
    drained.configure('[defaults]\nmem_per_gpu = "100M"\n')
    derived, typed = drained.submit("--gpu-mem", "1G", *SAYS), drained.submit("--mem", "50M", *SAYS)
    drained("update", derived, typed, "--gpus", 2)
    assert [job["request"]["mem"] >> 20 for job in drained.json("ls")] == [200, 50]
    drained("update", derived, "--gpus", 0)
    assert drained.show(derived)["request"]["gpu_mem"] is None


def test_a_script_is_told_of_its_new_cpus(drained):
    script = drained.write(
        "job.sbatch", "#!/bin/sh\n#SBATCH -c 1 -G 1\necho $SLURM_CPUS_PER_TASK $SLURM_JOB_NAME"
    )
    drained("update", job := drained.submit(script), "--cpus", 2, "--name", "fit")
    drained("undrain", "local")
    assert drained.output(job) == "2 fit\n"


@pytest.mark.slow
def test_a_running_job_gets_more_time_and_its_warning_moves_with_it(gpuce):
    script = (
        "trap 'echo warned' USR1; echo >started; sleep 12; echo late; until [ -e gate ]; do sleep 0.1; done"
    )
    job = gpuce.submit("--time", "11s", "--signal", "USR1@1s", "--", "sh", "-c", script)
    jobs.lines(gpuce, "started")
    gpuce("update", job, "--time", "1h")
    eventually(lambda: "late" in gpuce("logs", job).stdout)
    assert "has run for" in gpuce.refusal("update", job, "--time", "2s")
    jobs.open_gate(gpuce)
    assert gpuce.output(job) == "late\n"


def test_a_sweeps_running_jobs_are_left_and_that_is_said(gpuce):
    first, second = gpuce.sweep("--gpus", 8, "--param", "n=1,2", "--name", "{n}", *jobs.gated())
    jobs.started(gpuce, first)
    result = gpuce.json("update", f"sweep:{first}", "--gpus", 4)
    assert result["changed"] == [str(second)] and "job 1" in result["warnings"][0]
    assert [job["request"]["gpus"] for job in gpuce.json("ls")] == [8, 4]


def test_retries_are_added_to_a_running_job(gpuce):
    jobs.started(gpuce, job := gpuce.submit(*jobs.gated(status=3)))
    gpuce("update", job, "--retries", 1)
    jobs.open_gate(gpuce)
    assert gpuce.finish(job)["attempts"] == 2


def test_python_and_rest_change_jobs_within_what_the_token_allows(drained):
    with serving(drained) as url:
        client = Client(server=url, token=drained("token", "create").stdout.strip())
        job = client.submit(["sh", "-c", "echo $GPUCE_GPU_COUNT $WORD"], time="1h")
        assert client.update(job, gpus=2, env={"WORD": "far"}, unset="time") == 1
        with pytest.raises(Refused, match="does not let remote jobs use --mount"):
            client.update(job, image="x", mount="/etc")
        with pytest.raises(Refused, match="only for jobs from this machine"):
            client.update(job, notify_command="id")
        scopes = "--scope", "compute.read", "--scope", "compute.modify"
        modest = Client(server=url, token=drained("token", "create", *scopes).stdout.strip())
        assert modest.update(job, priority=1) == 1
        with pytest.raises(Refused, match=r"compute\.create"):
            modest.update(job, env={"LD_PRELOAD": "x"})
        drained("undrain", "local")
        assert client.wait(job)[0].request["time"] is None
        assert client.logs(job).stdout == "2 far\n"


def test_a_running_job_keeps_a_name_that_its_log_is_called_by(gpuce):
    named = gpuce.submit("--name", "a", "--stdout", "{name}.out", *jobs.gated())
    plain = gpuce.submit("--name", "a", *jobs.gated())
    for job in named, plain:
        jobs.started(gpuce, job)
    assert "--name cannot change" in gpuce.refusal("update", named, "--name", "b")
    gpuce("update", plain, "--name", "b")
    assert [job["name"] for job in gpuce.json("ls")] == ["a", "b"]


def test_a_new_name_is_bounded_for_each_job_of_a_sweep(drained):
    first, _ = drained.sweep("--param", f"n=a,{'b' * 900}", "--", "echo", "{n}")
    assert "--name" in drained.refusal("update", f"sweep:{first}", "--name", "{n}" * 100)
    assert drained.json("ls")[1]["name"] == "echo"


def test_a_token_changes_what_a_job_runs_only_on_a_target_that_it_could_submit_to(drained):
    job = drained.submit(*SAYS)
    drained.configure('[targets.far]\nkind = "slurm"\n')
    with serving(drained) as url:
        client = Client(server=url, token=drained("token", "create").stdout.strip())
        assert client.update(job, priority=1) == 1
        with pytest.raises(Refused, match="does not offer the target 'local'"):
            client.update(job, env={"LD_PRELOAD": "x"})


def test_python_is_warned_as_the_command_would_warn(gpuce):
    job = gpuce.submit("--", "false")
    gpuce.finish(dependant := gpuce.submit("--after", job, "--", "true"))
    with serving(gpuce) as url, pytest.warns(UserWarning, match=f"`gpuce retry {dependant}`"):
        Client(server=url, token=gpuce("token", "create").stdout.strip()).retry(job)
