"""The BLAH server, as a real process before the local queue."""

import io
import sqlite3
import sys
from pathlib import Path
from unittest.mock import patch

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuce.grid import server
from gpuce.testing.driver import eventually
from tests.support.blah import BlahClient, escape, fields
from tests.support.fuzz import damaged, examples
from tests.support.schedulers import pbs

IDLE, RUNNING, REMOVED, COMPLETED, HELD = range(1, 6)
SLEEP = 'Cmd = "/bin/sleep"; Args = "600"'


@pytest.fixture
def blah(gpuce):
    with BlahClient(gpuce.start("blahp")) as client:
        yield client


def number(job):
    return job.rpartition("/")[2]


def test_the_dialogue(gpuce):
    with BlahClient(gpuce.spawn(Path(sys.executable).with_name("gpuce-blahp"))) as blah:
        assert blah.banner[0] == "$GahpVersion:" and len(blah.banner) == 7
        assert "new_esc_format" in blah.banner[5]
        assert blah.say("version") == ["S", *blah.banner]
        accepted, *commands = blah.say("COMMANDS")
        assert accepted == "S" and len(commands) == 15
        for command in commands:
            assert blah.say(f"{command} 1 2 3 4")[1].endswith("parameters, 4 found")
        for line in "", "BLAH_SET_SUDO_OFF", "BLAH_PING 0 local", "BLAH_PING x local", "x" * (3 << 20):
            assert blah.say(line)[0] == "E"
        assert blah.say("ASYNC_MODE_ON") == ["S", "Async mode on"]
        assert [blah.say("BLAH_PING 007 LOCAL"), blah.read()] == [["S"], ["R"]]
        assert blah.results() == [["007", "0", "No error"]]
        assert blah.say("ASYNC_MODE_OFF") == ["S", "Async mode off"]
        assert "unknown target 'nonesuch'" in blah.ask("BLAH_PING", "nonesuch")[1]
        assert blah.say(f"""BLAH_JOB_SUBMIT 1 {escape(f'[GridType="local"; {SLEEP}]')}""") == ["S"]
        assert blah.say("QUIT") == ["S", "Server exiting"]
        assert blah.process.wait() == 0
    assert len(gpuce.json("ls")) == 1


@pytest.mark.slow
def test_ping_fails_for_a_batch_system_that_is_not_there(gpuce):
    with BlahClient(gpuce.start("blahp", env={"PATH": "/nowhere"})) as blah:
        code, message = blah.ask("BLAH_PING", "slurm")
    assert code == "1" and "sbatch" in message


@pytest.mark.slow
def test_failures_have_their_codes_and_all_their_fields(blah):
    for ad, code, message in [
        ("[Cmd=", "1", "line 1, column 6"),
        ('[GridType="local"]', "7", "Cmd is missing"),
        ('[GridType="local"; Cmd="no\\nsuch"]', "1", "cannot read the input file"),
        (f'[GridType="local"; {SLEEP}; Queue="q"]', "1", "cannot honour Queue"),
        (f'[GridType="local"; {SLEEP}; GPUNumber=9]', "1", "the job needs 9"),
    ]:
        result = blah.ask("BLAH_JOB_SUBMIT", ad)
        assert (result[0], result[2:]) == (code, ["N/A"]) and message in result[1]
    assert blah.ask("BLAH_JOB_STATUS", "12")[::2] == ["2", "0"]
    assert blah.ask("BLAH_JOB_STATUS", "local/20270115/12")[2:] == ["0", "N/A"]
    assert blah.ask("BLAH_JOB_STATUS_SELECT", "a ==")[::2] == ["1", "N/A"]

    job = blah.submit(SLEEP)
    for foreign in job.replace("local", "slurm"), f"local/19990101/{number(job)}":
        assert blah.ask("BLAH_JOB_CANCEL", foreign) == ["1", f"{foreign} is not a job of this server"]


