"""`show`, `show --toml` and `--dry-run` each give all that was asked for."""

import re
import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuce.formats.optiontext import as_typed
from gpuce.model.units import parse_duration, parse_size
from tests.support.service import serving

AWKWARD = 'a "b" \\n \'c\'\n\t\x1b[2J\x7f é 🙂 \u202e """ {id} ${x} # [t]'
MANY = (
    *("--gpus", 2, "--gpu-mem", "10.3G", "--time", "1h30m15s", "--signal", "USR1@2m", "--grace", "0.25s"),
    *("--retries", 3, "--resume-on", "timeout,preempted", "--priority=-4", "--stdout", "{id}-{name}.log"),
    *("--clean-env", "--env", "TOKEN=s3cret"),
)


@pytest.fixture
def idle(gpuce):
    gpuce("drain", "local")
    return gpuce


def again(gpuce, word, **options):
    """The jobs that its job file makes."""
    gpuce.write("again.toml", gpuce("show", word, "--toml").stdout)
    return [gpuce.show(job) for job in gpuce.sweep("again.toml", **options)]


def asked(job):
    return {key: job[key] for key in ("command", "name", "cwd", "params", "request", "options")}


@given(st.integers(1, 1 << 44), st.integers(1, 10**10))
def test_sizes_and_times_read_back_exactly(size, milliseconds):
    assert parse_size(as_typed("mem", size)) == size
    assert parse_duration(as_typed("time", milliseconds / 1000)) == pytest.approx(
        milliseconds / 1000, abs=1e-9
    )


def test_a_job_file_submits_the_job_again_as_it_now_stands(idle):
    first = idle.submit("--", "true")
    words = "--name", AWKWARD, "--after", first, "--key", "k", "--notify-command", "cat >told"
    job = idle.submit(*MANY, *words, "--", "echo", AWKWARD, "")
    idle("update", job, "--cpus", 1, "--unset", "priority", "--env", "MORE=s3cret")
    (twin,) = again(idle, job, env={"TOKEN": "x", "MORE": "y"})
    assert twin["id"] != job and asked(twin) == asked(idle.show(job))
    text = (idle.folder / "again.toml").read_text()
    assert "s3cret" not in text and text.replace("\n", "").isprintable()
    said = tomllib.loads(text)
    assert (said["env"], said["after"], said["cpus"]) == (
        ["TOKEN", "MORE"],
        ["1"],
        1,
    ) and "priority" not in said


def test_a_job_that_has_run_keeps_its_variables_names_and_loses_its_wait_and_urls(gpuce):
    words = "--after", gpuce.submit("--", "true"), "--env", "A=s3cret"
    gpuce.finish(job := gpuce.submit(*words, "--", "true"))
    said = tomllib.loads(text := gpuce("show", job, "--toml").stdout)
    assert said["env"] == ["A"] and "after" not in said and 'after = ["1"]' in text
    gpuce("drain", "local")
    job = gpuce.submit("--notify", "json://me:s3cret@127.0.0.1:1/hook", "--", "true")
    text = gpuce("show", job, "--toml").stdout
    assert "notify" not in tomllib.loads(text) and "s3cret" not in text + gpuce("show", job).stdout
    gpuce("update", job, "--unset", "notify")


def test_a_sweep_and_one_of_its_jobs(idle):
    params = "--param", "opt.lr=0.1,1..3,a\\,b", "--param", "seed=1..4"
    jobs = idle.sweep(*params, "--name", "s{seed}", "--", "echo", "{opt.lr}", "{id}")
    twins = again(idle, "sweep:1")
    assert [twin["params"] for twin in twins] == [idle.show(job)["params"] for job in jobs]
    assert 'seed = "1..4"' in (idle.folder / "again.toml").read_text()
    (twin,) = again(idle, jobs[-1])
    assert (twin["command"], twin["name"]) == (["echo", "a,b", str(twin["id"])], "s4")


def test_a_sweep_from_a_table(idle):
    idle.write("runs.csv", 'name;Learning rate;net\nfirst;0,1;a\nsecond;"1..3";b\n')
    jobs = idle.sweep("--params", "runs.csv", "--param", "seed=1,2", "--", "echo", "{net}{seed}")
    assert list(map(asked, again(idle, "sweep:1"))) == [asked(idle.show(job)) for job in jobs]
    assert list(map(asked, again(idle, jobs[-1]))) == [asked(idle.show(jobs[-1]))]


