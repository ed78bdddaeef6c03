"""The REST service over an ordinary user's own queue."""

import contextlib
import os
import re
import socket
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import psutil
import pytest

from gpuce.testing.driver import eventually
from tests.support import needs
from tests.support.service import serving


@pytest.fixture
def api(gpuce):
    gpuce.environ["DAEMONS_SECRET"] = "s3cret"
    with serving(gpuce) as url, client(gpuce, url) as api:
        yield api


def client(gpuce, url, **options):
    headers = {"Authorization": f"Bearer {gpuce('token', 'create').stdout.strip()}"}
    return httpx.Client(base_url=f"{url}/api/v1", headers=headers, timeout=120, trust_env=False, **options)


def submit(api, status=201, **job):
    response = api.post("/jobs", json=job)
    assert response.status_code == status, response.text
    return response.json()["id" if status == 201 else "error"]


def finish(api, job):
    eventually(lambda: api.get("/wait", params={"id": job, "timeout": 10}).json()["done"])
    return api.get(f"/jobs/{job}").json()


def test_a_job_with_its_sandbox_logs_and_usage(api):
    script = b'#!/bin/sh\necho $1 $NAMED ${DAEMONS_SECRET:-absent} $GPUCE_GPU_COUNT; echo err >&2; cat data >"a b.out"'
    assert api.put("/uploads/u1/run.sh", params={"executable": True}, content=script).status_code == 201
    assert api.put("/uploads/u1/data", content=b"\xff" * 3_000_000).status_code == 201
    sandbox = {"inputs": [["run.sh", "run.sh"], ["data", "data"]], "outputs": [["*.out", None]]}
    request = {"command": ["./run.sh", "é"], "sandbox": sandbox, "upload": "u1"}
    options = {"gpus": 2, "env": {"NAMED": "x"}, "key": "once"}
    job = submit(api, options=options, **request)
    assert submit(api, options=options, **request) == job
    assert api.get(f"/jobs/{job}/logs/stdout", params={"follow": True}).text == "é x absent 2\n"
    assert finish(api, job)["state"] == "succeeded"
    tail = api.get(f"/jobs/{job}/logs/stderr", params={"offset": -2})
    assert (tail.text, tail.headers["gpuce-offset"]) == ("r\n", "2")
    assert api.get(f"/jobs/{job}/output").json() == [
        {"name": "a b.out", "size": 3_000_000, "executable": False}
    ]
    assert api.get(f"/jobs/{job}/output/a b.out").content == b"\xff" * 3_000_000
    assert api.get("/usage", params={"by": ["model", "month"]}).json()["total"]["jobs"] == 1
    metrics = api.get("/metrics").text
    assert 'gpuce_jobs{state="succeeded"} 1.0' in metrics and 'gpuce_devices{state="free"} 8.0' in metrics


def test_jdl_sweeps_pages_and_controls(api, gpuce):
    jdl = 'Executable = "/bin/sh"; Arguments = "-c \'echo $GPUCE_GPU_COUNT\'"; GPUNumber = 2; Rank = 1;'
    accepted = api.post("/jobs", content=jdl, headers={"Idempotency-Key": "k"}).json()
    assert "Rank" in accepted["warnings"][0] and gpuce.output(accepted["id"]) == "2\n"
    assert api.post("/jobs", content=jdl, headers={"Idempotency-Key": "k"}).json()["id"] == accepted["id"]
    assert "line 1" in api.post("/jobs", content="Executable = ;").json()["error"]
    assert (
        api.post("/jobs", params={"dry_run": True}, json={"command": ["true"]}).json()["jobs"][0]["id"]
        is None
    )

    first = submit(api, command=["sleep", "90{n}"], params={"n": "1..5"}, options={"gpus": 8})
    page = api.get("/jobs", params={"limit": 4}).json()
    rest = api.get("/jobs", params={"limit": 4, "after": page["next"]}).json()
    assert [job["id"] for job in page["jobs"] + rest["jobs"]] == [1, 2, 3, 4, 5, 6] and rest["next"] is None
    gpuce.reach(first, "running")
    assert "held by job 2" in api.get(f"/jobs/{first + 1}/why").json()["details"][0]
    assert api.post(f"/jobs/{first}/controls/hold").status_code == 400
    for body in {}, {"all": True, "asked_at": 0}, {"older_than": "soon"}, {"ids": ["1"] * 10_001}:
        assert api.post("/controls/cancel", json=body).status_code == 400
    assert api.post("/controls/purge", json={"older_than": "30d"}).json()["count"] == 0
    assert api.post("/controls/cancel", json={"all": True}).json()["count"] == 5
    assert (
        api.get("/jobs/99").status_code == 404 and api.get("/jobs", params={"stat": "x"}).status_code == 400
    )


