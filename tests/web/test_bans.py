"""A ban holds at once, also for what is under way."""

import select
import socket

import httpx
import pytest

from gpuce.testing.driver import eventually
from tests.support import site as sites
from tests.support.site import POOL, bearing


@pytest.fixture
def site(folder, standin):
    with sites.running(folder, standin.environ) as site:
        yield site


def test_a_ban_of_a_subject_ends_its_jobs_and_streams_and_nobody_elses(site):
    ann, ben = site.issuer.token("ann"), site.issuer.token("ben")
    stubborn = site.start(ann, "trap '' TERM; echo deaf; exec sleep 900", grace="10m")
    waiting, his = site.submit(ann, "true", after=stubborn), site.start(ben)
    eventually(lambda: "deaf" in site.log(ann, stubborn))
    with site.http.stream("GET", f"/jobs/{stubborn}/logs/stdout?follow=true", headers=bearing(ann)) as log:
        lines = log.iter_lines()
        assert next(lines) == "started"
        assert site.root.json("ban", site.subject("ann"), "--reason", "mining")["cancelled"] == 2
        with pytest.raises(httpx.RemoteProtocolError):
            list(lines)
    assert [site.root.reach(job, "cancelled")["attempts"] for job in (stubborn, waiting)] == [1, 0]
    assert site.get(ben, f"/jobs/{his}").json()["state"] == "running"

    site.system.stop("KILL")
    site.system.start()
    refusal = site.get(site.issuer.token("ann"), "/me")
    assert refusal.status_code == 403 and "banned" in refusal.text and "mining" not in refusal.text
    ((subject, reason),) = [(ban["subject"], ban["reason"]) for ban in site.root.json("ban")]
    assert (subject, reason) == (site.subject("ann"), "mining")
    assert site.root("unban", subject).stdout == f"unbanned {subject}\n"
    assert site.account_of("ann") == "pool01" and "not banned" in site.root.refusal("unban", subject)


def test_a_ban_of_a_user_ends_their_waits_transfers_and_tokens(site):
    alice, bob = site.user("alice"), site.user("bob")
    token, his = alice("token", "create").stdout, bob.submit("--", "sleep", 900)
    address, headers = (
        (site.http.base_url.host, site.http.base_url.port),
        f"Host: x\r\nAuthorization: Bearer {token.strip()}\r\n",
    )
    with socket.create_connection(address, 120) as wait, socket.create_connection(address, 120) as upload:
        # It is for another's job, which the ban will not end.
        wait.sendall(f"GET /api/v1/wait?id={his}&timeout=30 HTTP/1.1\r\n{headers}\r\n".encode())
        upload.sendall(
            f"PUT /api/v1/uploads/u/big HTTP/1.1\r\n{headers}Content-Length: 1000000\r\n\r\nx".encode()
        )
        eventually(lambda: list(site.system.state.rglob("draft.*")))
        site.root("ban", "alice")
        assert "banned" in alice.refusal("submit", "--", "true")
        eventually(lambda: select.select([upload], [], [], 0)[0] or not upload.send(b"x"))
        assert b" 403 " in upload.recv(100)
        assert bob.show(his)["ended_at"] is None

        # A wait that had gone on would now be answered.
        site.root("unban", "alice")
        bob("cancel", his)
        assert b" 403 " in wait.recv(100)


def test_a_banned_accounts_holder_gets_no_other_and_a_banned_stranger_gets_none(site):
    site.configure(POOL + '\ngroups = { "/dteam/gpu" = "pool03" }')
    assert site.account_of("ann") == "pool01"
    for who in "pool01", "pool02", site.subject("cat"):
        site.root("ban", who)
    gpu = {"wlcg.groups": ["/dteam/gpu"]}
    assert "banned" in site.account_of("ann", **gpu) and "banned" in site.account_of("cat", **gpu)
    assert "no free account" in site.account_of("ben") and site.account_of("ben", **gpu) == "pool03"


def test_only_an_administrator_bans_and_only_someone_who_could_exist(site):
    alice = site.user("alice")
    for words in ["ban", "bob"], ["ban"], ["unban", "bob"]:
        assert "administrator" in alice.refusal(*words)
    assert "yourself" in site.root.refusal("ban", "root")
    assert f"{site.issuer.url},SUB" in site.root.refusal("ban", "ann")
    assert site.root.json("ban") == []


def test_a_users_subordinate_uids_are_no_other_users(site):
    site.accounts.uids["inner"] = uid = site.accounts.uids["bob"] + 100
    inner = site.user("inner")
    inner("ls")
    (site.system.folder / "subuid").write_text(f"# lent\nbob:{uid - 9}:10\n")
    assert "one of bob's subordinate ids" in inner.refusal("submit", "--", "true")


def test_a_ban_of_an_account_stays_with_its_holder_when_the_lease_ends(site):
    assert site.account_of("ann") == "pool01"
    site.root("ban", "pool01", "--reason", "mining")
    site.root("leases", "end", "pool01")
    assert "banned" in site.account_of("ann") and site.account_of("ben") == "pool01"
    assert [(ban["subject"], ban["reason"]) for ban in site.root.json("ban")] == [
        (site.subject("ann"), "mining")
    ]


def test_a_banned_administrator_cannot_use_the_tokens_that_they_made_for_others(site):
    site.configure(POOL, '[system]\nadmins = ["alice"]')
    hers, his = site.user("alice")("token", "create", "--user", "bob"), site.user("bob")("token", "create")
    assert site.get(hers.stdout, "/me").json()["user"] == "bob"
    site.root("ban", "alice")
    assert [site.get(made.stdout, "/me").status_code for made in (hers, his)] == [403, 200]
