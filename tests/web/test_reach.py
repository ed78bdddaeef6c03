"""What a token, and a job that came with one, cannot reach."""

import shlex
import socket
import subprocess
import sys
import uuid

import pytest

from gpuce import __version__
from gpuce.api.options import OPTIONS, Option
from gpuce.connections.channel import encode
from gpuce.daemon.remote import policy, socketguard
from gpuce.model.errors import Refused
from gpuce.model.parsers import word
from gpuce.settings import Settings
from gpuce.testing.driver import eventually
from tests.support import lab
from tests.support import site as sites
from tests.support.schedulers.lsf import LSF
from tests.support.site import GPUCE, POOL
from tests.support.system import cgroup_files


@pytest.fixture
def site(folder, standin):
    secrets = {
        "SITE_PASSWORD": "s3cret",
        "SLURM_JWT": "s3cret",
        "https_proxy": "http://me:s3cret@127.0.0.1:1",
    }
    wanted = {"GPUCE_PASS": "LICENCE_*", "LICENCE_SERVER": "for-jobs"}
    with sites.running(folder, standin.environ | secrets | wanted) as site:
        yield site


def in_job(site, *commands):
    return "\n".join(f"env -i GPUCE_SYSTEM={site.system.state} setsid -w {GPUCE} {one}" for one in commands)


def test_a_pool_account_has_no_token_and_no_socket(site):
    said = site.run(site.issuer.token("ann"), in_job(site, "token create", "submit -- true"))
    assert said.count("pool01 is an account for an issuer's users") == 2
    # This one has no lease yet.
    assert "issuer's users" in site.user("pool02").refusal("ls")
    assert "issuer's users" in site.root.refusal("token", "create", "--user", "pool02")
    earlier = site.root("token", "create", "--user", "pool03").stdout
    assert site.get(earlier, "/me").status_code == 200
    site.configure('account = "pool[01-03]"')
    assert site.get(earlier, "/me").status_code == 403
    assert len(site.root.json("ls", "--all")) == len(site.root.json("token", "list")) == 1


def test_a_remote_job_has_no_socket_although_its_owner_has(site):
    alice = site.user("alice")
    token = alice("token", "create", "--expires", "1h", "--scope", "read,create").stdout
    running = site.start(token)
    said = site.run(token, in_job(site, "token create", f"cancel {running}"))
    assert said.count("a job that came with a token cannot use the queue's socket") == 2
    alice("token", "create")
    assert len(alice.json("token", "list")) == 2 and alice.show(running)["state"] == "running"


def test_an_account_makes_no_token_while_a_guest_runs_a_job_in_it(site):
    job = site.start(site.root("token", "create", "--user", "bob").stdout)
    # This is how the daemon sees what that job starts through cron.
    bob = site.user("bob")
    assert f"job {job}" in bob.refusal("token", "create")
    assert f"job {job}" in bob.refusal("submit", "--", "true")
    bob("cancel", job)
    bob.finish(job)
    bob("token", "create")


def test_a_token_has_a_longest_life_and_dies_with_its_account(site):
    alice, accounts = site.user("alice"), site.accounts
    assert "400d at most" in alice.refusal("token", "create", "--expires", "3600d")
    token = alice("token", "create").stdout
    site.configure(POOL, 'max_token_life = "0s"')
    assert site.get(token, "/me").status_code == 401
    (listed,) = alice.json("token", "list")
    assert listed["expires_at"] == listed["created_at"]
    site.configure(POOL)
    assert site.get(token, "/me").json()["user"] == "alice"

    uid = accounts.uids.pop("alice")
    accounts.save()
    assert site.get(token, "/me").status_code == 401
    accounts.uids["newcomer"] = uid
    accounts.save()
    assert "given to someone else" in site.get(token, "/me").text


def test_a_head_node_runs_remote_jobs_itself_only_if_that_is_allowed_by_name(site):
    token, job = site.issuer.token("ann"), {"command": ["true"], "options": {"on": "local"}}
    site.configure(POOL, "[targets.slurm]")
    me = site.get(token, "/me").json()
    assert (me["targets"], me["default_target"]) == (["slurm"], "slurm")
    assert site.post(token, "/jobs", job).status_code == 403
    assert site.get(token, "/devices", params={"on": "local"}).status_code == 403
    site.configure(POOL, 'allow_targets = ["local", "slurm"]\n[targets.slurm]')
    assert site.post(token, "/jobs", job).status_code == 201


def test_a_remote_job_finds_none_of_the_daemons_secrets(site):
    # Its shepherd, and all that this has started.
    script = "for pid in $PPID $(cat /proc/$PPID/task/*/children); do cat /proc/$pid/environ; done"
    found = site.run(
        site.issuer.token("ann"), f"{script}; cat {site.system.state}/submissions/0/1/context.json"
    )
    assert '"LICENCE_SERVER": "for-jobs"' in found and "GPUCE_JOB_ID=1" in found
    assert "s3cret" not in found and "PYTEST_CURRENT_TEST" not in found