@pytest.mark.slow
def test_json_that_is_sent_as_a_form_is_told_its_type(api):
    reply = api.post("/jobs", content=' {"command": ["true"]}')
    assert reply.status_code == 400 and "Content-Type: application/json" in reply.json()["error"]


@pytest.mark.slow
def test_an_input_that_was_not_uploaded_is_named_without_the_servers_path(api, gpuce):
    for upload in {}, {"upload": "u"}:
        error = submit(api, 400, command=["true"], sandbox={"inputs": [["data", "data"]]}, **upload)
        assert "data was not uploaded" in error and str(gpuce.home) not in error


def test_glue_is_what_the_command_prints(api, gpuce):
    def timeless(text):
        return re.sub(r"\d{4}-\d\d-\d\dT[\d:]+Z", "", text)

    assert "which site" in api.get("/glue").json()["error"]
    gpuce.configure('[site]\nname = "TEST"')
    ldif = api.get("/glue", params={"format": "ldif", "schema": "2.1"}).text
    assert "A100" in ldif and timeless(ldif) == timeless(gpuce("glue", "--schema", "2.1").stdout)
    assert api.get("/glue").json()["ComputingService"][0]["AdminDomainID"] == "TEST"


@pytest.mark.slow
def test_a_remote_job_names_no_path_and_copies_no_variable(api):
    for options in (
        {"cwd": "/"},
        {"env_file": "/etc/passwd"},
        {"env": ["DAEMONS_SECRET"]},
        {"stdout": "../x"},
        {"input": "/etc/passwd"},
    ):
        submit(api, 400, command=["true"], options=options)
    submit(
        api, 400, command=["true"], file_variables=[{"name": "DAEMONS_SECRET", "pieces": [], "where": "f"}]
    )
    submit(api, 400, command=["true"], options={"stdout": "{p}/x"}, params={"p": [".."]})
    submit(api, 400, command=["true"], sandbox={"inputs": [["x", "/etc/passwd"]]})
    for name in "../x", "a/../../x", "/etc/passwd":
        submit(api, 400, command=["true"], sandbox={"inputs": [[name, name]]})
        assert api.put(f"/uploads/u/{name.replace('/', '%2F')}", content=b"").status_code == 400
    submit(api, 400, command=["true"], sandbox={"outputs": [["../context.json", None]]})
    submit(api, 403, command=["true"], sandbox={"outputs": [["x", "/tmp/x"]]})
    submit(api, 403, command=["true"], options={"on": "slurm", "native": "--uid=0"})
    submit(api, 403, command=["true"], options={"image": "x", "mount": "/"})
    assert api.put("/uploads/u/%2E%2E", content=b"x").status_code == 400
    assert api.get("/jobs").json()["jobs"] == []


