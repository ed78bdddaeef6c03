"""The system daemon, with real Unix users. The later tests are one for each class of vulnerability."""

import json
import os
import subprocess
import sys

import pytest

from gpuce.testing.driver import eventually
from tests.support import lab, needs
from tests.support import system as systems

TO_ITS_FOLDER = "cd $(dirname $(readlink /proc/$$/fd/1))"
SLEEPER = "--", "sh", "-c", "echo up; exec sleep 900"


def ask(driver, program):
    """Runs a client of the user's own making, which has `call` and `request`, a plain submission."""
    prelude = (
        "import json, os\nfrom gpuce.api import calls\nfrom gpuce.connections.local import SocketConnection\n"
        "from gpuce.submitting import submission\n"
        "daemon = SocketConnection(); call = daemon.call\n"
        "request = submission(os.environ, command=['id', '-u'], options={})\n"
    )
    return driver.execute(sys.executable, "-c", prelude + program, status=None)


def test_a_job_is_its_owners_and_private(system, ann, bob):
    ann.configure('[defaults]\ngpus = 2\nenv = ["MINE=yes"]')
    script = "id -u; id -G; echo $SECRET $MINE $GPUCE_GPU_COUNT; touch made"
    job = ann.submit("--name", "unlisted", "--", "sh", "-c", script, env={"SECRET": "s3cret"})
    assert ann.output(job) == "1\n1\ns3cret yes 2\n"
    assert (ann.folder / "made").stat().st_uid == 1
    assert bob("run", "--", "id", "-u").stdout == "2\n"

    seen = bob.show(job)
    assert (seen["user"], seen["state"], seen["request"]["gpus"]) == ("daemon", "succeeded", 2)
    everything = json.dumps([seen, bob.json("ls"), bob.json("ls", "--all"), bob.json("why", job)])
    everything += bob("ls").stdout + bob("show", job).stdout
    assert not [word for word in ("unlisted", "touch", "s3cret", str(ann.folder)) if word in everything]
    assert f"{job}, of daemon" in bob("show", job).stdout
    assert bob.json("ls", "--name", "unlisted") == []
    listed = ask(bob, "from gpuce import Client\nfor job in Client().jobs(): print(job.user, job.command)")
    assert listed.stdout == "daemon []\nbin ['id', '-u']\n"
    assert "another user's" in bob.refusal("logs", job)
    assert system.root.json("audit", "--refused")[-1]["details"] == {"job": str(job), "stream": "stdout"}
    readable = bob.execute(
        "cat", *[path for path in system.state.rglob("*") if path.is_file()], status=1
    ).stdout
    assert "s3cret" not in readable and "unlisted" not in readable
    assert system.root.show(job)["name"] == "unlisted"


def test_only_owners_and_administrators_control(system, ann, bob):
    job = ann.submit(*SLEEPER)
    ann.reach(job, "running")
    assert f"job {job} of daemon" in bob("gpus").stdout
    for verb in "cancel", "suspend", "hold", "purge", "retry":
        assert "another user's" in bob.refusal(verb, job)
    assert "another user's" in bob.refusal("cancel", f"{job}-99")
    bob("cancel", "--all")
    system.root("cancel", "--all")
    assert "administrator" in bob.refusal("drain", 0) and "administrator" in bob.refusal("daemon", "stop")
    # Nor can he pose as the job's shepherd, to end it in the books.
    ask(
        bob,
        f"call(calls.STATUS, {{}}); daemon._channel.send({{'attach': {job}, 'token': None}}); daemon._channel.read()",
    )
    assert ann.show(job)["state"] == "running"
    system.root.configure('[system]\nadmins = ["@bin"]')
    bob("cancel", job)
    assert ann.finish(job)["state"] == "cancelled"


@pytest.mark.slow
@pytest.mark.parametrize("signal", ["TERM", "KILL"])
def test_a_restart_ends_no_job(system, ann, signal):
    first = ann.submit("--gpus", 8, "--", "sh", "-c", "echo up; until [ -e go ]; do sleep 0.1; done; exit 3")
    second = ann.submit("--", "echo", "next")
    eventually(lambda: ann("logs", first).stdout)
    system.stop(signal)
    assert "administrator" in ann("ls", status=1).stderr
    system.start()
    ann.write("go", "")
    assert ann.finish(first)["exit_code"] == 3 and ann.output(second) == "next\n"


