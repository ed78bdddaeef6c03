"""`gpuce --server` and the Python API, against a service over an ordinary user's own queue."""

import os
import signal

import pytest

from gpuce import Client, GpuceError, Refused
from gpuce.cli import main
from gpuce.connections.credentials import find_token
from gpuce.testing.driver import eventually
from tests.support import needs
from tests.support.service import serving


@pytest.fixture
def far(gpuce, folder):
    """A user with a token, and no queue of their own."""
    (folder / "far").mkdir()
    with serving(gpuce) as url:
        environ = {"GPUCE_SERVER": url, "BEARER_TOKEN": gpuce("token", "create").stdout}
        driver = type(gpuce)(folder / "far", environ)
        yield driver
        assert not driver.home.exists()


def test_run_sends_inputs_and_named_variables_and_keeps_outputs(far):
    script = '#!/bin/sh\necho $NAMED ${SECRET:-absent} $GPUCE_GPU_COUNT; echo e >&2; cp "a #b" c.out; exit 3'
    far.write("go.sh", script, 0o755)
    far.write("a #b", b"\xff" * 3_000_000)
    words = "--gpus", 2, "--env", "NAMED", "--input", "go.sh", "--input", "a #b", "--output", "*.out"
    ran = far("run", *words, "--", "./go.sh", env={"NAMED": "x", "SECRET": "s"}, status=3)
    assert (ran.stdout, ran.stderr) == ("x absent 2\n", "e\n")
    assert far.json("output", 1) == ["job-1/c.out"]
    assert (far.folder / "job-1/c.out").read_bytes() == b"\xff" * 3_000_000
    assert "exited with status 3" in far("why", 1).stdout
    assert "cannot read the input" in far.refusal("submit", "--input", "absent", "--", "true")

    with far.start("run", "--", "sh", "-c", "echo on; exec sleep 900") as running:
        assert running.stdout.readline() == "on\n"
        running.send_signal(signal.SIGTERM)
        assert running.wait() == 128 + signal.SIGTERM
    assert far.show(2)["state"] == "cancelled"


@pytest.mark.slow
def test_files_sweeps_repeats_controls_and_usage(far, gpuce):
    far.write("in", "from home\n")
    jdl = far.write("job.jdl", 'Executable = "/bin/cat"; Arguments = "in"; InputSandbox = "in"; Rank = 1')
    assert "Rank" in far("submit", "--dry-run", jdl).stderr
    assert far.submit("--key", "k", jdl) == far.submit("--key", "k", jdl) == 1
    assert far("logs", "-f", 1).stdout == "from home\n"
    assert far.sweep("--wait", "--gpus", 8, "--param", "n=1..2", "--", "echo", "{n}") == [2, 3]
    assert far.submit(far.write("job.toml", 'command = ["sleep", "900"]\nname = "long"')) == 4
    assert far.json("cancel", "--name", "long")["changed"] == ["4"]
    far("wait", 4, status=1)
    assert far.json("wait", "--all") == []
    assert far.json("ls") == gpuce.json("ls")
    assert len(far.json("gpus")) == 8
    words = "--by", "user,month", "--since", "2020-01", "--timezone", "UTC"
    (there,), (here,) = (one.json("usage", *words)["rows"] for one in (far, gpuce))
    assert there == pytest.approx(here, abs=1e-8)
    assert "no job 9" in far.refusal("show", 9)
    assert "token" in far.refusal("ls", env={"BEARER_TOKEN": "wrong"})


@pytest.mark.slow
def test_an_input_past_the_sites_limit_is_refused(far, gpuce):
    gpuce.configure('[serve]\nmax_sandbox = "1M"')
    with open(far.folder / "large", "wb") as file:
        file.truncate(1 << 30)
    assert "may come to 1" in far.refusal("submit", "--input", "large", "--", "true")
    assert far.json("ls") == []


def test_the_python_api_over_tls(gpuce, folder, monkeypatch):
    needs.programs("openssl")
    subject = "-subj", "/CN=localhost", "-addext", "subjectAltName=DNS:localhost"
    gpuce.execute("openssl", "req", "-x509", "-nodes", "-keyout", "key", "-out", "cert", *subject)
    with serving(gpuce, "--certificate", "cert", "--key", "key") as url:
        client = Client(server=f"localhost:{url.rpartition(':')[2]}", token=gpuce("token", "create").stdout)
        with pytest.raises(GpuceError, match="SSL_CERT_FILE"):
            client.jobs()
        monkeypatch.setenv("SSL_CERT_FILE", str(gpuce.folder / "cert"))
        job = client.submit(["sh", "-c", "cat in | tee out"], input=gpuce.write("in", "é"), output="out")
        assert client.wait(job)[0].state == "succeeded" and client.logs(job) == ("é", "")
        assert client.output(job, folder / "got") == [str(folder / "got/out")]
        assert client.why(job).details == [] and client.usage(by="target")["rows"][0]["target"] == "local"
        with pytest.raises(GpuceError, match="cannot hold job 1"):
            client.hold(job)
        assert [client.purge(older_than=age) for age in ("1h", "0s")] == [0, 1]


@pytest.mark.slow
def test_following_outlasts_a_restart_of_the_service(gpuce):
    script = f"echo one; until test -e {gpuce.folder}/open; do sleep 0.1; done; echo two"
    job = gpuce.submit("--", "sh", "-c", script)
    token = {"BEARER_TOKEN": gpuce("token", "create").stdout}
    with serving(gpuce) as url:
        follower = gpuce.start("--server", url, "logs", "-f", job, env=token)
        assert follower.stdout.readline() == "one\n"
    gpuce.write("open", "")
    with follower, serving(gpuce, port=url.rpartition(":")[2]):
        eventually(lambda: follower.poll() is not None)
        assert (follower.stdout.read(), follower.returncode) == ("two\n", 0)


