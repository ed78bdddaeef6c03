"""The same commands and requests go to 0.1.1 and to this checkout. Later releases may only add to the answers."""

import json
import re

import httpx
import pytest

from tests.support.jobs import gated, open_gate
from tests.support.service import serving

TARGETS = [
    "local",
    "slurm",
    "gridengine",
    "htcondor",
    "torque",
    "maui",
    "openpbs",
    "lsf",
    "lsf-legacy",
    "kubernetes",
]
# These differ from run to run, or are for people to read. Only their types must stay.
VARYING = re.compile(
    r"_at$|seconds$|hours$|^(at|pid|reason|details?|error|hints|series|unknown|host_memory_bytes|created|expires|since"
    r"|until|used|version|token|log)$"
)


def differences(before, after, path=""):
    """Where `after` has lost or changed something of `before`."""
    if type(before) is not type(after) and not {type(before), type(after)} <= {int, float}:
        return [f"{path}: {before!r} became {after!r}"]
    if VARYING.search(path.rpartition("/")[2]):
        return []
    if isinstance(before, dict):
        lost = [f"{path}/{key} is gone" for key in before.keys() - after.keys()]
        kept = before.keys() & after.keys()
        return lost + [line for key in kept for line in differences(before[key], after[key], f"{path}/{key}")]
    if isinstance(before, list) and len(before) == len(after):
        return [
            line
            for n, pair in enumerate(zip(before, after, strict=True))
            for line in differences(*pair, f"{path}/{n}")
        ]
    return [] if before == after else [f"{path}: {before!r} became {after!r}"]


def test_the_comparison_finds_what_is_lost_or_changed():
    before = {"jobs": [{"id": 1, "node": None, "ended_at": "noon", "state": "held"}]}
    assert differences(before, {"jobs": [{**before["jobs"][0], "ended_at": "one", "new": 1}]}) == []
    assert len(differences(before, {"jobs": [{"id": "1", "ended_at": None, "state": "lost"}]})) == 4


@pytest.fixture
def assert_kept(make_driver, standin, released):
    """Takes a tour of each release in turn, on the same cards, and asserts that nothing was lost or changed."""
    standin.resize(2)

    def seen(tour, program=None):
        gpuce = make_driver(standin.environ)
        gpuce.program = program or gpuce.program
        text = json.dumps(tour(gpuce))
        gpuce.close()
        text = text.replace(str(gpuce.folder), "FOLDER")
        # A dry run has gained comments with the first job's whole request.
        text = re.sub(r'\\n# (the first job|name|command|folder|stdout|stderr|options):[^\\"]*', "", text)
        # Where in the state folder a job's logs are is no promise. That each has two of its own is.
        return json.loads(re.sub(r"state/\w+/0/(?:\d+/)?(\d+)[./](stdout|stderr)", r"LOGS/\1/\2", text))

    def check(tour):
        found = differences(seen(tour, released), seen(tour))
        assert not found, "\n".join(found)

    return check


def fill_the_queue(gpuce):
    """Jobs 1 to 9, in every state but `lost`. They have no GPU if they end, so no reading varies."""
    gpuce("run", "--gpus", 0, "--name", "done", "--", "true")
    gpuce("submit", "--gpus", 0, "--wait", "--retries", 1, "--", "sh", "-c", "echo out; exit 3", status=1)
    gpuce.configure('[meter]\ninterval = "1h"')
    for _ in range(2):
        job = gpuce.submit("--time", "1h", "--gpu-model", "a100", "--cpus", 1, *gated())
        gpuce.reach(job, "running")
    gpuce("suspend", 4)
    gpuce.sweep("--priority", 2, "--param", "lr=0.1,0.01,1", "--mem", "1G", "--", "echo", "{lr}")
    gpuce.submit("--after", 3, "--env", "A=b", "--stdout", "{id}.log", "--", "true")
    gpuce.submit("--gpus", 2, "--key", "k", "--", "true")
    gpuce("hold", 6)
    gpuce("cancel", 7)