@pytest.mark.slow
def test_a_private_queue_beside_it_shares_no_card(system, standin, ann, make_driver):
    standin.resize(2)
    ann.reach(ann.submit(*SLEEPER), "running")
    private = make_driver(standin.environ, needs.as_user(3))
    assert private("run", "--", "printenv", "CUDA_VISIBLE_DEVICES").stdout == "1\n"


@pytest.mark.slow
def test_the_sites_limits(system, ann, bob):
    system.root.configure('[limits]\ngpus = 2\nwaiting = 3\ntime = "1h"\n[limits.users.bin]\ngpus = 4')
    ann.configure("[limits]\ngpus = 8")
    assert "2 GPUs" in ann.refusal("submit", "--gpus", 3, *SLEEPER)
    assert "up to 1h" in ann.refusal("submit", "--time", "2h", *SLEEPER)
    assert "3 waiting" in ann.refusal("submit", "--name", "{n}", "--param", "n=1..4", *SLEEPER)
    jobs = ann.sweep("--name", "{n}", "--param", "n=1..3", *SLEEPER)
    assert ann.reach(jobs[1], "running")["request"]["time"] == 3600
    assert bob("run", "--gpus", 4, "--", "echo", "mine").stdout == "mine\n"
    assert ann.show(jobs[2])["reason_code"] == "limit"
    ann("cancel", jobs[0])
    ann.reach(jobs[2], "running")


def test_a_job_that_waits_for_a_limit_gives_its_number(system, ann):
    system.root.configure('[limits]\ngpus = 2\nmem = "300M"')
    ann.reach(ann.submit("--gpus", 2, "--mem", "200M", "--", "sleep", 900), "running")
    assert (
        "its owner past the site's limit of 2 GPUs"
        in ann.show(ann.submit("--mem", "50M", "--", "true"))["reason"]
    )
    greedy = ann.submit("--gpus", 0, "--mem", "200M", "--", "true")
    assert "limit of 300M of memory" in ann.show(greedy)["reason"]


def test_a_job_tells_its_owner_who_else_cancelled_it(system, ann):
    ann.reach(running := ann.submit("--", "sleep", 900), "running")
    waiting, own = (ann.submit("--after-any", running, "--", "true") for _ in range(2))
    ann("cancel", own)
    for job in waiting, running:
        system.root("cancel", job)
    reasons = [ann.finish(job)["reason"] for job in (running, waiting, own)]
    assert reasons == ["cancelled by root", "cancelled by root", "cancelled on request"]


@pytest.mark.slow
def test_a_job_that_stops_its_shepherd_still_ends_after_the_sites_limit(system, ann):
    system.root.configure('[limits]\ntime = "2s"\n[system]\nmax_overrun = "1s"')
    assert "--grace of up to 1s" in ann.refusal("submit", "--grace", "1d", *SLEEPER)
    job = ann.submit("--grace", "1s", "--", "sh", "-c", "kill -STOP $PPID; exec sleep 900")
    assert ann.finish(job)["state"] != "succeeded"
    assert not [one for one in system.processes("name") if one.info["name"] == "sleep"]


@pytest.mark.slow
def test_a_job_suspended_past_the_sites_limit_is_cancelled_for_that(system, ann):
    system.root.configure('[limits]\ntime = "8s"\n[system]\nmax_overrun = "1s"')
    job = ann.submit("--grace", "1s", *SLEEPER)
    ann.reach(job, "running")
    ann("suspend", job)
    ended = ann.finish(job)
    assert ended["state"] == "cancelled" and "site's time limit" in ended["reason"]


@pytest.mark.slow
def test_a_vo_is_only_for_its_members(system, ann, bob):
    system.root.configure('[system.vos]\nenmr = ["@daemon"]')
    for user in ann, bob:
        user.write("job.jdl", 'Executable="/bin/true"; VirtualOrganisation="enmr";')
    assert "[system.vos]" in bob.refusal("submit", "job.jdl")
    jobs = ann.submit("job.jdl"), ann.submit("--", "true"), bob.submit("--", "true")
    assert [ann.show(job)["vo"] for job in jobs] == ["enmr", "enmr", None]


