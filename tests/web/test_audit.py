"""The audit log."""

import contextlib
import sys
from datetime import date

import pytest

from gpuce.api import calls
from gpuce.connections.local import SocketConnection
from gpuce.model.errors import Refused
from gpuce.store import audit
from gpuce.testing.driver import eventually
from tests.support import site as sites
from tests.support import system as systems
from tests.support.terminal import lines_on_terminal


@pytest.fixture
def site(folder, standin):
    with sites.running(folder, standin.environ) as site:
        yield site


def test_it_says_who_did_what_from_where_and_with_which_token(site):
    alice, token = site.user("alice"), site.issuer.token("ann", jti="first")
    job = site.submit(token, "echo s3cret", env={"KEY": "s3cret"})
    for _ in range(3):
        site.log(token, job)
    site.post(token, "/jobs", {"command": ["true"], "options": {"on": "else\x1b[2Jwhere"}})
    own = alice("token", "create").stdout
    site.post(own, f"/jobs/{job}/controls/cancel")
    site.get("gpuce_forged", "/me")
    site.http.get("/health")
    alice("ls")
    alice.submit("--", "true")
    site.root("ban", "alice")

    entries = site.root.json("audit")
    own_id, forged_id = site.root.json("token", "list")[0]["id"], entries[-3]["token"]
    assert [
        (one["user"], one["address"], one["token"], one["action"], bool(one["refused"])) for one in entries
    ] == [
        ("pool01", "127.0.0.1", "first", "read", False),
        ("pool01", "127.0.0.1", "first", "submit", False),
        ("pool01", "127.0.0.1", "first", "open_log", False),
        ("pool01", "127.0.0.1", "first", "submit", True),
        ("alice", None, None, "add_token", False),
        # A token is checked before a control's options are read.
        ("alice", "127.0.0.1", own_id, "read", False),
        ("alice", "127.0.0.1", own_id, "cancel", True),
        (None, "127.0.0.1", forged_id, "whoami", True),
        ("alice", None, None, "submit", False),
        ("root", None, None, "ban", False),
    ]
    assert entries[1]["details"] == {"id": str(job), "count": "1", "target": "local"}
    assert (entries[1]["subject"], entries[1]["peer_user"]) == (site.subject("ann"), "sys")
    assert entries[4]["details"]["token_id"] == own_id and entries[9]["details"] == {"who": "alice"}

    assert site.root.json("audit", "--subject", site.subject("ann"), "--refused") == entries[3:4]
    assert site.root.json("audit", "--user", "alice", "-n", 2, "--since", "1h") == [entries[6], entries[8]]
    assert site.root.json("audit", "--token", own_id, "--until", "1h") == []
    assert len(site.root("audit").stdout.splitlines()) == 1 + len(entries)
    assert "administrator" in site.user("bob").refusal("audit")
    for path in site.system.state.glob("hosts/*/audit/*"):
        assert path.stat().st_mode & 0o77 == 0
        assert not any(secret in path.read_text() for secret in ("s3cret", token, own.strip()))


@pytest.mark.slow
def test_a_flood_is_bounded_and_pushes_out_only_its_senders_refusals(site):
    alice, bob = site.user("alice"), site.user("bob")
    alice.submit("--", "true")
    for user in alice, bob:
        user.refusal("drain", "local")
    with SocketConnection(alice.environ) as connection:
        connection.bearer = alice("token", "create").stdout.strip()
        # Each character takes twelve bytes.
        for _ in range(1500):
            with pytest.raises(Refused):
                connection.call(calls.SHOW, {"job": "\U0001f600" * 1000})
    size = sum(path.stat().st_size for path in site.system.state.glob("hosts/*/audit/*.*"))
    assert audit.FILE_BYTES["refusals"] < size < 2.1 * audit.FILE_BYTES["refusals"]
    kept = {(one["user"], one["action"]) for one in site.root.json("audit", "-n", 10_000)}
    assert kept == {("alice", "submit"), ("alice", "add_token"), ("alice", "show"), ("bob", "drain")}


def test_a_line_that_was_cut_short_spoils_no_other(tmp_path):
    audit.append(str(tmp_path), "ann", "jobs", {"at": "1"})
    with open(tmp_path / "ann.jobs", "a") as file:
        file.write('{"at":')
    audit.append(str(tmp_path), "ann", "jobs", {"at": "2"})
    (tmp_path / "empty.jobs").touch()
    assert audit.latest(str(tmp_path), 10, "", "", bool) == [{"at": "1"}, {"at": "2"}]