def test_a_jobs_files_identity_and_exit_code_outlive_the_server(gpuce):
    script = 'printf "%s|" "$@" "$A" "$SECRET" "$CUDA_VISIBLE_DEVICES"; cat - data; echo made >result; exit 3'
    for name, content in {"run.sh": script, "in": "in|", "data": "data"}.items():
        gpuce.write(name, content)
    with BlahClient(gpuce.start("blahp", env={"SECRET": "x"})) as blah:
        job = blah.submit(
            r"""Cmd = "run.sh"; Arguments = "'a b' \"\\$A"; Environment = "A='x y'"; In = "in"; Out = "out";
            TransferInput = "data"; TransferOutput = "result"; TransferOutputRemaps = "result=renamed";
            GPUNumber = 2; GPUMode = "exclusive_process";
            x509UserProxySubject = "/CN=Test User"; x509UserProxyFQAN = "/dteam/Role=NULL" """
        )
    gpuce("daemon", "stop")
    with BlahClient(gpuce.start("blahp")) as blah:
        ad = blah.reach(job, COMPLETED)
        assert (ad["ExitCode"], ad["BlahJobId"], ad["BatchJobId"]) == (3, job, number(job))
        assert (gpuce.folder / "out").read_text() == 'a b|"\\$A|x y||0,1|in|data'
        assert (gpuce.folder / "renamed").read_text() == "made\n"
        with sqlite3.connect(next(gpuce.home.rglob("store.db"))) as store:
            assert store.execute("SELECT subject, vo FROM usage").fetchall() == [("/CN=Test User", "dteam")]

        for attributes, code in {
            "Arguments = \"-c 'kill -9 $$'\"": 137,
            'Arguments = "-c >x"; TransferOutput = "x"; TransferOutputRemaps = "x=/proc/none/x"': 255,
            'Arguments = "-c :"': 0,
        }.items():
            ad = blah.reach(blah.submit(f'Cmd = "/bin/sh"; {attributes}'), COMPLETED)
            assert (ad["ExitCode"], "ExitReason" in ad) == (code, code != 0)


def test_hold_resume_cancel_and_listings(blah):
    assert blah.do("BLAH_JOB_STATUS_ALL") == ["[]"]
    first, second = (blah.submit(f"{SLEEP}; GPUNumber = 8") for _ in range(2))
    assert blah.reach(first, RUNNING)["WorkerNode"]
    for job, before in (first, RUNNING), (second, IDLE):
        blah.do("BLAH_JOB_HOLD", job)
        assert blah.status(job)["JobStatus"] == HELD
        blah.do("BLAH_JOB_RESUME", job)
        assert blah.status(job)["JobStatus"] == before
    (everything,), (idle,) = (
        blah.do("BLAH_JOB_STATUS_ALL"),
        blah.do("BLAH_JOB_STATUS_SELECT", "jobstatus == 1"),
    )
    assert [first in everything, second in everything, first in idle, second in idle] == [
        True,
        True,
        False,
        True,
    ]
    for job in second, first:
        blah.do("BLAH_JOB_CANCEL", job)
        blah.reach(job, REMOVED)
    assert blah.ask("BLAH_JOB_HOLD", first)[0] == "1"


@pytest.mark.slow
def test_a_refreshed_proxy_reaches_running_and_waiting_jobs(blah, gpuce):
    gpuce.write("old", "old", 0o600)
    gpuce.write(
        "run.sh", "echo started; until grep new $X509_USER_PROXY; do sleep 0.05; done; stat -c %a .x509*"
    )
    jobs = [blah.submit('Cmd = "run.sh"; x509UserProxy = "old"; GPUNumber = 8') for _ in range(2)]
    eventually(lambda: gpuce("logs", number(jobs[0])).stdout)
    assert "no proxy file" in blah.ask("BLAH_JOB_REFRESH_PROXY", jobs[0], "absent")[1]
    for job in reversed(jobs):
        blah.do("BLAH_JOB_REFRESH_PROXY", job, gpuce.write("renewed", "new"))
    assert [gpuce.output(number(job)) for job in jobs] == ["started\nnew\n600\n"] * 2


