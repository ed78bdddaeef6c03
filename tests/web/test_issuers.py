"""An issuer's keys, fetched over HTTP from a server on loopback."""

import asyncio
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import httpx
import pytest

from gpuce.daemon.remote import issuers
from gpuce.model.errors import Unauthorized
from gpuce.settings import remote
from tests.support import system as systems
from tests.support.service import Issuer, serving

DISCOVERY = "/vo/.well-known/openid-configuration"


class WebIssuer(Issuer):
    """`asked` has the path of each request. `reply`, if set, is the status and body of every answer."""

    def __init__(self, folder):
        super().__init__(folder)
        self.asked, self.reply = [], None
        issuer = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                issuer.asked.append(self.path)
                pages = {
                    DISCOVERY: json.dumps({"jwks_uri": issuer.keys_url}),
                    "/keys": issuer.jwks.read_text(),
                }
                status, body = issuer.reply or ((200, pages[self.path]) if self.path in pages else (404, ""))
                self.send_response(status)
                self.end_headers()
                self.wfile.write(body.encode())

        self.server = HTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server.server_port}/vo/"
        self.keys_url = f"http://127.0.0.1:{self.server.server_port}/keys"


@pytest.fixture
def issuer(folder, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    issuer = WebIssuer(folder)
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


def test_plain_http_is_only_for_a_loopback_address(issuer, accepts, caplog):
    issuer.keys_url = issuer.keys_url.replace("127.0.0.1", "localhost")
    assert not accepts(issuer.token("ann"))
    assert issuer.asked == [DISCOVERY]
    assert f"{issuer.keys_url} is not https" in caplog.text