@pytest.mark.slow
def test_one_user_cannot_use_up_the_connections_or_threads(system, ann, bob):
    system.root.configure("[system]\nmax_connections = 50")
    many = (
        "others = [SocketConnection() for _ in range(60)]\nfor other in others: other.call(calls.STATUS, {})"
    )
    assert "50 connections" in ask(ann, many).stderr

    os.mkfifo(pipe := ann.folder / "pipe")
    ann.configure(f'[defaults]\nenv_file = "{pipe}"')
    hanging = (
        "SocketConnection._receive = lambda *_: {'result': None}\n"
        "for _ in range(40): SocketConnection().call(calls.PREVIEW, request)"
    )
    assert ask(ann, hanging).returncode == 0
    assert bob.output(bob.submit("--", "echo", "served")) == "served\n"


@pytest.mark.slow
def test_doctor_checks_a_users_own_settings_too(ann):
    ann.configure("[defaults]\ngpus = 2")
    assert "only its default options" in ann("doctor").stdout
    ann.configure("[defaults]\ngpuz = 2")
    assert "gpuz" in ann("doctor", status=1).stdout


@pytest.mark.slow
def test_the_user_with_less_recent_use_goes_first_whatever_the_priority(system, standin, ann, bob):
    standin.resize(1)
    holder = ann.submit(*SLEEPER)
    eventually(lambda: ann("logs", holder).stdout)
    hers = ann.submit("--priority", 100, "--", "true")
    his = bob.submit("--", "true")
    ann("cancel", holder)
    assert bob.finish(his)["started_at"] < ann.finish(hers)["started_at"]


@pytest.mark.slow
@pytest.mark.parametrize("heavy", ["[limits.users.daemon]", "[limits.vos.atlas]"])
def test_a_weight_of_a_user_or_a_vo_outweighs_recent_use(system, standin, ann, bob, heavy):
    system.root.configure(f'[system.vos]\natlas = ["daemon"]\n{heavy}\nweight = 1e6')
    standin.resize(1)
    bob("run", "--", "true")
    holder = ann.submit(*SLEEPER)
    eventually(lambda: ann("logs", holder).stdout)
    his, hers = bob.submit("--", "true"), ann.submit("--", "true")
    ann("cancel", holder)
    assert ann.finish(hers)["started_at"] < bob.finish(his)["started_at"]


@pytest.mark.slow
def test_root_follows_no_path_of_a_users(system, ann):
    secret = system.root.write("secret", "TOKEN=roots\n", 0o600)
    (ann.folder / "link").symlink_to(secret)
    assert "Permission denied" in ann.finish(ann.submit("--stdout", "link", "--", "echo", "x"))["reason"]
    ann.write("job.jdl", 'Executable="/bin/cat"; Arguments="link"; InputSandbox={"link"};')
    assert "Permission denied" in ann.refusal("submit", "job.jdl")
    # To the daemon, /proc/self is the daemon, whose open files may be other users'.
    (ann.folder / "link").unlink()
    (ann.folder / "link").symlink_to("/proc/self/fd/2")
    assert "symbolic links" in ann.refusal("submit", "job.jdl")
    ann.configure(f'[defaults]\nenv_file = "{secret}"')
    assert "Permission denied" in ann.refusal("submit", "--", "true")
    ann.configure("")
    assert "Permission denied" in ann.refusal("submit", "--", "true", env={"GPUCE_CONFIG": str(secret)})

    # What a job leaves in its own folder is read and deleted as its owner.
    script = (
        f"{TO_ITS_FOLDER}; ln -s {secret.parent} out; mkfifo $GPUCE_JOB_ID.1.progress; echo up; sleep 900"
    )
    job = ann.submit("--", "sh", "-c", script)
    eventually(lambda: ann("logs", job).stdout)
    ann("gpus")
    ann("cancel", job)
    ann.finish(job)
    ann("purge", job)
    assert secret.read_text() == "TOKEN=roots\n"


def test_what_a_purge_cannot_delete_does_not_keep_the_daemon_from_starting(system, ann):
    script = f"{TO_ITS_FOLDER}; rm context.json; mkdir -p context.json/kept; chmod 500 context.json; touch z"
    job = ann.submit("--", "sh", "-c", script)
    ann.finish(job)
    ann("purge", job)
    (folder,) = system.state.glob(f"submissions/*/{job}")
    (folder / "other").touch()
    system.stop()
    system.start()
    assert ann.json("ls") == []


