"""A site's REST service as a target of the laptop's queue."""

import contextlib
import os
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

from gpuce.testing.contract import TargetContract
from gpuce.testing.driver import eventually
from tests.support.apel import parse, send
from tests.support.service import serving
from tests.support.travel import files_in, write

ON_SITE = "--on", "site"


def name_site(laptop, url, token, more=""):
    laptop.write(laptop.user_home / "token", token)
    table = f'[targets.site]\nkind = "host"\nserver = "{url}"\ntoken_file = "~/token"\n{more}\n'
    laptop.configure(table)


@pytest.fixture
def site(hosts):
    """The private queue of another machine, with four cards."""
    there = hosts["ce"].there
    with serving(there) as url:
        name_site(hosts.laptop, url, there("token", "create").stdout)
        there.url = url
        yield there


@contextlib.contextmanager
def proxy(url, interfere):
    """Yields its URL. `interfere` gets each request's method and path, and may say `absent` or `unanswered`."""

    class Handler(BaseHTTPRequestHandler):
        def forward(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            fate = interfere(
                f"{self.command} {self.path.partition('?')[0].removeprefix('/api/v1')}", self.path
            )
            path = "/api/v1/nothing" if fate == "absent" else self.path
            with contextlib.suppress(OSError, httpx.TransportError):
                reply = client.request(self.command, path, content=body, headers=dict(self.headers))
                if fate != "unanswered":
                    self.send_response(reply.status_code)
                    self.end_headers()
                    self.wfile.write(reply.content)

        do_GET = do_POST = do_PUT = forward

    client = httpx.Client(base_url=url, trust_env=False, timeout=60, verify=False)
    with client, ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def gated(folder):
    return "sh", "-c", f"echo $GPUCE_JOB_ID >>{folder}/ran; until [ -e {folder}/go ]; do sleep 0.05; done"


class SiteContract(TargetContract):
    target = "site"
    model, gpu_mem = "a100", "40G"
    verbs = frozenset({"cancel", "hold", "release", "suspend", "resume"})
    shared_folder = False


@pytest.mark.parametrize(
    "promise",
    [
        SiteContract.test_text_stays_text,
        SiteContract.test_a_script_for_slurm_runs_with_its_directives,
        SiteContract.test_a_waiting_job_is_changed_and_keeps_its_id_and_its_dependants,
        SiteContract.test_run_streams_the_output_and_passes_on_the_status,
        SiteContract.test_dry_run_and_doctor_start_nothing,
    ],
)
def test_the_contract(laptop, site, promise):
    promise(SiteContract(), laptop)


def test_a_project_travels_without_its_secrets_and_what_the_jobs_wrote_comes_back(laptop, site):
    laptop.execute("git", "init", "-q")
    script = "#!/bin/sh\nls -A ..; cat data; echo $1 >$1.txt; echo $1 >last; echo more >>../notes; touch data"
    write(laptop.folder, {".env": "KEY=1", "notes": "first\n", "sub/run": script, "set": "linked\n"})
    (laptop.folder / "sub/run").chmod(0o755)
    (laptop.folder / "sub/data").symlink_to("../set")
    jobs = laptop.sweep(*ON_SITE, "--cwd", "sub", "--param", "n=a,b", "--", "./run", "{n}")
    assert [laptop.output(job) for job in jobs] == ["notes\nset\nsub\nlinked\n"] * 2
    write(laptop.folder, {"set": "edited"})
    assert sorted(laptop.json("output", jobs[0])) == [
        *("notes", "sub/a.txt", "sub/b.txt", "sub/last", f"sub/last.gpuce-{jobs[1]}")
    ]
    files = files_in(laptop.folder)
    assert [files[name] for name in ("notes", "set", "sub/last")] == ["first\nmore\n", "edited", "a\n"]
    assert laptop.json("output", jobs[0]) == []
    laptop("purge", *jobs)
    assert site.json("ls", "--all") == [] and not list(laptop.home.glob("sent/*/*"))


def test_a_retry_there_finds_its_checkpoint_and_a_cancelled_jobs_files_come_back(laptop, site):
    site.finish(site.submit("true"))
    write(laptop.folder, {"state": "sent\n"})
    script = "echo $GPUCE_JOB_ID.$GPUCE_ATTEMPT >>state; [ $GPUCE_ATTEMPT = 2 ] && echo up && exec sleep 900"
    job = laptop.submit(*ON_SITE, "--retries", 1, "--", "sh", "-c", script)
    eventually(lambda: laptop("logs", job).stdout == "up\n", "the second attempt")
    laptop("cancel", job)
    assert (laptop.finish(job)["state"], laptop.show(job)["native_id"]) == ("cancelled", "2")
    laptop("output", job)
    assert files_in(laptop.folder) == {"state": "sent\n1.1\n1.2\n"}


def test_a_script_starts_in_the_folder_that_it_was_submitted_from(laptop, site):
    laptop.execute("git", "init", "-q")
    write(laptop.folder, {"sub/job.sbatch": "#!/bin/sh\n#SBATCH -t 5\nls; cd $SLURM_SUBMIT_DIR; ls\n"})
    done = laptop.execute("env", "-C", "sub", *laptop.program, "submit", *ON_SITE, "job.sbatch")
    assert laptop.output(int(done.stdout)) == "job.sbatch\n" * 2


def test_a_sandbox_has_its_own_inputs_and_outputs(laptop, site):
    write(laptop.folder, {"in/a": "sent", "other": ""})
    job = laptop.submit(
        *ON_SITE, "--input", "in", "--output", "b", "--", "sh", "-c", "ls; cp in/a b; touch c"
    )
    assert laptop.output(job) == "in\n"
    laptop("output", job)
    assert files_in(laptop.folder / f"job-{job}") == {"b": "sent"}


def test_a_project_takes_one_upload_and_a_lost_answer_starts_nothing_twice(laptop, site, folder):
    write(laptop.folder, {f"src/{number}": str(number) for number in range(1200)})
    asked = Counter()

    def lose_the_first_answer(request, whole):
        asked[kind := "submit" if whole.endswith("/jobs?dry_run=false") else request.split()[0]] += 1
        return "unanswered" if (kind, asked[kind]) == ("submit", 1) else None

    with proxy(site.url, lose_the_first_answer) as url:
        name_site(laptop, url, site("token", "create").stdout)
        script = f"echo {{n}} >>{folder}/ran; ls src | wc -l"
        jobs = laptop.sweep(*ON_SITE, "--param", "n=1..2", "--", "sh", "-c", script)
        assert [laptop.output(job) for job in jobs] == ["1200\n"] * 2
    assert sorted((folder / "ran").read_text().split()) == ["1", "2"]
    assert (asked["PUT"], asked["submit"], len(site.json("ls", "--all"))) == (1, 1, 2)


def test_without_a_good_token_jobs_are_stale_or_wait_and_then_go_on(laptop, site, folder):
    job = laptop.submit(*ON_SITE, "--", *gated(folder))
    laptop.reach(job, "running")
    site("token", "revoke", site.json("token", "list")[0]["id"])
    eventually(lambda: laptop.show(job)["stale"], "the job to be stale")
    (laptop.user_home / "token").unlink()
    (folder / "go").touch()
    site("wait", "--all")
    later = laptop("submit", *ON_SITE, "--", "true")
    assert "this machine must stay up" in later.stderr and "token" in later.stderr
    assert laptop.show(job)["state"] == "running"
    laptop.write(laptop.user_home / "token", site("token", "create", "--scope", "read,create").stdout)
    assert "lacks the scope compute.cancel" in laptop("doctor", *ON_SITE, status=None).stdout
    laptop.write(laptop.user_home / "token", site("token", "create").stdout)
    laptop("doctor", *ON_SITE)
    assert [laptop.finish(one)["state"] for one in (job, int(later.stdout))] == ["succeeded"] * 2


def test_what_cannot_work_there_is_refused_and_nothing_is_submitted(laptop, site):
    token = site("token", "create").stdout
    with proxy(site.url, lambda request, _: "absent" if "/handed/" in request else None) as url:
        name_site(laptop, url, token)
        assert "too old" in laptop.refusal("submit", *ON_SITE, "true")
    name_site(laptop, site.url, token, 'setup = ["module load cuda"]')
    assert "`setup`" in laptop.refusal("submit", *ON_SITE, "true")
    name_site(laptop, site.url, token)
    assert "does not let remote jobs use --qos" in laptop.refusal("submit", *ON_SITE, "--qos", "high", "true")
    site.configure('[serve]\nmax_sandbox = "10K"')
    write(laptop.folder, {"large": os.urandom(20_000)})
    assert "the site takes up to 10" in laptop.refusal("submit", *ON_SITE, "true")
    assert laptop.json("ls", "--all") == site.json("ls", "--all") == []


def test_jobs_move_from_a_site_and_each_is_published_only_where_it_ran(hosts, laptop, site, folder):
    hosts.add("box", setup=["export WHERE=box"])
    hosts.connect("site", "box")
    site.reach(site.submit("--gpus", 3, "sleep", 900), "running")
    script = f"until [ -e {folder}/$WHERE-go ]; do sleep 0.05; done # {{n}}"
    jobs = laptop.sweep("--on", "site,box", "--param", "n=1..10", "--", "sh", "-c", script)
    eventually(lambda: len(laptop.json("ls", "--state", "running")) == 5, "the cards to be full")
    (folder / "box-go").touch()
    eventually(lambda: len(laptop.json("ls", "--all", "--state", "succeeded")) == 9, "the jobs to move")
    (folder / "-go").touch()
    ran = Counter(laptop.finish(job)["target"] for job in jobs)
    assert "moved" in [job["reason_code"] for job in site.json("ls", "--all")]
    assert {row["target"]: row["jobs"] for row in laptop.json("usage", "--by", "target")["rows"]} == ran
    assert site.json("usage")["total"]["jobs"] == ran["site"] == 1

    local = laptop.submit("--on", "local", "--gpus", 0, "true")
    laptop.finish(local)
    published = {}
    for name, driver in {"laptop": laptop, "site": site}.items():
        driver("apel", "--site", "EXAMPLE", "--records", "jobs", "--out", out := folder / name / "apel")
        published[name] = [record["LocalJobId"] for _, records in map(parse, send(out)) for record in records]
    assert published["laptop"] == [str(local)] and len(published["site"]) == 1
    managers = laptop.json("glue", "--site", "EXAMPLE")["ComputingManager"]
    assert [manager["Name"] for manager in managers] == ["local"]
    assert "its own GLUE" in laptop.refusal("glue", "--site", "EXAMPLE", "--on", "box")