@pytest.mark.slow
def test_a_local_job_can_have_a_sandbox_too(gpuce):
    gpuce.write("in", "x")
    gpuce("run", "--input", "in", "--output", "out", "--", "cp", "in", "out")
    assert gpuce.json("output", 1) == ["job-1/out"] and not (gpuce.folder / "out").exists()


def test_tokens_are_found_in_wlcgs_order(tmp_path):
    (tmp_path / "named").write_text("\ufeffnamed\r\n")
    (tmp_path / f"bt_u{os.geteuid()}").write_text(" runtime\n")
    environ = {"BEARER_TOKEN": "own", "BEARER_TOKEN_FILE": f"{tmp_path}/named", "XDG_RUNTIME_DIR": tmp_path}
    assert find_token(environ, "given") == "given" and find_token(environ) == "own"
    assert find_token({**environ, "BEARER_TOKEN": " "}) == "named"
    assert find_token({"XDG_RUNTIME_DIR": tmp_path}) == "runtime"
    with pytest.raises(Refused, match="BEARER_TOKEN is not a bearer token"):
        find_token({"BEARER_TOKEN": "two words"})


def test_a_token_file_is_read_like_any_other(tmp_path):
    environ = {"BEARER_TOKEN_FILE": f"{tmp_path}/token"}
    (tmp_path / "token").write_text("named\r\n", "utf-16")
    assert find_token(environ) == "named"
    (tmp_path / "token").write_bytes(b"\nnam\xe9d")
    with pytest.raises(Refused, match="token, line 2: it is in another encoding"):
        find_token(environ)


def test_what_is_refused_before_anything_is_sent(monkeypatch, capsys):
    monkeypatch.setenv("GPUCE_SERVER", "")
    monkeypatch.setattr("httpx.Client", None)
    for server, command, said in [
        ("http://ce.invalid", "ls", "in the clear"),
        ("https://me:s3cret@ce.invalid", "ls", "no user"),
        ("https://ce.invalid", "drain", "`drain` works only on this machine"),
    ]:
        assert main(["--server", server, command]) == 2
        assert said in (message := capsys.readouterr().err) and "s3cret" not in message


@pytest.mark.slow
def test_an_env_file_is_filled_in_from_what_the_remote_job_has(far):
    far.write("vars", "PATH=/x:$PATH\nCOPIED\nA=$COPIED$GPUCE_HOME")
    ran = far("run", "--env-file", "vars", "--", "printenv", "PATH", "A", env={"COPIED": "c"})
    assert ran.stdout == "/x:/usr/local/bin:/usr/bin:/bin\nc$GPUCE_HOME\n"
    assert ran.stderr.count("vars, line 3") == 1


@pytest.mark.slow
def test_folders_and_patterns_keep_their_paths_here_and_there(gpuce, far):
    script = """find . -type f | sort; mkdir -p runs/a/.b x y/z; echo 1 > x/m.pt; echo 2 > y/m.pt
        touch runs/log runs/a/.b/c y/z/deep.pt top.pt; ln -s a runs/latest; ln -s / y/root; ln -s /etc/passwd runs/p"""
    for user in gpuce, far:
        for name in (
            "data/train/a",
            "data/train/sub/b #",
            "data/c.csv",
            "data/d/e.csv",
            "data/one",
            "else/f/g",
        ):
            (user.folder / name).parent.mkdir(parents=True, exist_ok=True)
            user.write(name, name)
        (user.folder / "data/train/sub/loop").symlink_to("..")
        inputs = "data/train/", "data/**/*.csv", "data/one", f"{user.folder}/else/f"
        words = [f"--input={one}" for one in inputs] + [
            f"--output={one}" for one in ("runs/", "*/m.pt", "**/*.pt")
        ]
        job = user.submit(*words, "--", "sh", "-c", script)
        arrived = ["data/c.csv", "data/d/e.csv", "data/train/a", "data/train/sub/b #", "f/g", "one"]
        assert user.output(job).splitlines() == [f"./{name}" for name in arrived]
        kept = ["runs/a/.b/c", "runs/log", "top.pt", "x/m.pt", "y/m.pt", "y/z/deep.pt"]
        assert user.json("output", job, "--dir", "got") == [f"got/{name}" for name in kept]
        assert (user.folder / "got/y/m.pt").read_text() == "2\n"
        assert "so not runs/latest and 1 more" in user.show(job)["warnings"][0]


@pytest.mark.slow
def test_what_cannot_start_is_refused_there_too(far):
    assert "send it with --input" in far.refusal("submit", "--", "sh", far.write("job.sh", "").name)
    assert "no such program" in far("run", "--", "no-such-program", status=127).stderr
    assert "chmod +x" in far("run", "--input", "job.sh", "--", "./job.sh", status=126).stderr
    assert far.json("ls") == []


def test_usage_goes_by_the_sites_zone_and_says_that_its_gpus_are_pretend(gpuce, folder):
    gpuce.environ |= {"TZ": "Asia/Tokyo", "GPUCE_PRETEND": "2"}
    (folder / "far").mkdir()
    with serving(gpuce) as url:
        environ = {"GPUCE_SERVER": url, "BEARER_TOKEN": gpuce("token", "create").stdout, "TZ": "UTC"}
        report = type(gpuce)(folder / "far", environ).json("usage", "--month", "2021-02")
    assert (report["since"], report["pretend"]) == ("2021-01-31T15:00:00Z", True)
