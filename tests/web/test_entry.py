"""Who gets in: every route, through a service that runs as nobody special, before a system daemon."""

import time

import httpx
import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import ec

from gpuce.testing.driver import eventually
from gpuce.web.app import OPERATIONS
from tests.support import system as systems
from tests.support.service import Issuer, serving

SHARING = '[serve]\nshared_accounts = ["daemon"]\n'
RULES = 'subjects = { ann = "daemon", twin = "daemon", boss = "root" }\ngroups = { "/dteam/gpu" = "4242" }'
JOB = {
    "command": ["sh", "-c", "echo s3cret >out; id -u; exec sleep 900"],
    "sandbox": {"outputs": [["out", None]]},
}
GUARDED = [operation for operation in OPERATIONS if not operation.open_to_all]


class Site:
    def __init__(self, system, issuer, http):
        self.system, self.issuer, self.http = system, issuer, http

    def ask(self, token, method, path, **options):
        headers = {} if token is None else {"Authorization": f"Bearer {token}"}
        return self.http.request(
            method, path if path.startswith("/api") else f"/api/v1{path}", headers=headers, **options
        )

    def try_all(self, token, operations, job=1):
        """Each route's status, for a request that would work if it were let in."""
        statuses = {}
        for operation in operations:
            for verb in ("cancel", "suspend") if "{verb}" in operation.path else ("",):
                path = operation.path.format(id=job, verb=verb, stream="stdout", name="out", upload="u")
                body = {"ids": [str(job)]} if "/v1/controls" in path else {} if "controls" in path else JOB
                handed = {"follow": {"keys": []}, "settle": {"key": "k"}, "give-back": {"ids": [str(job)]}}
                body = handed[path.rpartition("/")[2]] if "/handed/" in path else body
                options = {"json": body} if operation.takes else {}
                statuses[operation.method, path] = self.ask(
                    token, operation.method, path, **options
                ).status_code
        return statuses

    def start(self, token):
        job = self.ask(token, "POST", "/jobs", json=JOB).json()["id"]
        uid = eventually(lambda: self.ask(token, "GET", f"/jobs/{job}/logs/stdout").text)
        return job, int(uid)

    def states(self):
        return [job["state"] for job in self.system.root.json("ls", "--all")]


@pytest.fixture
def site(folder, standin):
    issuer = Issuer(folder)
    with systems.running(folder, SHARING + issuer.settings(RULES), standin.environ) as system:
        with (
            serving(front := system.user("sys")) as url,
            httpx.Client(base_url=url, timeout=120, trust_env=False) as http,
        ):
            yield Site(system, issuer, http)
        logs = (front.folder / "serve.log").read_text() + (folder / "system.log").read_text()
        assert "gpuce_" not in logs and "eyJ" not in logs and "Traceback" not in logs


def test_only_health_and_the_page_are_open():
    assert {operation.path for operation in OPERATIONS if operation.open_to_all} <= {"/api/v1/health", "/"}


def test_no_route_takes_a_missing_bad_expired_or_revoked_token(site):
    issuer, root = site.issuer, site.system.root
    site.start(issuer.token("ann"))
    expired = root("token", "create", "--user", "bin", "--expires", "0s").stdout.strip()
    revoked = root("token", "create", "--user", "bin", "--name", "gone").stdout.strip()
    assert site.ask(revoked, "GET", "/me").json()["user"] == "bin"
    root("token", "revoke", *(one["id"] for one in root.json("token", "list") if one["name"] == "gone"))
    claims = jwt.decode(issuer.token("ann"), options={"verify_signature": False})
    forgeries = [
        issuer.token("ann", exp=time.time() - 600),
        issuer.token("ann", exp=None),
        issuer.token("ann", aud="another-ce"),
        issuer.token("ann", iss="https://other.example"),
        issuer.token("ann", key=ec.generate_private_key(ec.SECP256R1())),
        jwt.encode(claims, None, "none", {"kid": "key1"}),
        jwt.encode(claims, "x" * 32, "HS256", {"kid": "key1"}),
    ]
    for token in None, "nonsense", "gpuce_nonsense", expired, revoked, *forgeries:
        assert set(site.try_all(token, GUARDED).values()) == {401}, token
    assert site.http.get("/api/v1/jobs", params={"access_token": issuer.token("ann")}).status_code == 401
    assert site.ask(None, "GET", "/health").json() == {"status": "ok"}
    assert site.states() == ["running"]
    assert not any(expired.encode() in path.read_bytes() for path in site.system.state.rglob("store.db*"))


