"""An issuer's keys, fetched over HTTPS from a server on loopback, and what its tokens must say."""

import asyncio
import json
import ssl
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import httpx
import pytest

from gpuce.daemon.remote import issuers
from gpuce.model.errors import Unauthorized
from gpuce.settings import remote
from tests.support import system as systems
from tests.support.authority import Authority
from tests.support.service import ALL_SCOPES, Issuer, serving

DISCOVERY = "/vo/.well-known/openid-configuration"


class WebIssuer(Issuer):
    """`asked` has the path of each request. `reply`, if set, is the status and body of every answer."""

    def __init__(self, folder):
        super().__init__(folder)
        self.asked, self.reply, self.discovery = [], None, DISCOVERY
        issuer = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                issuer.asked.append(self.path)
                pages = {
                    issuer.discovery: json.dumps({"issuer": issuer.url, "jwks_uri": issuer.keys_url}),
                    "/keys": issuer.jwks.read_text(),
                }
                status, body = issuer.reply or ((200, pages[self.path]) if self.path in pages else (404, ""))
                self.send_response(status)
                self.end_headers()
                self.wfile.write(body.encode())

        self.server = HTTPServer(("127.0.0.1", 0), Handler)
        self.authority = Authority(folder / "certificates")
        self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.tls.load_cert_chain(*self.authority.issue("issuer"))
        self.server.socket = self.tls.wrap_socket(self.server.socket, server_side=True)
        self.url = f"https://127.0.0.1:{self.server.server_port}/vo/"
        self.keys_url = f"https://127.0.0.1:{self.server.server_port}/keys"