def test_a_refusal_keeps_no_secret_that_its_request_had(site):
    alice = site.user("alice")
    token = alice("token", "create").stdout.strip()
    alice.refusal("token", "revoke", token)
    for job in (
        {
            "command": ["true"],
            "sandbox": {"inputs": [["in", "https://me:s3cret@store.invalid/in?key=s3cret"]]},
        },
        {"command": ["true"], "options": {"env": ["KEY s3cret=1"]}},
        {"command": ["true"], "options": {"env": ["s3cret"]}},
        {"command": ["/bin/train --password s3cret"]},
    ):
        assert site.post(token, "/jobs", job).is_client_error
    entries = site.root.json("audit", "--refused")
    assert [one["action"] for one in entries] == ["revoke_token", *["submit"] * 4]
    assert "https://store.invalid" in entries[1]["refused"]
    assert "s3cret" not in str(entries) and token[:20] not in str(entries)


def test_an_entry_names_what_was_asked_for(site):
    site.root("drain", "local", "--at", at := f"{date.today().year + 1}-06-01T08:00:00Z")
    site.root("undrain", "local")
    site.root("ban", "alice")
    for words in ["ls"], ["ls", "--all"]:
        site.user("alice").refusal(*words)
    entries = site.root.json("audit")
    assert [one["action"] for one in entries] == ["drain", "undrain", "ban", "ls", "ls"]
    assert entries[0]["details"]["at"] == at.replace("Z", ".000Z")


def test_a_terminal_gets_a_line_for_an_entry_and_a_token_that_can_be_looked_up(site):
    token = site.issuer.token("ann", jti="0f8fad5b-d9cb-469f-a165-70867728950e")
    for _ in range(3):
        site.submit(token, "true")
    lines = lines_on_terminal(site.root, "audit")
    assert "".join(lines).count(site.subject("ann")) == 1 and max(map(len, lines)) <= 80
    rows = [line.split()[2:] for line in lines[-3:]]
    assert rows == [
        ["pool01", "127.0.0.1", "0f8fad5b-d", "submit", f"id={n}", "target=local"] for n in (1, 2, 3)
    ]
    site.submit(site.issuer.token("ann", jti="x0f8fad5b"), "true")
    assert site.root.json("audit", "--token", "0f8fad5b") == site.root.json("audit")[:4]


def test_a_misspelt_user_gets_a_hint(site):
    assert "did you mean alice?" in site.root("audit", "--user", "alcie").stderr
    assert site.root("audit", "--user", "alice").stderr == ""


@contextlib.contextmanager
def full_disk(system):
    def fill():
        """The daemon gives up its reserve, and a writer that goes on takes that too."""
        had_reserve = system.root.execute("find", system.state, "-name", "reserve").stdout
        system.root.execute("sh", "-c", f"cat /dev/zero >>{system.state}/filler", status=1)
        return not had_reserve

    eventually(fill)
    try:
        yield
    finally:
        system.root.execute("rm", f"{system.state}/filler")


def actions(system):
    return [(one["user"], one["action"], bool(one["refused"])) for one in system.root.json("audit")]


def test_what_is_done_on_a_full_disk_is_recorded(folder, standin):
    with systems.small_disk(folder) as prefix, systems.running(folder, "", standin.environ, prefix) as system:
        root, ann, bob = system.root, system.user("daemon"), system.user("bin")
        hers, his = (user.submit("--gpus", 0, "--", "sleep", 900) for user in (ann, bob))
        ann.reach(hers, "running")
        with full_disk(system):
            bob.refusal("cancel", hers)
            root("cancel", hers)
            ann.finish(hers)
            root("purge", hers)
            root("ban", "bin")
            assert root.finish(his)["state"] == "cancelled"
            done = [("bin", "cancel", True), *(("root", verb, False) for verb in ("cancel", "purge", "ban"))]
            assert actions(system)[2:] == done
        system.stop()
        system.start()
        root("unban", "bin")
        assert actions(system)[2:] == [*done, ("root", "unban", False)]


# Each makes a long entry. It prints how many were carried out before the first refusal.
MANY_CALLS = """
from gpuce.api import calls
from gpuce.connections.local import SocketConnection
from gpuce.model.errors import GpuceError

with SocketConnection() as connection:
    for done in range(200):
        try:
            connection.call(calls.CONTROL, {"verb": "hold", "asked_at": 0, **calls.job_filter(name="x" * 300)})
        except GpuceError as error:
            print(done, error)
            break
"""


def test_a_call_that_a_full_disk_has_no_room_to_record_is_refused_and_others_go_on(folder, standin):
    with systems.small_disk(folder) as prefix, systems.running(folder, "", standin.environ, prefix) as system:
        root, ann, bob = system.root, system.user("daemon"), system.user("bin")
        with full_disk(system):
            for user, name in (ann, "daemon"), (root, "root"):
                done, _, refusal = user.execute(sys.executable, "-c", MANY_CALLS).stdout.partition(" ")
                assert "audit log" in refusal and "is full" in refusal
                refused = [bool(one["refused"]) for one in root.json("audit", "--user", name, "-n", 1000)]
                assert int(done) > 0 and refused == [False] * int(done) + [True]
            bob("purge", "--all")
            root("ban", "sys")
            assert actions(system)[-2:] == [("bin", "purge", False), ("root", "ban", False)]
        eventually(lambda: ann("hold", "--all", status=None).returncode == 0)
