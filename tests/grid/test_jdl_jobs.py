"""JDL jobs and their sandboxes, through the real command."""

import json
from pathlib import Path

import pytest

from gpuce.daemon.request import Request
from gpuce.formats.jdl import parse_jdl
from gpuce.model.errors import Refused
from gpuce.model.job import Principal
from gpuce.settings import Settings
from gpuce.submitting import submission
from gpuce.targets.target import EVERYWHERE
from gpuce.testing.driver import eventually
from tests.support import needs


def submit(gpuce, text, *options, **how):
    return gpuce.submit(*options, gpuce.write("job.jdl", text), **how)


def fetch(gpuce, job):
    return {Path(path).name: (gpuce.folder / path).read_text() for path in gpuce.json("output", job)}


@pytest.mark.slow
def test_creams_own_gpu_job_runs_unchanged(gpuce):
    jdl = needs.public("jdl/cream-gpu-amber.jdl")
    for how in ["--dry-run"], []:
        assert "test_gpu.sh: No such file" in gpuce.refusal("submit", *how, jdl)
    gpuce.write("test_gpu.sh", "echo $CUDA_VISIBLE_DEVICES; echo e >&2; echo m >min.out; echo h >heat.out\n")
    job = gpuce.submit(jdl)
    shown = gpuce.finish(job)
    assert (shown["state"], shown["request"]["gpu_mode"]) == ("succeeded", "exclusive_process")
    gpuce("output", job, "--dir", "results/amber")
    files = {path.name: path.read_text() for path in (gpuce.folder / "results/amber").iterdir()}
    assert files == {"out.out": "0,1\n", "err.err": "e\n", "min.out": "m\n", "heat.out": "h\n"}


def test_a_job_gets_what_its_file_says_and_no_more(gpuce):
    gate = gpuce.submit("--gpus", 0, "--", "sh", "-c", "until test -e open; do sleep 0.05; done")
    gpuce.write("run.sh", 'printf "%s|" "$@" "$(cat - *.dat early)" "$A" "$B" "$C" "$D" "$SECRET" "$USER"')
    gpuce.write("before.sh", "echo $1 >early; echo from the prologue")
    for name in "in", "1.dat", "2.dat":
        gpuce.write(name, f"{name} ")
    job = submit(
        gpuce,
        r"""Executable = "run.sh"; Arguments = "'a b' c\\\&d $A `echo e`"; StdInput = "in";
        InputSandbox = {"run.sh", "before.sh", "$HERE/in", "*.dat"}; StdOutput = "logs/out";
        Environment = {"A=one", "B=$A and $GPUCE_GPU_COUNT", "C='[(1, 2)]'", "D=$A"};
        Prologue = "before.sh"; PrologueArguments = "$A"; Epilogue = "/bin/cp"; EpilogueArguments = "early late";
        OutputSandbox = {"logs/out", "l*e", "never"}; VirtualOrganisation = "dteam"; GPUNumer = 1""",
        *("--after", gate, "--env", "D=$typed"),
        env={"SECRET": "x", "HERE": str(gpuce.folder)},
    )
    assert "still waiting" in gpuce.refusal("output", job)
    assert "has no sandbox" in gpuce.refusal("output", gate)
    gpuce.write("in", "changed after submission")
    (gpuce.folder / "run.sh").unlink()
    gpuce.kill_daemon()
    gpuce.write("open", "")

    shown = gpuce.finish(job)
    printed = f"a b|c&d|one|e|in 1.dat 2.dat one|one|one and 0|[(1, 2)]|$typed||{shown['user']}|"
    assert fetch(gpuce, job) == {"out": printed, "late": "one\n"}
    assert (shown["state"], shown["vo"], shown["gpus"]) == ("succeeded", "dteam", [])
    assert "did you mean GPUNumber?" in shown["warnings"][0]
    assert shown["warnings"][1:] == ["the job made no output file never"]
    assert gpuce("logs", job).stderr == "from the prologue\n"
    gpuce("purge", job)
    assert not list(gpuce.home.rglob("*.dat"))


@pytest.mark.slow
def test_each_job_of_a_sweep_has_its_own_folder_and_a_key_repeats(gpuce):
    gpuce.write("data", "0")
    jdl = 'Executable = "/bin/echo"; Arguments = "{n} >>data"; InputSandbox = "data"; OutputSandbox = "data"'
    words = "--key", "k", "--param", "n=1,2", gpuce.write("job.JDL", jdl)
    jobs = gpuce.sweep("--wait", *words)
    assert [fetch(gpuce, job) for job in jobs] == [{"data": "01\n"}, {"data": "02\n"}]
    (gpuce.folder / "data").unlink()
    assert gpuce.sweep(*words) == jobs


def test_refusals_use_the_files_words_and_leave_nothing(gpuce):
    gpuce.write("data", "")
    for attributes, message in {
        'QueueName = "long"': "the target local cannot honour QueueName",
        'InputSandbox = {"data", "state"}': "is not a plain file",
        'InputSandbox = "data"; StdOutput = "data"': "both an input and",
        'InputSandbox = "http://127.0.0.1/..%2Fx"': "does not end in a file's name",
        'InputSandbox = "srm://127.0.0.1/x"': "x: gpuce does not speak srm",
        'InputSandbox = "data"; GPUNumber = 9': "the job needs 9",
    }.items():
        assert message in gpuce.refusal(
            "submit", gpuce.write("job.jdl", f'Executable = "/bin/x"; {attributes}')
        )
    assert gpuce.json("ls", "--all") == []
    assert not list(gpuce.home.rglob("data"))


