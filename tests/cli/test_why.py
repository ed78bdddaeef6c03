"""`gpuce why`, `log_tail`, and the advice that comes with them."""

import shlex

import pytest

from gpuce import Client
from gpuce.testing.driver import eventually
from tests.support import system
from tests.support.failures import CROWDED, NEW_TORCH, TORCHRUN, TRACEBACK
from tests.support.jobs import cards
from tests.support.service import serving

# It runs out of memory on any card but the last.
HUNGRY = "--", "sh", "-c", '[ "$GPUCE_GPU_INDICES" = 1 ] || { cat said >&2; exit 1; }'


@pytest.fixture
def mixed(gpuce, standin):
    """A card of 40G, and one of 80G that a job gets only if it asks."""
    standin.resize(2)
    standin.set(1, name="NVIDIA H100 80GB HBM3", mem_total=81559)
    gpuce.write("said", f"{TRACEBACK}{NEW_TORCH}\n{TORCHRUN}")
    return gpuce


def failed(gpuce, *words):
    job = gpuce.submit(*words)
    assert gpuce.finish(job)["state"] == "failed"
    return job


def advice(gpuce, *words):
    return gpuce.json("why", failed(gpuce, *words))["advice"]


def test_a_failed_job_has_the_last_lines_of_its_latest_attempt(gpuce):
    assert "no jobs yet" in gpuce.refusal("why")
    fine = gpuce.submit("--", "echo", "fine")
    script = r'echo step; printf "10%%\r\033[31mtry $GPUCE_ATTEMPT\033[0m\n" >&2; exit 3'
    job = failed(gpuce, "--retries", 1, "--", "sh", "-c", script)
    assert gpuce("why").stdout.splitlines() == [
        f"job {job} has failed: exited with status 3",
        "  its last lines in attempt 2:",
        "  | step",
        "  | try 2",
    ]
    gpuce.finish(fine)
    listings = gpuce.json("ls"), gpuce.json("ls", "--all"), gpuce.json("wait", fine, job, status=1)
    for listed in listings:
        assert [one["log_tail"] for one in listed] == [None, "step\ntry 2"]
    assert gpuce.json("show")["log_tail"] == "step\ntry 2"
    assert "it wrote nothing" in gpuce("why", failed(gpuce, "--", "false")).stdout


def test_a_job_that_keeps_failing_shows_its_last_lines_while_it_waits(gpuce):
    job = gpuce.submit("--retries", 20, "--", "sh", "-c", "echo ImportError; exit 1")

    def while_pausing():
        return (explained := gpuce.json("why", job))["reason_code"] == "backoff" and explained

    assert eventually(while_pausing)["log_tail"] == "ImportError"


def test_the_advised_retry_gets_a_larger_card_and_succeeds(mixed):
    job = failed(mixed, "--gpu-model", "a100", *HUNGRY)
    *_, text, command = mixed("why", job).stdout.splitlines()
    assert "on a card of 40G, and needed at least 41G" in text
    assert command == f"  gpuce retry {job} --gpu-mem 80G --unset gpu-model"
    mixed(*shlex.split(command)[1:])
    assert (mixed.finish(job)["state"], cards(mixed.show(job))) == ("succeeded", [1])


def test_nothing_is_advised_that_the_target_cannot_give(mixed):
    masked = mixed.submit(*HUNGRY, env={"CUDA_VISIBLE_DEVICES": "0"})
    mixed.finish(masked)
    told = mixed.json("why", masked)["advice"]
    assert (told["command"], told["options"]) == (None, {}) and "No card here is larger" in told["text"]
    told = advice(mixed, "--gpus", 2, *HUNGRY)
    assert told["command"] is None and "the job needs 2 GPUs with 80G each" in told["text"]
    mixed.write("said", NEW_TORCH.replace("allocate 2.00", "allocate 99.00"))
    told = advice(mixed, "--gpu-model", "a100", *HUNGRY)
    assert told["command"] is None and "the largest has 80G" in told["text"]


def test_a_shared_card_is_advised_a_larger_share_or_none(mixed):
    shared = "--share", "--gpu-mem", "4G", "--gpu-model", "a100", *HUNGRY
    mixed.write("said", "RuntimeError: CUDA error: out of memory")
    assert advice(mixed, *shared)["options"] == {"gpu_mem": "8G"}
    mixed.write("said", CROWDED)
    told = advice(mixed, *shared)
    assert told["options"] == {"share": None} and "another process had 30G" in told["text"]
    assert advice(mixed, "--gpu-model", "a100", *HUNGRY)["command"] == "gpuce retry 3"


def test_more_time_and_memory_are_advised(gpuce):
    slow = failed(gpuce, "--time", "0.2s", "--", "sleep", 60)
    assert gpuce.json("why", slow)["advice"]["options"] == {"time": "2s"}
    gpuce("run", "--time", "0.2s", "--", "sleep", 60, status=None)
    assert gpuce("why").stdout.endswith("Run it again with --time 2s.\n")
    told = advice(gpuce, "--mem", "256M", "--", "sh", "-c", "echo MemoryError >&2; exit 1")
    assert (told["cause"], told["options"]) == ("memory", {"mem": "512M"})