@pytest.mark.slow
def test_transfers_reach_only_what_the_site_allows(api, gpuce):
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(302 if self.path == "/moved" else 200)
            self.send_header("Location", f"http://localhost:{self.server.server_port}/elsewhere")
            self.send_header("Content-Length", "0")
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        allowed, port = f"http://127.0.0.1:{server.server_port}", server.server_port
        gpuce.configure(f'[serve]\nallow_transfers = ["{allowed}"]')
        for uri in f"http://localhost:{port}/x", f"{allowed}@localhost:{port}/x", "file:///etc/passwd":
            submit(api, 403, command=["true"], sandbox={"inputs": [["x", uri]]})
        plain, moved = (
            submit(api, command=["true"], sandbox={"inputs": [["x", allowed + path]]})
            for path in ("/x", "/moved")
        )
        assert (finish(api, plain)["state"], finish(api, moved)["reason_code"]) == ("succeeded", "transfer")
        server.shutdown()
    assert sorted(asked) == ["/moved", "/x"]


def raw(api, head, body=b""):
    connection = socket.create_connection((api.base_url.host, api.base_url.port), timeout=120)
    connection.sendall(
        f"{head}\r\nHost: x\r\nAuthorization: {api.headers['authorization']}\r\n\r\n".encode() + body
    )
    return connection


def test_a_refused_jobs_upload_stays_only_until_its_room_is_needed(api, gpuce):
    def put(upload):
        return api.put(f"/uploads/{upload}/data", content=b"x" * 600).status_code

    def job(upload, **options):
        sandbox = {"inputs": [["data", "data"]]}
        return {"command": ["true"], "options": options, "upload": upload, "sandbox": sandbox}

    gpuce.configure('[serve]\nmax_sandbox = "1K"')
    submit(api, command=["true"])
    assert put("mended") == 201 and put("more") == 413
    assert "time" in submit(api, 400, **job("mended", time="soon"))
    submit(api, **job("mended", time="1h"))

    assert put("left") == 201 and "time" in submit(api, 400, **job("left", time="soon"))
    assert put("next") == 201 and "not uploaded" in submit(api, 400, **job("left"))
    assert put("more") == 413
    assert api.delete("/uploads/next").status_code == 200 and put("more") == 201


def test_a_control_of_one_job_needs_no_body(api, gpuce):
    gpuce("drain", "local")
    job = submit(api, command=["true"])
    assert api.post(f"/jobs/{job}/controls/hold").json()["count"] == 1
    assert "which jobs?" in api.post("/controls/cancel").json()["error"]
    assert gpuce.show(job)["state"] == "held"


@pytest.mark.slow
def test_limits_and_a_broken_upload(gpuce):
    gpuce.configure(
        '[serve]\nmax_body = "1K"\nmax_sandbox = "1M"\nmax_sandbox_files = 2\nmax_connections = 20'
    )
    with serving(gpuce) as url, client(gpuce, url) as api:
        # Refused on the head alone: the body is never sent.
        for head in "POST /api/v1/jobs HTTP/1.1", "PUT /api/v1/uploads/u/big HTTP/1.1":
            with raw(api, f"{head}\r\nContent-Length: 2000000") as connection:
                assert b" 413 " in connection.recv(100)
        assert api.post("/jobs", content=iter([b"x" * 600] * 3)).status_code == 413

        with raw(api, "PUT /api/v1/uploads/u/half HTTP/1.1\r\nContent-Length: 1000", b"x" * 10):
            eventually(lambda: list(gpuce.home.rglob("draft.*")))
        eventually(lambda: not list(gpuce.home.rglob("draft.*")))
        assert "half" in submit(
            api, 400, command=["true"], upload="u", sandbox={"inputs": [["half", "half"]]}
        )
        assert api.get("/jobs").json()["jobs"] == []
        assert [api.put(f"/uploads/u/{n}", content=b"x").status_code for n in range(3)] == [201, 201, 413]
        (old,) = gpuce.home.rglob("files.u")
        os.utime(old, (0, 0))
        assert api.put("/uploads/v/new", content=b"x").status_code == 201 and not old.exists()

        idle = [socket.create_connection((api.base_url.host, api.base_url.port)) for _ in range(20)]
        eventually(lambda: api.get("/health").status_code == 503)
        for connection in idle:
            connection.close()
        eventually(lambda: api.get("/health").status_code == 200)