def without_live_usage(value):
    """What has been measured of a job that runs depends on the moment."""
    if isinstance(value, list):
        return [without_live_usage(item) for item in value]
    if not isinstance(value, dict):
        return value
    live = value.get("state") in ("running", "suspended")
    return {key: without_live_usage(item) for key, item in value.items() if not (live and key == "usage")}


@pytest.mark.slow
def test_the_json_of_commands(assert_kept):
    def tour(gpuce):
        fill_the_queue(gpuce)
        commands = [
            *("ls --all", "gpus", "show 1", "show 2", "show 3", "why 5", "why 6", "why 8", "wait 1"),
            *("usage --by user", "daemon status"),
            *("submit --gpus 2 --key k -- true", "submit --dry-run --param n=1,2 -- echo {n}"),
            *("hold 5", "release 5", "cancel 5", "retry 5", "purge 1", "drain 0", "undrain 0", "resume 4"),
        ]
        seen = {command: gpuce.json(*command.split()) for command in commands}
        open_gate(gpuce)
        return without_live_usage(seen)

    assert_kept(tour)


@pytest.mark.slow
def test_the_replies_of_the_rest_service(assert_kept):
    def tour(gpuce):
        fill_the_queue(gpuce)
        headers = {"Authorization": "Bearer " + gpuce("token", "create").stdout.strip()}
        job = {"command": ["echo", "{n}"], "params": {"n": [1, 2]}, "options": {"gpus": 2, "time": "1h"}}
        reading = "jobs jobs?state=held queue jobs/2 jobs/5/why ids wait?id=1 jobs/2/logs/stdout devices me"
        requests = [
            *(("GET", route, None) for route in [*reading.split(), "usage?by=user", "health", "jobs/99"]),
            *(("POST", route, job) for route in ("jobs?dry_run=true", "jobs")),
            ("POST", "jobs", {"command": ["true"], "options": {"gpus": "many"}}),
            ("POST", "jobs/5/controls/hold", None),
            ("POST", "controls/cancel", {"ids": ["5-6"]}),
        ]
        seen = {}
        with serving(gpuce) as url, httpx.Client(base_url=f"{url}/api/v1", trust_env=False) as client:
            for method, route, body in requests:
                reply = client.request(method, route, json=body, headers=headers)
                kind = reply.headers["content-type"]
                content = reply.json() if "json" in kind else reply.text
                seen[f"{len(seen)} {method} {route}"] = [reply.status_code, kind, content]
            seen["no token"] = client.get("jobs").status_code
            described = client.get("openapi.json", headers=headers).json()["paths"]
            seen["routes"] = {route: dict.fromkeys(methods) for route, methods in described.items()}
        gpuce("resume", 4)
        return without_live_usage(seen)

    assert_kept(tour)


@pytest.mark.slow
def test_what_a_dry_run_asks_of_each_scheduler(assert_kept):
    def asked(gpuce, target, options):
        image = ["--image", "busybox"] * (target == "kubernetes")
        shown = gpuce("submit", "--on", target, "--dry-run", *image, *options.split(), status=None)
        text = re.sub(r"[0-9a-f]{8,}", "HEX", shown.stdout)
        # The rest of a batch script is gpuce's own business.
        return shown.returncode, re.findall(
            r"(?m)^(?:#[A-Z$]|request_|require|\s*\"?(?:nvidia|cpu|memory)).*", text
        )

    def tour(gpuce):
        requests = [
            "-- true",
            "--gpus 2 --gpu-model a100 --cpus 2 --mem 1G --time 90m --name train -- true",
            "--gpu-mode exclusive_process --queue gpu --account physics -- true",
            "--nodes 2 --gpus 2 -- true",
            "--param n=1..3 --max-running 2 -- echo {n}",
        ]
        seen = {f"{on} {options}": asked(gpuce, on, options) for on in TARGETS for options in requests}
        assert all(seen[f"{on} -- true"][1] for on in TARGETS[1:]), seen
        return seen

    assert_kept(tour)