def test_a_sweeps_failures_are_grouped_by_their_cause(mixed):
    script = """
        [ {size} = large ] && { cat said >&2; exit 1; }
        [ {seed} = 2 ] && { echo "ValueError: {size} run {id} diverged at step $$" >&2; exit 1; }
        true
    """
    words = "--gpu-model", "a100", "--param", "size=small,medium,large", "--param", "seed=1..3"
    mixed("submit", "--wait", *words, "--", "sh", "-c", script, status=1)
    mixed("drain", "local")
    waiting = mixed.sweep("--param", "n=1..3", "--", "echo", "{n}")
    mixed("hold", waiting[0])
    explained = mixed.json("why", "sweep:1", "sweep:10")
    memory, diverged = explained["failures"]
    assert memory["advice"]["command"] == "gpuce retry 7-9 --gpu-mem 80G --unset gpu-model"
    assert memory["params"] == [{"name": "size", "values": ["large"], "more": 0, "among": 3}]
    assert diverged["ids"] == ["2", "5"] and diverged["cause"].startswith("ValueError: small run 2")
    waits = [(group["ids"], group["reason_code"]) for group in explained["waits"]]
    assert waits == [(["11-12"], "drained"), (["10"], "held")] and not explained["ungrouped"]
    lines = mixed("why", "sweep:1").stdout.splitlines()
    assert lines[0] == "sweep:1: 4 succeeded, 5 failed"
    assert {
        "  every job with size=large",
        "  every job with seed=2 and size=small,medium",
        "  gpuce retry 2 5",
    } <= set(lines)


def test_of_a_huge_sweep_only_some_are_grouped(gpuce):
    gpuce("drain", "local")
    gpuce("submit", "--param", "n=1..2100", "--", "echo", "{n}")
    gpuce("cancel", "sweep:1")
    explained = gpuce.json("why", "sweep:1")
    assert ([one["ids"] for one in explained["failures"]], explained["ungrouped"]) == (
        [["1-2000"]],
        {"cancelled": 100},
    )


def test_lines_from_a_log_that_jobs_share_come_with_a_doubt(gpuce):
    words = (
        "--stdout",
        "all.log",
        "--max-running",
        1,
        "--param",
        "n=1,2",
        "--",
        "sh",
        "-c",
        "echo {n}; exit 1",
    )
    gpuce("submit", "--wait", *words, status=1)
    second = gpuce.json("why", 2)
    assert second["log_tail"] == "2" and "may be theirs" in second["details"][0]


def test_it_is_the_same_from_python_and_over_rest(mixed, monkeypatch):
    mixed("submit", "--wait", "--gpu-model", "a100", "--param", "n=1,2", "--name", "{n}", *HUNGRY, status=1)
    with serving(mixed) as url:
        client = Client(server=url, token=mixed("token", "create").stdout.strip())
        job = client.why(1)
        assert job.advice["options"] == {"gpu_mem": "80G", "gpu_model": None}
        assert "CUDA out of memory" in job.log_tail
        assert job.log_tail == client.wait(1)[0].log_tail == client.jobs()[0].log_tail
        assert client.why_all([1, 2]) == client.why_all("sweep:1") == mixed.json("why", "sweep:1")
        assert client.logs(1, lines=1).stderr == TORCHRUN.splitlines(keepends=True)[-1]
        assert client.job_file(1) == mixed("show", 1, "--toml").stdout


def test_on_a_site_the_advice_keeps_to_the_limits(folder, standin):
    with system.running(folder, '[limits]\ntime = "1s"', standin.environ) as site:
        told = advice(site.user("daemon"), "--time", "1s", "--", "sleep", 60)
        assert told["command"] is None and "up to 1s" in told["text"] and "--resume-on" in told["text"]


def test_on_a_site_logs_are_read_as_their_owner_and_shown_to_nobody_else(folder, standin):
    with system.running(folder, "", standin.environ) as site:
        ann, bob = site.user("daemon"), site.user("bin")
        secret = site.root.write("secret", "roots", 0o600)
        words = "--param", "p=s3cret,other", "--stdout", "{id}.log", "--", "sh", "-c", "echo {p}; exit 1"
        ann("submit", "--wait", *words, status=1)
        assert ann.show(1)["log_tail"] == site.root.show(1)["log_tail"] == "s3cret"
        for asked in ("why", 1), ("why", "sweep:1"), ("show", 1), ("ls", "--all"):
            assert "s3cret" not in bob(*asked, "--json").stdout
        assert "another user's" in bob.refusal("show", 1, "--toml")
        assert "no jobs yet" in bob.refusal("logs")
        ann.execute("sh", "-c", f"ln -sf {secret} 1.log; rm 2.log; mkfifo 2.log")
        assert [site.root.show(job)["log_tail"] for job in (1, 2)] == ["", ""]