def test_another_users_job_shows_no_usage(site):
    alice = site.user("alice")
    job = alice.submit("--", "true")
    own = alice.finish(job)["usage"]
    assert own["gpu_seconds"] is not None and own["devices"]
    seen = site.user("bob").show(job)["usage"]
    assert seen.keys() == own.keys() and not any(seen.values())


def test_a_new_option_is_closed_to_remote_users(monkeypatch):
    monkeypatch.setitem(OPTIONS, "novelty", Option("novelty", word, "X", ""))
    with pytest.raises(Refused, match="--novelty is only for jobs from this machine"):
        policy.request_for({"options": {"novelty": "x"}}, "/", {}, Settings())


def test_a_remote_job_is_known_by_its_cgroup_whoever_its_parent_is(site):
    alice = site.user("alice")
    token = alice("token", "create", "--scope", "read,create").stdout
    job = site.start(token, "echo $$; exec sleep 900")
    pid = eventually(lambda: site.log(token, job).split()[1:])[0]
    if not (
        own := [one for one in cgroup_files(pid, "cgroup.procs") if one.parent.name.startswith("gpuce-")]
    ):
        pytest.skip("the daemon can make no cgroups here")
    entering = "".join(f"echo $$ >{file}; " for file in own)
    alice.prefix = ["sh", "-ec", entering + 'exec "$@"', "sh", *alice.prefix]
    assert "cannot use the queue's socket" in alice.refusal("token", "create")


def test_a_request_does_not_outlive_the_remote_job_that_sent_it(site):
    """The job hands its connection over, so the request is surely read after the job's end."""
    alice = site.user("alice")
    token = alice("token", "create", "--scope", "read,create").stdout
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address := f"\0gpuce-test-{uuid.uuid4()}")
        listener.listen()
        script = f"""
import socket
from gpuce.connections.starting import connect
from gpuce.home import Home
channel, out = connect(Home({alice.environ!r})), socket.socket(socket.AF_UNIX)
out.connect({address!r})
socket.send_fds(out, [b"x"], [channel.socket.fileno()])
"""
        assert site.run(token, shlex.join([sys.executable, "-c", script])) == ""
        with listener.accept()[0] as handing:
            (descriptor,) = socket.recv_fds(handing, 1, 1)[1]
    wanted = {"hashed": "0" * 64, "user": None, "name": "", "scopes": [], "seconds": None}
    request = {"method": "add_token", "arguments": wanted, "repeats": 0, "version": __version__}
    with socket.socket(fileno=descriptor) as left:
        left.settimeout(120)
        left.sendall(encode(request | {"config": "", "config_required": False, "pretend": ""}))
        assert left.recv(1000) == b""
    assert len(alice.json("token", "list")) == 1


def test_a_remote_job_in_a_batch_system_gets_no_token_on_the_daemons_host(folder, standin):
    environ = LSF(cluster := folder / "lsf").install(administrator="root")
    for path in cluster, cluster / "state":
        path.chmod(0o777)
    with sites.running(folder, standin.environ | environ) as site:
        site.configure(POOL, '[targets.lsf]\npoll_interval = "1s"')
        alice = site.user("alice")
        token = alice("token", "create", "--expires", "1h", "--scope", "read,create").stdout
        said = site.run(token, "exec " + in_job(site, "token create"), gpus=0)
        assert "cannot tell this process from one of that job's" in said
        job = site.start(token, gpus=0)
        assert f"job {job} came with a token" in alice.refusal("submit", "--", "true")
        alice("cancel", job)
        alice.finish(job)
        alice("token", "create")
        assert len(alice.json("token", "list")) == 2


@pytest.mark.parametrize(
    ("cgroup", "is_login"),
    [
        ("/user.slice/user-1000.slice/session-3.scope", True),
        ("/user.slice/user-0.slice/session-c1.scope", False),
        ("/user.slice/user-1000.slice/user@1000.service/tmux-spawn-1.scope", True),
        ("/system.slice/slurmstepd.scope/job_7/user.slice/user-1000.slice/session-3.scope", False),
        ("/", False),
    ],
)
def test_a_login_is_known_by_a_cgroup_that_no_batch_job_is_in(cgroup, is_login):
    assert socketguard.is_login([cgroup], 1000) == is_login


@pytest.mark.lab
def test_under_systemd_ssh_gives_a_login_and_a_service_does_not():
    asking = "cut", "-d:", "-f3-", "/proc/self/cgroup"
    with lab.running("systemd") as guest:
        by_ssh = subprocess.run([*guest.user, *asking], capture_output=True, text=True, check=True).stdout
        as_service = guest.admin("systemd-run", "--quiet", "--pipe", "--uid=alice", *asking)
    assert socketguard.is_login(by_ssh.split(), lab.ALICE)
    assert ".service" in as_service and not socketguard.is_login(as_service.split(), lab.ALICE)