@pytest.mark.slow
def test_the_rate_is_limited(gpuce):
    gpuce.configure("[serve]\nmax_rate = 1")
    with serving(gpuce) as url, client(gpuce, url) as api, client(gpuce, url) as other:
        assert 429 in [api.get("/me").status_code for _ in range(50)]
        assert other.get("/me").status_code == 200


@pytest.mark.slow
def test_beyond_loopback_it_needs_tls(gpuce):
    needs.programs("openssl")
    assert "--certificate" in gpuce.refusal("serve", "--host", "0.0.0.0")
    request = "req -x509 -noenc -newkey rsa -keyout k.pem -out c.pem -subj /CN=x -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(["openssl", *request.split()], cwd=gpuce.folder, check=True, capture_output=True)
    trusting = httpx.create_ssl_context(trust_env=False)
    trusting.load_verify_locations(gpuce.folder / "c.pem")
    with (
        serving(gpuce, "--certificate", "c.pem", "--key", "k.pem") as url,
        client(gpuce, url, verify=trusting) as api,
    ):
        assert url.startswith("https:") and api.get("/me").status_code == 200
    with serving(gpuce, "--behind-proxy", "127.0.0.9") as url, client(gpuce, url) as api:
        assert "proxy" in api.get("/me").json()["error"]


@pytest.mark.slow
def test_a_request_that_is_never_finished_is_dropped(gpuce):
    def reply(connection):
        with connection, connection.makefile("rb") as stream:
            return stream.read()

    gpuce.configure('[serve]\nmax_delay = "3s"')
    gpuce("drain", "local")
    job = gpuce.submit("--", "true")
    with serving(gpuce) as url, client(gpuce, url) as api:
        silent, half, second = (
            socket.create_connection((api.base_url.host, api.base_url.port), 120) for _ in range(3)
        )
        half.sendall(b"GET / HTTP/1.1\r\nHo")
        second.sendall(b"GET /api/v1/health HTTP/1.1\r\nHost: x\r\n\r\n")
        assert b" 200 " in second.recv(100)
        with contextlib.suppress(ConnectionError):
            second.sendall(b"GET /")
            reply(second)
        assert reply(silent) == reply(half) == b""
        bodiless = raw(api, "POST /api/v1/jobs HTTP/1.1\r\nContent-Length: 10")
        # A slow answer is another matter.
        assert api.get("/wait", params={"id": job, "timeout": 4}).json()["done"] is False
        assert b" 408 " in reply(bodiless)


def test_a_daemon_that_a_signal_has_stopped_is_named(api, gpuce):
    assert api.get("/me").status_code == api.get("/health").status_code == 200
    daemon = psutil.Process(gpuce.daemon_pid())
    daemon.suspend()
    try:
        eventually(lambda: daemon.status() == psutil.STATUS_STOPPED)
        assert api.get("/health").status_code == 503
        assert "stopped by a signal" in api.get("/me").text
    finally:
        daemon.resume()
    assert api.get("/health").status_code == 200


def test_only_offered_targets_and_plain_json_are_taken(api, gpuce):
    gpuce.configure('[serve]\nallow_targets = ["local"]')
    assert "it has local" in submit(api, 403, command=["true"], options={"on": " slurm"})
    assert api.get("/devices", params={"on": "slurm"}).status_code == 403
    assert api.get("/glue", params={"on": "slurm", "site": "S"}).status_code == 403
    assert len(api.get("/devices").json()) == 8
    for body in '{"name": "\\ud800"}', '{"name": %s}' % ("[" * 500 + "]" * 500):
        assert "the body" in api.post("/controls/cancel", content=body).json()["error"]
