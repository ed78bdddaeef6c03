import json
import os
import sys
from pathlib import Path

import pytest

from tests.support.jobs import gated, lines, open_gate, started

EXAMPLE = Path(__file__).parents[2] / "examples/train.toml"


def commands(gpuce, *words, **options):
    return [job["command"] for job in gpuce.json("submit", "--dry-run", *words, **options)]


def test_arguments_variables_and_paths_arrive_byte_for_byte(gpuce):
    odd = os.fsdecode(b"caf\xe9\xff")
    words = ["a b", "", "$USER", 'x"y', "{}", "one\ntwo", odd, "--", "é"]
    (gpuce.folder / odd).mkdir()
    command = "--", "sh", "-c", 'printf "%s|" "$@" "$NAMED" "$INHERITED" "${PWD##*/}"', "sh", *words
    options = "--name", odd, "--cwd", odd, "--env", f"NAMED={odd}"
    expected = "|".join([*words, odd, odd, odd, ""])
    job = gpuce.submit(*options, *command, env={"INHERITED": odd})
    assert gpuce.output(job) == expected
    in_ascii = {"INHERITED": odd, "LC_ALL": "C", "PYTHONUTF8": "0"}
    assert gpuce("run", *options, *command, env=in_ascii).stdout == expected
    assert gpuce("submit", "--wait", *options, *command, env=in_ascii).stdout == "3\n"
    assert gpuce("logs", 3).stdout == expected
    assert "caf\\xe9\\xff" in gpuce("ls", "--name", odd).stdout
    assert "one\\ntwo" in gpuce("show", job).stdout


def test_a_sweep_fills_in_arguments_names_variables_and_paths(gpuce):
    sweep = "--param", "lr=0.1,a\\,b", "--param", "seed=1..2", "--name", "t{seed}", "--env", "LR={lr}"
    paths = "--stdout", "out/{name}-{lr}.txt", "--stderr", "all.err"
    (gpuce.folder / "out").mkdir()
    script = "echo $LR {seed} {other} ${seed}; echo {seed} >&2"
    jobs = gpuce.json("submit", "--wait", *sweep, *paths, "--", "sh", "-c", script)
    assert [(job["sweep"], *job["params"].values()) for job in jobs] == [
        (1, lr, seed) for lr in ("0.1", "a,b") for seed in "12"
    ]
    assert lines(gpuce, "out/t2-a,b.txt") == ["a,b 2 {other}"]
    assert sorted(lines(gpuce, "all.err", 4)) == ["1", "1", "2", "2"]


@pytest.mark.slow
def test_files_as_windows_saves_them_work_like_clean_ones(gpuce):
    def save(name, text):
        return gpuce.write(name, text.replace("\n", "\r\n").encode("utf-16"))

    save("config.toml", '[defaults]\ntime = "1h"\n')
    save(
        "job.toml",
        'command = ["printenv", "A", "B", "C"]\ngpus = 2\nenv_file = "vars"\n[env]\nB = 2\nC = 3\n',
    )
    save("vars", '# mine\n\nexport A="x y"\n')
    job = gpuce.submit("--gpus", 3, "--env", "C=4", "job.toml")
    assert gpuce.output(job) == "x y\n2\n4\n"
    request = gpuce.show(job)["request"]
    assert (request["gpus"], request["time"]) == (3, 3600)

    save("list", "# two jobs\necho one | cat\n\n  echo two\n")
    assert [gpuce.output(job) for job in gpuce.sweep("--commands", "list")] == ["one\n", "two\n"]
    assert commands(gpuce, "--commands", "-", input="echo three") == [["bash", "-c", "echo three"]]


def test_a_dry_run_shows_the_jobs_and_stores_none(gpuce):
    assert len(commands(gpuce, EXAMPLE)) == 6
    assert gpuce("submit", "--dry-run", "--", "echo", "a b").stdout.endswith("\necho 'a b'\n")
    assert gpuce("ls").stdout == "no jobs\n"