@pytest.mark.slow
def test_no_identity_or_group_is_taken_from_a_request(ann):
    program = (
        "request['identity']['uid'] = 0; request['context'].update(nice=-20, groups=[0])\n"
        "request['command'] = ['sh', '-c', 'id -u; id -G; nice']\nprint(call(calls.SUBMIT, request)['id'])"
    )
    assert ann.output(int(ask(ann, program).stdout)).split() == ["1", "1", ann.execute("nice").stdout.strip()]


@pytest.mark.slow
def test_a_jobs_variables_apply_only_after_the_change_of_user(ann):
    ann.write("sitecustomize.py", "import os\nopen(f'{os.environ[\"MARKS\"]}/uid-{os.geteuid()}', 'w')\n")
    variables = ["--env", f"PYTHONPATH={ann.folder}", "--env", f"MARKS={ann.folder}"]
    ann.output(ann.submit(*variables, "--isolate", "--", sys.executable, "-c", "pass"))
    assert [path.name for path in ann.folder.glob("uid-*")] == ["uid-1"]


@pytest.mark.slow
def test_malformed_requests_and_receipts_harm_no_one_else(system, ann, bob):
    pid = system.root.daemon_pid()
    for mistake in (
        "request['command'] = [1]",
        "request['lines'] = [' ']; request['command'] = []",
        "request['context'] = []",
        "request['owner'] = {'uid': 0}",
    ):
        assert "Refused" in ask(ann, f"{mistake}\ncall(calls.SUBMIT, request)").stderr
    assert (
        "Refused" in ask(ann, "request['options'] = {'name': '\\ud800'}; call(calls.SUBMIT, request)").stderr
    )
    assert "Refused" in ask(ann, "daemon.show('1; DROP TABLE jobs')").stderr
    ask(
        ann,
        "call(calls.STATUS, {}); daemon._channel.socket.sendall(b'[' * 100000 + b'\\n'); daemon._channel.read()",
    )
    false_shepherd = (
        "request['foreground'] = True; job = call(calls.SUBMIT, request)['id']\n"
        'daemon._channel.socket.sendall(b\'{"attach": %d, "token": null}\\n5\\n\' % job)'
    )
    assert ask(ann, false_shepherd).returncode == 0
    ann.finish(1)
    ann("purge", 1)
    forged = json.dumps({"ended_at": 1e300, "started_at": "x", "devices": 3})
    script = f"{TO_ITS_FOLDER}; echo '{forged}' >>$GPUCE_JOB_ID.1.taken; kill -KILL $PPID"
    assert ann.finish(ann.submit("--", "sh", "-c", script))["state"] == "lost"
    assert [job["state"] for job in bob.json("ls")] == ["lost"]
    assert system.root.daemon_pid() == pid


@pytest.mark.lab
def test_batch_commands_are_the_owners(folder):
    settings = '[targets.slurm]\npoll_interval = "1s"'
    with lab.running("slurm") as slurm, systems.running(folder, settings, prefix=slurm.root) as system:
        ann, bob = system.user("daemon"), system.user("bin")
        hers = ann.submit("--on", "slurm", *SLEEPER)
        assert bob.output(bob.submit("--on", "slurm", "--", "id", "-u")) == "2\n"
        ann.reach(hers, "running")
        assert slurm.admin("squeue", "--noheader", "--format=%u") == "daemon\n"
        ann("cancel", hers)
        assert ann.finish(hers)["state"] == "cancelled"


@pytest.mark.slow
def test_commands_find_it_unless_gpuce_home_is_set(folder):
    script = f"""
        mount -t tmpfs tmpfs /run
        gpuce="{sys.executable} -m gpuce"; user="{" ".join(needs.as_user(1))} env HOME={folder}"
        $gpuce daemon system --state {folder}/state 2>/dev/null &
        until [ -L /run/gpuce ]; do sleep 0.1; done
        $user $gpuce run --gpus 0 -- id -u
        $gpuce ls --json
        $user GPUCE_HOME={folder}/own $gpuce daemon status
        $gpuce daemon stop >/dev/null; wait
    """
    result = subprocess.run(
        ["unshare", "--mount", "sh", "-ec", script], capture_output=True, text=True, cwd="/"
    )
    uid, jobs, private = result.stdout.splitlines()
    assert (uid, json.loads(jobs)[0]["user"], private) == ("1", "daemon", "no daemon is running")