@pytest.mark.slow
def test_each_route_needs_its_scope(site):
    token = site.issuer.token
    site.start(token("ann"))
    about_oneself = "/api/v1/me", "/api/v1/openapi.json"
    routes = [operation for operation in GUARDED if operation.path not in about_oneself]
    assert set(site.try_all(token("ann", scope="storage.read:/"), routes).values()) == {403}
    # This one only reads, and is a POST for the length of its question.
    changing = [one for one in routes if one.method != "GET" and one.path != "/api/v1/handed/follow"]
    reader = site.system.root("token", "create", "--user", "bin", "--scope", "read").stdout.strip()
    assert set(site.try_all(reader, changing).values()) == {403}
    assert (
        site.ask(token("ann", scope="compute.modify"), "POST", "/jobs/1/controls/cancel").status_code == 403
    )
    assert site.states() == ["running"]
    assert (
        site.ask(token("ann", scope="compute.cancel"), "POST", "/jobs/1/controls/cancel").status_code == 200
    )


@pytest.mark.slow
def test_nobody_reaches_anothers_job_even_on_one_account(site):
    ann, twin = site.issuer.token("ann"), site.issuer.token("twin")
    running, uid = site.start(ann)
    ended, _ = site.start(ann)
    site.ask(ann, "POST", f"/jobs/{ended}/controls/cancel")
    eventually(lambda: site.ask(ann, "GET", f"/jobs/{ended}/output/out").text == "s3cret\n")
    assert uid == 1 and site.ask(ann, "GET", f"/jobs/{ended}").json()["vo"] == "dteam"

    about_a_job = [one for one in GUARDED if "{id}" in one.path or "controls" in one.path]
    private = [
        one
        for one in about_a_job
        if (one.path.count("/") > 4 and "why" not in one.path) or "controls" in one.path
    ]
    local = site.system.user("bin")("token", "create").stdout.strip()
    for job in running, ended:
        assert set(site.try_all(twin, about_a_job, job).values()) == {404}
        assert set(site.try_all(local, private, job).values()) == {403}
        assert "s3cret" not in site.ask(local, "GET", f"/jobs/{job}").text
    assert (
        site.ask(twin, "GET", "/jobs").json()["jobs"] == site.ask(twin, "GET", "/queue").json()["jobs"] == []
    )
    assert site.ask(twin, "POST", "/controls/cancel", json={"all": True}).json()["count"] == 0
    assert (
        site.ask(twin, "POST", "/jobs", json={"command": ["true"], "options": {"after": running}}).status_code
        == 400
    )
    assert site.ask(twin, "POST", "/jobs", json={"command": ["true"], "vo": "atlas"}).status_code == 400
    assert site.states() == ["running", "cancelled"]
    totals = [site.ask(token, "GET", "/usage").json()["total"]["jobs"] for token in (ann, twin, local)]
    assert totals == [1, 0, 0]

    # Nor through an upload's name, or a link in the place of a log.
    site.ask(ann, "PUT", "/uploads/u/data", content=b"hers")
    theft = {"command": ["cat", "data"], "upload": "u", "sandbox": {"inputs": [["data", "data"]]}}
    assert site.ask(twin, "POST", "/jobs", json=theft).status_code == 400
    job = site.ask(
        twin, "POST", "/jobs", json={"command": ["ln", "-sf", f"../{ended}/output/out", "../stdout"]}
    ).json()["id"]
    assert site.system.root.finish(job)["state"] == "succeeded"
    assert site.ask(twin, "GET", f"/jobs/{job}/logs/stdout").status_code == 404


@pytest.mark.slow
def test_accounts_come_from_the_sites_rules_and_keys_rotate(site):
    issuer = site.issuer
    assert site.start(issuer.token("someone", **{"wlcg.groups": ["/dteam", "/dteam/gpu"]}))[1] == 4242
    assert "root" in site.ask(issuer.token("boss"), "GET", "/me").json()["error"]
    assert site.ask(issuer.token("stranger"), "GET", "/me").status_code == 403
    old = issuer.token("ann")
    issuer.rotate()
    eventually(lambda: site.ask(issuer.token("ann"), "GET", "/me").status_code == 200)
    assert site.ask(old, "GET", "/me").status_code == 401

    user = site.system.user("bin")
    assert "administrator" in user.refusal("token", "create", "--user", "sys")
    site.system.root("token", "create")
    assert user.json("token", "list") == []
    assert "no token" in user.refusal("token", "revoke", site.system.root.json("token", "list")[0]["id"])