@pytest.mark.slow
def test_a_wrong_job_is_refused_with_its_cause(gpuce):
    gpuce.write("typo.toml", 'command = ["true"]\ngpu_modell = "a100"')
    for words, message in [
        (["--gpus", 9], "this machine has 8 x NVIDIA A100-SXM4-40GB (40G)"),
        (["--cpus", 99999], "CPUs, and this machine has"),
        (["--mem", "900T"], "of memory, and this machine has"),
        (["--mem", 8], "a number and a unit"),
        (["--time", "10:00"], "hours or minutes"),
        (["--cwd", "nowhere"], "there is no folder"),
        (["--stdout", "nowhere/log"], "there is no folder"),
        (["--after", 7], "no job 7"),
        (["--gpu-modell", "a100"], "did you mean --gpu-model?"),
        (["typo.toml"], "did you mean gpu_model?"),
        (["absent.toml"], "cannot read absent.toml"),
        (["--param", "lr=1,2"], "lr is not used"),
        (["--param", "a=1..2000", "--param", "b=1..2000"], "at most 1,000,000 jobs"),
        (["--env-file", "/dev/zero"], "limit of 4 MiB"),
        (["--env", "UNSET"], "UNSET is not set"),
        (["--env", "CUDA_VISIBLE_DEVICES=0"], "gpuce sets CUDA_VISIBLE_DEVICES itself"),
        (["--signal", "USR1@2m"], "--time"),
        (["--native", "--exclusive"], "write --native=VALUE"),
        (["--on", "locall"], "did you mean local?"),
        (["--queue", "long"], "cannot honour --queue"),
    ]:
        refusal = gpuce.refusal("submit", *words, "--", "true")
        assert message in refusal and refusal.count("\n") <= 2
    assert "there is no command" in gpuce.refusal("submit")
    assert gpuce.json("ls") == []

    gpuce.configure("[idle]\nmax_temprature = 90")
    assert "did you mean max_temperature?" in gpuce.refusal("submit", "--", "true")
    assert "max_temprature" in gpuce("doctor", status=1).stdout
    gpuce.configure('[site]\nbenchmark_type = "HS06"')
    assert "is not one of hepscore23, hepspec, si2k" in gpuce.refusal("submit", "--", "true")


def test_a_global_option_after_the_command_is_shown_its_place(gpuce):
    assert "as in `gpuce --pretend N submit ...`" in gpuce.refusal("submit", "--pretend", 2, "--", "true")
    assert "as in `gpuce --pretend N gpus ...`" in gpuce.refusal("gpus", "--pretend=2")
    assert "as in `gpuce --server URL ls ...`" in gpuce.refusal("ls", "--server", "URL")


def test_a_key_returns_the_same_jobs_and_refuses_others(gpuce):
    words = "--key", "night", "--param", "n=1..2", "--", "echo", "{n}"
    assert gpuce.sweep(*words) == [1, 2]
    gpuce.kill_daemon()
    assert gpuce.sweep(*words) == [1, 2]
    assert "which is different" in gpuce.refusal("submit", *words, "more")


@pytest.mark.slow
def test_a_job_is_told_about_itself_and_may_have_nothing_else(gpuce):
    script = "import json, os; print(json.dumps(dict(os.environ)))"
    options = "--clean-env", "--env", "KEPT", "--cpus", 1, "--gpus", 2
    job = gpuce.submit(*options, "--", sys.executable, "-c", script, env={"KEPT": "1", "DROPPED": "1"})
    seen = json.loads(gpuce.output(job))
    assert "DROPPED" not in seen and seen["MASTER_PORT"] == seen["GPUCE_PORT"]
    ones = "KEPT", "GPUCE_JOB_ID", "GPUCE_ATTEMPT", "OMP_NUM_THREADS", "PYTHONUNBUFFERED"
    assert ([seen[name] for name in ones], seen["GPUCE_GPU_COUNT"]) == (["1"] * 5, "2")

    gpuce.sweep("--param", "n=1..8", "--", "sh", "-c", "echo $GPUCE_PORT >> ports; exec sleep 100{n}")
    assert len(set(lines(gpuce, "ports", 8))) == 8