@pytest.mark.slow
def test_pipelined_submissions_are_all_answered_by_one_process(blah):
    blah.reach(blah.submit(f"{SLEEP}; GPUNumber = 8"), RUNNING)
    ad = escape(f'[GridType = "local"; {SLEEP}; GPUNumber = 1]')
    blah.send("\r\n".join(f"BLAH_JOB_SUBMIT {request} {ad}" for request in range(1, 201)))
    assert [blah.read() for _ in range(200)] == [["S"]] * 200
    results = []

    def all_answered():
        assert not psutil.Process(blah.process.pid).children()
        results.extend(blah.results())
        return len(results) == 200

    eventually(all_answered)
    assert sorted(int(request) for request, *_ in results) == list(range(1, 201))
    assert len({job for _, code, _, job in results if code == "0"}) == 200


def fail(commands, *arguments):
    """In place of the daemon's side: every request fails, with its own arguments as the message."""
    raise OSError(*arguments)


def converse(wire):
    """The replies, and then the results that were not collected."""
    output = io.BytesIO()
    serving = server.BlahServer(None, output)
    with patch.dict(server.QUEUED, {name: row._replace(action=fail) for name, row in server.QUEUED.items()}):
        serving.serve(io.BytesIO(wire))
        serving.serve(io.BytesIO(b"RESULTS"))
    return [fields(line) for line in io.BytesIO(output.getvalue()) if not line.startswith(b"$Gahp")]


@pytest.mark.slow
@examples(300)
@given(
    st.lists(damaged("BLAH_JOB_STATUS 1 a/b", r"BLAH_JOB_SUBMIT 1 [a\ =\ 1]", "BLAH_PING 1 a"), max_size=5)
)
def test_every_accepted_line_gets_one_whole_result(lines):
    replies = converse("\r\n".join(lines).encode("utf-8", "replace"))
    accepted = replies.count(["S"])
    before, results = replies[: len(replies) - accepted - 1], replies[len(replies) - accepted :]
    assert all(reply == ["S"] or (reply[0], len(reply)) == ("E", 2) for reply in before)
    assert replies[len(before)] == ["S", str(accepted)]
    assert all(result[3:] in ([], ["N/A"], ["0", "N/A"]) and result[1] == "1" for result in results)


def test_requests_past_the_limit_are_turned_away(monkeypatch):
    monkeypatch.setattr(server, "MAX_PENDING", 2)
    assert [reply[0] for reply in converse(b"BLAH_PING 1 a\n" * 3)] == ["S", "S", "F", "S", "1", "1"]


@pytest.mark.slow
def test_the_line_from_creams_gpu_trials_runs_with_its_mode(make_driver, standin, folder):
    """Against the stand-in Torque."""
    standin.resize(2)
    cluster = pbs.Torque(folder / "cluster")
    gpuce = make_driver(standin.environ | cluster.install())
    gpuce.write("test_gpu_blah.sh", "echo $GPUCE_GPU_COUNT")
    line = (
        'BLAH_JOB_SUBMIT 2 [Cmd="test_gpu_blah.sh";GridType="pbs";Queue="batch";In="/dev/null";'
        'Out="StdOutput";Err="StdError";GPUNumber=1;GPUMode="exclusive_process"]'
    )
    with BlahClient(gpuce.start("blahp")) as blah:
        assert blah.say(line) == ["S"]
        ((*accepted, job),) = eventually(blah.results)
        assert accepted == ["2", "0", "No error"] and job.startswith("pbs/")
        assert blah.reach(job, COMPLETED)["ExitCode"] == 0
    assert (gpuce.folder / "StdOutput").read_text() == "1\n"
    eventually(lambda: not cluster.busy())
    with cluster.opened():
        assert "nodes=1:gpus=1:exclusive_process" in cluster.jobs[-1].request["-l"]
