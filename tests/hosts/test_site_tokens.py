"""Which token a site is sent, and whose certificates are trusted."""

import contextlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from gpuce.testing.driver import eventually
from tests.support.authority import Authority
from tests.support.service import serving


@contextlib.contextmanager
def listening():
    """Yields the URL of a site that refuses everything, and the tokens that it has been sent."""
    heard = set()

    class Handler(BaseHTTPRequestHandler):
        def refuse(self):
            heard.add(self.headers["Authorization"].removeprefix("Bearer "))
            self.send_error(401)

        do_GET = do_POST = refuse

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", heard
        finally:
            server.shutdown()


def test_a_token_goes_only_to_the_site_that_it_was_given_for(hosts, laptop, folder):
    site = hosts["ce"].there
    token = site("token", "create").stdout.strip()
    with serving(site) as url, listening() as (other, heard):
        laptop.environ |= {"BEARER_TOKEN": token}
        laptop("host", "add", "site", url)
        assert [path.stat().st_mode & 0o777 for path in laptop.home.glob("site-tokens/*")] == [0o600]
        tables = laptop.settings.read_text()
        tables += f'[targets.bare]\nkind = "host"\nserver = "{other}"\n'
        tables += f'[targets.filed]\nkind = "host"\nserver = "{other}"\ntoken_file = "~/token"\n'
        laptop.configure(tables)
        (laptop.user_home / "token").touch()

        listing = laptop("host", "ls").stdout
        assert "run `gpuce host login bare`" in listing
        laptop("gpus", "--on", "all", status=None)
        assert laptop.output(laptop.submit("--on", "bare,filed,site", "echo", "hello")) == "hello\n"
        assert "must not go to another site" in laptop.refusal("host", "add", "filed", url)
        laptop.configure(tables.replace(url, other))
        laptop("gpus", "--on", "site", status=1)
        assert heard == set()

        (laptop.user_home / "token").write_text("its-own")
        laptop("gpus", "--on", "filed", status=1)
        assert heard == {"its-own"}
        laptop.configure(tables)
        laptop("host", "remove", "site")
        assert not list(laptop.home.glob("site-tokens/*"))


def test_over_tls_a_kept_token_outlasts_the_daemon_and_is_renewed_by_a_login(hosts, laptop, folder):
    site, authority = hosts["ce"].there, Authority(folder / "authority")
    certificate, key = authority.issue("ce")
    trusting = {"SSL_CERT_FILE": str(authority.file)}

    def with_new_token():
        return {**trusting, "BEARER_TOKEN": site("token", "create").stdout}

    with serving(site, "--certificate", certificate, "--key", key) as url:
        assert url.startswith("https://")
        laptop("host", "add", "site", url, env=with_new_token())
        assert "SSL_CERT_FILE" in laptop("gpus", "--on", "site", status=1).stderr
        assert laptop.output(laptop.submit("--on", "site", "echo", "first", env=trusting)) == "first\n"

        assert (
            "cannot log in"
            in laptop("host", "login", "site", env=trusting | {"BEARER_TOKEN": "x"}, status=1).stderr
        )
        laptop("daemon", "stop")
        laptop("gpus", "--on", "site", env=trusting)
        site("token", "revoke", site.json("token", "list")[0]["id"])
        job = laptop.submit("--on", "site", "echo", "second")
        eventually(lambda: "gpuce host login site" in laptop("why", job).stdout, "the reason")
        laptop("host", "login", "site", env=with_new_token())
        assert laptop.output(job) == "second\n"
