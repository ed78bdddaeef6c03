"""Transfers to and from real servers on loopback, and through a site's own command."""

import contextlib
import ssl
import subprocess
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from gpuce.testing.driver import eventually
from tests.support import needs


class Storage(BaseHTTPRequestHandler):
    """A file's name says how it behaves."""

    def do_GET(self):
        self.server.asked[self.path] += 1
        if self.path.startswith("/hangs"):
            self.server.closing.wait()
        elif self.path == "/absent":
            self.send_error(404)
        elif self.path == "/flaky" and self.server.asked[self.path] == 1:
            self.send_error(503)
        else:
            self.send_response(200)
            self.send_header("Content-Length", 99 if self.path == "/short" else len(self.path))
            self.end_headers()
            self.wfile.write(self.path.encode())

    def do_PUT(self):
        content = self.rfile.read(int(self.headers["Content-Length"]))
        if "forbidden" not in self.path:
            self.server.stored[self.path] = content
        self.send_response(403 if "forbidden" in self.path else 201)
        self.end_headers()


@contextlib.contextmanager
def storage(context=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), Storage) as server:
        server.asked, server.stored, server.closing = Counter(), {}, threading.Event()
        server.uri = f"{'https' if context else 'http'}://127.0.0.1:{server.server_port}"
        if context:
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()


@pytest.fixture
def web():
    with storage() as server:
        yield server


@pytest.fixture
def user(make_driver):
    driver = make_driver({"no_proxy": "*"})
    driver.configure("[transfer]\nretries = 1\n")
    return driver


def copy(user, source, destination=None, **how):
    """Submits a job that fetches a file, and sends two copies of it."""
    jdl = f"""Executable = "/bin/cat"; Arguments = "* | tee 'a copy' >second"; InputSandbox = "{source}";
        OutputSandbox = {{"a copy", "second"}}; OutputSandboxBaseDestURI = "{destination or ""}" """
    return user.submit(user.write("job.jdl", jdl.replace("*", f"'{source.rpartition('/')[2]}'")), **how)


def test_http_and_file_work_in_both_directions(user, web):
    (user.folder / "results").mkdir()
    there = copy(user, f"file://{user.write('local', 'content')}", f"{web.uri}/up")
    back = copy(user, f"{web.uri}/flaky", f"file://{user.folder}/results")
    user("wait", there, back)
    assert web.stored == {"/up/a%20copy": b"content", "/up/second": b"content"}
    files = {path.name: path.read_text() for path in (user.folder / "results").iterdir()}
    assert files == {"a copy": "/flaky", "second": "/flaky"}


def test_a_failed_transfer_names_its_file_after_bounded_tries(user, web):
    jobs = {
        copy(user, f"{web.uri}/absent"): "cannot fetch the input absent: HTTP Error 404: Not Found",
        copy(user, f"{web.uri}/short"): "input short: the server stopped 93 bytes short (tried 2 times)",
        copy(
            user, f"{web.uri}/good", f"{web.uri}/forbidden"
        ): "a copy: HTTP Error 403: Forbidden; nor second",
    }
    for job, reason in jobs.items():
        shown = user.finish(job)
        assert (shown["state"], shown["reason_code"]) == ("failed", "transfer")
        assert shown["reason"].endswith(reason)
    assert web.asked == {"/absent": 1, "/short": 2, "/good": 1}
    assert user.json("output", job) == [f"job-{job}/a copy", f"job-{job}/second"]


@pytest.mark.slow
def test_a_server_that_hangs_is_cancelled_or_timed_out(user, web):
    job = copy(user, f"{web.uri}/hangs")
    eventually(lambda: web.asked["/hangs"])
    user("cancel", job)
    assert user.finish(job)["state"] == "cancelled"
    assert "gathered no output" in user("output", job, status=1).stderr
    user.configure('[transfer]\nretries = 0\ntimeout = "0.3s"\n')
    assert "longer than the limit of 0.3s" in user.finish(copy(user, f"{web.uri}/hangs"))["reason"]


@pytest.mark.slow
def test_https_checks_the_server_and_shows_it_the_proxy(user):
    needs.programs("openssl")
    pem = user.folder / "both.pem"
    request = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    pem.write_bytes(subprocess.check_output([*request.split(), "-keyout", "-"]))
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=pem)
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_cert_chain(pem)
    with storage(context) as web:
        untrusting = copy(user, f"{web.uri}/data")
        trust = {"SSL_CERT_FILE": str(pem), "X509_USER_PROXY": str(pem)}
        user("wait", copy(user, f"{web.uri}/data", web.uri, env=trust))
        assert web.stored["/second"] == b"/data"
        assert "CERTIFICATE_VERIFY_FAILED" in user.finish(untrusting)["reason"]


@pytest.mark.slow
def test_other_schemes_go_to_the_sites_command(user):
    script = """#!/bin/sh
        case $1 in *hangs) sleep 600 ;; esac
        exec cp "$(echo "$1" | sed "s,^store://host,$STORE,")" "$(echo "$2" | sed "s,^store://host,$STORE,")" """
    settings = f'[transfer]\nretries = 0\ncommand = ["{user.write("carry", script, 0o755)}"]\n'
    user.configure(settings)
    user.environ["STORE"] = str(user.folder)
    user.write("remote", "content")
    user("wait", copy(user, "store://host/remote", "store://host"))
    assert (user.folder / "second").read_text() == "content"
    assert (
        "input absent: carry exited with status 1: cp:"
        in user.finish(copy(user, "store://host/absent"))["reason"]
    )
    user.configure(settings + 'timeout = "0.3s"\n')
    assert "longer than the limit" in user.finish(copy(user, "store://host/hangs"))["reason"]