@pytest.fixture
def issuer(folder, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    issuer = WebIssuer(folder)
    monkeypatch.setenv("X509_CERT_DIR", str(issuer.authority.folder))
    threading.Thread(target=issuer.server.serve_forever, args=[0.05]).start()
    yield issuer
    issuer.server.shutdown()
    issuer.server.server_close()


@pytest.fixture
def accepts(issuer, monkeypatch):
    """Whether a token is taken, `after` so many more seconds on the daemon's clock."""
    known, skipped = issuers.Issuers(), []
    monkeypatch.setattr(issuers, "time", SimpleNamespace(monotonic=lambda: float(sum(skipped))))

    def accepts(token, after=0, jwks=None):
        skipped.append(after)
        trusted = remote.Issuer(url=issuer.url, audience=("ce",), vo="dteam", account="daemon", jwks=jwks)
        try:
            asyncio.run(known.verify(token, (trusted,)))
        except Unauthorized:
            return False
        return True

    return accepts


def test_the_daemon_finds_the_keys_through_the_openid_configuration(folder, issuer):
    settings = f'[[serve.issuers]]\nurl = "{issuer.url}"\naudience = ["ce"]\nvo = "dteam"\naccount = "daemon"'
    headers = {"Authorization": f"Bearer {issuer.token('ann')}"}
    with systems.running(folder, settings, {"no_proxy": "*"}) as system, serving(system.user("sys")) as url:
        for _ in range(2):
            me = httpx.get(f"{url}/api/v1/me", headers=headers, timeout=120, trust_env=False).json()
            assert (me["user"], me["subject"], me["vo"]) == ("daemon", f"{issuer.url},ann", "dteam")
    assert issuer.asked == [DISCOVERY, "/keys"]


def test_keys_at_a_named_url_need_no_configuration(issuer, accepts):
    assert accepts(issuer.token("ann"), jwks=issuer.keys_url)
    assert issuer.asked == ["/keys"]


def test_keys_are_fetched_for_a_new_one_and_each_hour(issuer, accepts):
    first = issuer.token("ann")
    assert accepts(first)
    issuer.rotate()
    second = issuer.token("ann")
    assert not accepts(second, after=1) and issuer.asked.count("/keys") == 1
    assert accepts(second, after=5) and not accepts(first)
    issuer.rotate()
    assert accepts(second, after=3599) and issuer.asked.count("/keys") == 2
    assert not accepts(second, after=2)


@pytest.mark.parametrize("reply", [(503, ""), (200, "<html>"), (200, "{}")])
def test_the_last_keys_hold_for_two_days_of_an_outage(issuer, accepts, reply):
    token = issuer.token("ann")
    assert accepts(token)
    issuer.reply = reply
    assert accepts(token, after=2 * 86400 - 1)
    assert not accepts(token, after=2)
    issuer.reply = None
    assert accepts(token, after=6)


def test_an_issuer_cannot_send_us_to_plain_http(issuer, accepts, caplog):
    issuer.keys_url = issuer.keys_url.replace("https", "http")
    assert not accepts(issuer.token("ann"))
    assert issuer.asked == [DISCOVERY]
    assert f"{issuer.keys_url} is not https" in caplog.text


def test_an_issuer_needs_a_certificate_for_its_name_from_a_trusted_authority(issuer, accepts, monkeypatch):
    token = issuer.token("ann")
    with monkeypatch.context() as without:
        without.setenv("X509_CERT_DIR", str(issuer.authority.folder / "missing"))
        assert not accepts(token)
    issuer.tls.load_cert_chain(*issuer.authority.issue("other", "DNS:other.example"))
    assert not accepts(token, after=6) and issuer.asked == []
    issuer.tls.load_cert_chain(*issuer.authority.issue("issuer"))
    assert accepts(token, after=6)


def test_the_configuration_may_come_before_the_issuers_path(issuer, accepts):
    issuer.discovery = "/.well-known/openid-configuration/vo"
    assert accepts(issuer.token("ann"))


def test_a_token_is_taken_as_the_wlcg_profile_has_it(issuer, accepts):
    now = time.time()
    for claims in [
        {"wlcg.ver": "1.17"},
        {"aud": ["other", "https://wlcg.cern.ch/jwt/v1/any"]},
        {"iat": now, "exp": now + 6 * 3600, "nbf": now + 30},
        {"sub": "host:portal.example", "unheard-of": {}},
    ]:
        assert accepts(issuer.token("ann", **claims)), claims
    for claims in [
        *({"wlcg.ver": version} for version in ("2.0", "10.0", "1", 1.0, None)),
        *({"sub": sub} for sub in ("", "x" * 256, "é", "a\nb", 7, None)),
        *({"exp": at} for at in (now + 3650 * 86400, now + 7 * 3600, now - 1, float("inf"), "soon")),
        {"iat": now + 86400, "exp": now + 90000},
        {"nbf": now + 3000},
        {"iat": None},
        {"jti": None},
        {"wlcg.groups": "/dteam"},
        {"scope": "compute.read storage.read"},
    ]:
        assert not accepts(issuer.token("ann", **claims)), claims


@pytest.mark.parametrize(
    ("scope", "groups", "allowed"),
    [
        (None, ["/dteam"], ALL_SCOPES),
        ("openid wlcg.groups", ["/dteam/gpu"], ALL_SCOPES),
        (None, ["/dteam/other", "/atlas"], ""),
        ("compute.read", ["/dteam"], "compute.read"),
        ("storage.read:/", ["/dteam"], ""),
    ],
)
def test_groups_stand_for_scopes_only_in_a_token_with_no_capability(issuer, scope, groups, allowed):
    trusted = remote.Issuer(url=issuer.url, audience=("ce",), vo="dteam", groups={"/dteam/gpu": "daemon"})
    token = issuer.token("ann", scope=scope, **{"wlcg.groups": groups})
    scopes = asyncio.run(issuers.Issuers().verify(token, (trusted,))).scopes
    assert scopes & set(ALL_SCOPES.split()) == set(allowed.split())


def test_a_known_key_serves_while_another_request_waits_for_the_issuer(issuer, monkeypatch):
    trusted = (remote.Issuer(url=issuer.url, audience=("ce",), vo="dteam", account="daemon"),)
    known, token, answering = issuers.Issuers(), issuer.token("ann"), threading.Event()

    async def check():
        await known.verify(token, trusted)
        monkeypatch.setattr(issuers, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + 7200))
        monkeypatch.setattr(issuers, "_fetch_keys", lambda issuer: answering.wait() and {})
        first, second = (asyncio.ensure_future(known.verify(token, trusted)) for _ in range(2))
        await asyncio.sleep(0)
        waiting = not first.done(), not second.done()
        answering.set()
        await asyncio.gather(first, second, return_exceptions=True)
        return waiting

    assert asyncio.run(check()) == (True, False)