@pytest.mark.slow
def test_cpus_and_memory_are_reservations(gpuce):
    memory = f"{os.sysconf('SC_PHYS_PAGES') * os.sysconf('SC_PAGE_SIZE') >> 20}M"
    started(gpuce, gpuce.submit("--cpus", os.cpu_count(), "--mem", memory, *gated()))
    jobs = [gpuce.submit(*words, "--", "true") for words in (["--cpus", 1], ["--mem", "1G"])]
    gpuce("run", "--", "true")
    assert [gpuce.show(job)["reason_code"] for job in jobs] == ["cpus", "memory"]
    open_gate(gpuce)
    gpuce("wait", *jobs)


def test_a_job_is_warned_and_then_stopped_at_its_time_limit(gpuce):
    limits = "--time", "3s", "--signal", "USR1@0.5s", "--grace", "30s"
    script = "trap 'echo warned' USR1; trap 'echo stopped; exit 0' TERM; while :; do sleep 0.1; done"
    ended = gpuce.finish(gpuce.submit(*limits, "--", "sh", "-c", script))
    assert (ended["state"], ended["reason_code"], ended["exit_code"]) == ("failed", "timeout", 0)
    assert gpuce("logs", ended["id"]).stdout == "warned\nstopped\n"


def test_logs_follow_both_streams_to_the_end(gpuce):
    script = "echo first; echo trouble >&2; until [ -e gate ]; do sleep 0.1; done; printf last"
    with gpuce.start("logs", "-f", gpuce.submit("--", "sh", "-c", script)) as logs:
        assert logs.stdout.readline() == "first\n"
        open_gate(gpuce)
        assert (logs.stdout.read(), logs.stderr.read()) == ("last", "trouble\n")


@pytest.mark.slow
def test_pwd_names_the_folder_that_the_job_runs_in(gpuce):
    (gpuce.folder / "d").mkdir()
    job = gpuce.submit("--cwd", "d", "--", "printenv", "PWD", env={"PWD": str(gpuce.folder)})
    assert gpuce.output(job) == f"{gpuce.folder}/d\n"
    boxed = gpuce.submit("--output", "none", "--", "printenv", "PWD")
    assert gpuce.output(boxed) == gpuce.show(boxed)["cwd"] + "\n"


@pytest.mark.slow
def test_torchrun_is_given_the_port_by_its_own_name_too(gpuce):
    def ports(*options):
        names = "GPUCE_PORT", "MASTER_PORT", "PET_MASTER_PORT"
        return gpuce("run", *options, "--", "printenv", *names).stdout.split()

    assert len(set(ports())) == 1
    assert ports("--env", "MASTER_PORT=7")[1:] == ["7", "7"]
    assert ports("--env", "PET_MASTER_PORT=8")[2] == "8"


@pytest.mark.slow
def test_one_log_under_two_names_is_printed_once(gpuce):
    (gpuce.folder / "link.log").symlink_to("a.log")
    for other in "./a.log", "link.log":
        job = gpuce.submit("--stdout", "a.log", "--stderr", other, "--", "sh", "-c", "echo 1; echo 2 >&2")
        assert gpuce.output(job) == "1\n2\n"
        assert gpuce("logs", job).stderr == ""


@pytest.mark.slow
def test_values_are_read_alike_when_typed_and_in_a_job_file(gpuce):
    gpuce.write("job.toml", 'command = ["echo", "{a}", "{s}"]\nparam = { a = "[1,2], [3,4],", s = "1-5" }')
    for words in ["job.toml"], ["--param", "a=[1,2], [3,4],", "--param", "s=1-5", "--", "echo", "{a}", "{s}"]:
        assert commands(gpuce, *words) == [["echo", "[1,2]", "1-5"], ["echo", "[3,4]", "1-5"]]
        assert "for a range, write s=1..5" in gpuce("submit", *words).stderr