def test_a_line_a_script_and_a_sandbox(gpuce):
    (line,) = gpuce.sweep("--commands", "-", "--param", "n=7", input="echo {n} {id} | cat\n")
    assert gpuce.output(again(gpuce, line)[0]["id"]) == "7 {id}\n"
    assert "--commands" in gpuce.refusal("show", f"sweep:{line}", "--toml")
    gpuce.write("plain.sh", "#!/bin/sh -e\necho $1\n")
    assert gpuce.output(again(gpuce, gpuce.submit("plain.sh", "word"))[0]["id"]) == "word\n"
    (gpuce.folder / "data/deep").mkdir(parents=True)
    gpuce.write("data/deep/x", "x\n")
    boxed = gpuce.submit(
        "--input", "data", "--input", "plain.sh", "--output", "*.out", "--", "cat", "data/deep/x"
    )
    (twin,) = again(gpuce, boxed)
    assert gpuce.output(twin["id"]) == "x\n" and twin["options"] == gpuce.show(boxed)["options"]


def test_what_a_job_file_cannot_say_is_refused(idle):
    idle.write("job.sbatch", "#!/bin/sh\n#SBATCH --gpus=1\ntrue\n")
    assert "`gpuce submit job.sbatch`" in idle.refusal("show", idle.submit("job.sbatch"), "--toml")
    idle.write("job.jdl", '[Executable = "/bin/cat"; StdInput = "job.jdl"; InputSandbox = {"job.jdl"};]')
    assert "JDL" in idle.refusal("show", idle.submit("job.jdl"), "--toml")
    assert "not UTF-8" in idle.refusal("show", idle.submit("--", "echo", "caf\udce9"), "--toml")


def test_a_remote_jobs_file_names_nothing_of_the_server(gpuce):
    gpuce.write("in.txt", "sent\n")
    with serving(gpuce) as url:
        far = {"GPUCE_SERVER": url, "BEARER_TOKEN": gpuce("token", "create").stdout.strip()}
        job = gpuce.submit("--input", "in.txt", "--", "cat", "in.txt", env=far)
        text = gpuce("show", job, "--toml", env=far).stdout
        assert str(gpuce.folder) not in text
        assert gpuce.output(gpuce.submit(gpuce.write("again.toml", text), env=far)) == "sent\n"


def test_a_snapshot_is_shown_and_its_job_file_names_the_live_folder(idle):
    (project := idle.folder / "project").mkdir()
    job = idle.show(idle.submit("--snapshot", "--cwd", project, "--", "true"))
    assert (
        re.search(f"^snapshot +{job['snapshot']}$", idle("show").stdout, re.M)
        and job["snapshot"] in job["cwd"]
    )
    said = tomllib.loads(idle("show", "--toml").stdout)
    assert (said["cwd"], said["snapshot"]) == (str(project), True)


def test_show_has_every_option_and_the_result(gpuce):
    words = (
        *MANY,
        "--after",
        gpuce.submit("--", "true"),
        "--",
        "sh",
        "-c",
        """echo '{"acc": 1}' >$GPUCE_RESULT""",
    )
    gpuce.finish(gpuce.submit(*words))
    rows = dict(re.split("  +", line, maxsplit=1) for line in gpuce("show").stdout.splitlines())
    expected = {"retries": "3", "signal": "USR1@2m", "after": "1", "env": "TOKEN", "result": '{"acc": 1}'}
    assert rows.items() >= expected.items() and "s3cret" not in str(rows)


@pytest.mark.parametrize("target", ["local", "slurm", "htcondor"])
def test_a_dry_run_has_the_command_the_logs_and_every_option(idle, target):
    idle.submit("--", "true")
    words = "--time", "1h", "--signal", "USR1@2m", "--retries", 3, "--after", 1, "--env", "TOKEN=s3cret"
    command = "--stdout", "{id}.log", "--name", "a\nb", "--", "python", "train.py"
    text = idle("submit", "--dry-run", "--on", target, *words, *command).stdout
    assert {"# command:  python train.py", f"# stdout:   {idle.folder}/2.log", "# name:     a\\nb"} <= set(
        text.splitlines()
    )
    assert "--env TOKEN --after 1 --retries 3 --signal USR1@2m" in text and "s3cret" not in text


def test_a_dry_run_of_jdl_has_its_files(gpuce):
    gpuce.write("in.txt", "")
    files = 'InputSandbox = {"in.txt"}; OutputSandbox = {"out"}; StdInput = "in.txt"; StdOutput = "out";'
    text = gpuce("submit", "--dry-run", gpuce.write("job.jdl", f'[Executable = "/bin/cat"; {files}]')).stdout
    assert f"--input {gpuce.folder}/in.txt --output out" in text and "# stdin:    ./in.txt" in text
    assert re.search(r"# stdout: .*/out\n", text)