@pytest.mark.slow
def test_a_default_model_does_not_hinder_a_job_with_no_gpu(gpuce):
    gpuce.configure('[defaults]\ngpu_model = "a100"\n')
    assert gpuce.output(submit(gpuce, 'Executable = "/bin/echo"; Arguments = "hi"')) == "hi\n"


@pytest.mark.slow
def test_each_way_to_fail_is_named_and_keeps_what_was_made(gpuce):
    private = gpuce.write("private", "not the job's")

    def job(script, more=""):
        start = f'Executable = "/bin/sh"; Arguments = {json.dumps(f"-c {script!r}")};'
        return submit(gpuce, f'{start} OutputSandbox = {{"made", "*/other"}}; {more}')

    made = {"made": ""}
    cases = [
        (job("touch made; exit 3"), "exit_code", "exited with status 3", made),
        (job("touch made", 'Prologue = "/bin/false"'), "prologue", "its prologue exited with status 1", {}),
        (job("touch made", 'Epilogue = "/bin/false"'), "epilogue", "its epilogue exited with status 1", made),
        (job(f"ln -s {private} made"), "transfer", "made leads out of the job's folder", {}),
        (
            job(f"touch made {gpuce.folder}/other; ln -s {gpuce.folder} d"),
            "transfer",
            "d/other leads out",
            made,
        ),
        (job("mkfifo made"), "transfer", "made: it is not a plain file", {}),
        (
            job("touch made", 'OutputSandboxBaseDestURI = "file:///proc/none"'),
            "transfer",
            "output made",
            made,
        ),
    ]
    for number, code, reason, files in cases:
        shown = gpuce.finish(number)
        assert (shown["state"], shown["reason_code"]) == ("failed", code)
        assert reason in shown["reason"]
        if files:
            assert fetch(gpuce, number) == files
        else:
            assert "gathered no output" in gpuce("output", number, status=1).stderr

    number = job("touch made; sleep 600", 'Epilogue = "/bin/rm"; EpilogueArguments = "made"')
    eventually(Path(gpuce.show(number)["cwd"], "made").exists)
    gpuce("cancel", number)
    assert (gpuce.finish(number)["state"], fetch(gpuce, number)) == ("cancelled", made)


@pytest.mark.slow
def test_a_second_attempt_follows_no_link_that_the_first_left(gpuce):
    private = gpuce.write("private", "untouched")
    gpuce.write("data", "input")
    start = 'Executable = "/bin/echo"; InputSandbox = "data"; StdOutput = "out";'
    jobs = [
        submit(gpuce, f'{start} Arguments = "x; ln -sf {private} {name}; exit 1"', "--retries", 1)
        for name in ("data", "out")
    ]
    assert [gpuce.finish(job)["reason_code"] for job in jobs] == ["exit_code", "transfer"]
    assert private.read_text() == "untouched"


def test_a_target_with_no_sandboxes_takes_only_a_job_that_needs_none():
    def fit(attributes):
        parts = parse_jdl(f'Executable = "/bin/x"; {attributes}', "job.jdl")
        request = Request(submission({}, **parts), Settings(), "local")
        return request.fit(EVERYWHERE | {"gpus"}), request.spec.sandbox

    assert fit('GPUNumber = 2; Environment = "A=1"') == ([], None)
    refused, _ = fit('InputSandbox = "a"; StdOutput = "b"; Epilogue = "a"; GPUMode = "default"')
    assert refused == ["InputSandbox", "Epilogue", "StdOutput", "GPUMode"]


def test_a_proven_identity_cannot_be_replaced():
    request = Request(
        submission({}, **parse_jdl('Executable = "/x"; VirtualOrganisation = "a"', "")), Settings(), "local"
    )
    assert request.owner(Principal(1)) == Principal(1, vo="a")
    assert request.owner(Principal(1, "/CN=x", "a")) == Principal(1, "/CN=x", "a")
    with pytest.raises(Refused, match="not yours"):
        request.owner(Principal(1, "/CN=x", "b"))


@pytest.mark.slow
def test_an_output_folder_is_sent_whole_and_never_onto_one_file(gpuce):
    def job(destination):
        gpuce.write("make", "mkdir -p runs/a; echo 1 > runs/one; echo 2 > runs/a/two")
        start = 'Executable = "/bin/sh"; Arguments = "make"; InputSandbox = "make"; OutputSandbox = "runs";'
        return gpuce.finish(submit(gpuce, f"{start} {destination}"))

    assert job(f'OutputSandboxBaseDestURI = "file://{gpuce.folder}"')["state"] == "succeeded"
    assert [(gpuce.folder / name).read_text() for name in ("runs/one", "runs/a/two")] == ["1\n", "2\n"]

    assert job(f'OutputSandboxBaseDestURI = "file://{gpuce.folder}/to"')["reason_code"] == "transfer"
    piled = job(f'OutputSandboxDestURI = "file://{gpuce.folder}/to"')
    assert piled["state"] == "failed" and "runs is 2 files, and its destination is one" in piled["reason"]
    assert not (gpuce.folder / "to").exists()
    assert fetch(gpuce, piled["id"]) == {"one": "1\n", "two": "2\n"}