@pytest.mark.slow
def test_the_id_is_filled_into_the_arguments_of_a_sweep_only(gpuce):
    words = "--", "echo", "out/{id}", "{{id}}", "${id}", '{"run":{id}}'
    jobs = gpuce.sweep("--param", "n=x,{id}", *words, "{n}")
    assert [gpuce.output(job) for job in jobs] == [
        'out/1 {id} ${id} {"run":1} x\n',
        'out/2 {id} ${id} {"run":2} {id}\n',
    ]
    assert commands(gpuce, *words) == [list(words[1:])]
    assert commands(gpuce, "--commands", "-", input="echo {id} {{id}}")[0][-1] == "echo {id} {{id}}"


@pytest.mark.slow
def test_a_log_that_a_sweep_shares_is_emptied_once(gpuce):
    for name in "out.txt", "1.err":
        gpuce.write(name, "an older run\n")
    paths = "--stdout", "out.txt", "--stderr", "{id}.err"
    script = "echo {n}.$GPUCE_ATTEMPT; [ {n} != 1 ] || [ $GPUCE_ATTEMPT = 3 ]"
    words = "--wait", "--retries", 1, "--param", "n=1..24", *paths, "--", "sh", "-c", script
    said = gpuce("submit", *words, status=1).stderr
    assert "stdout: several jobs will write to out.txt; put {id}" in said and "stderr:" not in said
    gpuce.kill_daemon()
    gpuce("retry", 1)
    gpuce("wait", 1)
    assert sorted(lines(gpuce, "out.txt")) == sorted(["1.2", "1.3", *(f"{n}.1" for n in range(1, 25))])
    assert (gpuce.folder / "1.err").read_text() == ""


@pytest.mark.slow
def test_logs_that_no_jobs_share_get_no_warning(gpuce):
    sweep = "--dry-run", "--param", "a=1,2", "--param", "b=1", "--name", "t{a}"
    for path in "{id}", "{a}", "{name}", "/dev/null":
        assert gpuce("submit", *sweep, "--stdout", path, "--", "echo", "{b}").stderr == ""


@pytest.mark.slow
def test_inputs_that_cannot_all_arrive_are_refused(gpuce):
    for name in "empty", "a", "b":
        (gpuce.folder / name).mkdir()
    for name in "a/a", "b/a":
        gpuce.write(name, "")
    for inputs, message in [
        (["empty"], "has no files"),
        (["**/*.none"], "cannot read the input"),
        (["a/a", "b/a"], "two files are named 'a'"),
        (["a", "b/a"], "both an input file and an input folder"),
    ]:
        assert message in gpuce.refusal("submit", *(f"--input={one}" for one in inputs), "--", "true")
    assert gpuce("run", "--input=a", "--input=*/a", "--", "ls", "a/a", "b/a").stdout == "a/a\nb/a\n"


@pytest.mark.slow
def test_an_empty_folder_that_a_pattern_matches_is_passed_over(gpuce):
    (gpuce.folder / "data/empty").mkdir(parents=True)
    assert "has no files" in gpuce.refusal("submit", "--input", "data/*", "--", "true")
    gpuce.write("data/a", "")
    for pattern in "data/*", "data/**":
        assert gpuce("run", "--input", pattern, "--", "find", "-type", "f").stdout == "./data/a\n"


def test_a_job_file_sends_and_fetches_files(gpuce):
    gpuce.write("in", "sent")
    gpuce.write("job.toml", 'command = ["cp", "in", "out"]\ninput = "in"\noutput = ["out"]')
    job = gpuce.submit("job.toml")
    assert gpuce.finish(job)["state"] == "succeeded"
    gpuce("output", job, "--dir", "got")
    assert (gpuce.folder / "got/out").read_text() == "sent" and not (gpuce.folder / "out").exists()

    gpuce.write("job.toml", 'command = ["true"]\ninput = 3')
    assert "job.toml: input" in gpuce.refusal("submit", "job.toml")
    gpuce.configure('[defaults]\ninput = "in"')
    assert "no default" in gpuce.refusal("submit", "--", "true")
