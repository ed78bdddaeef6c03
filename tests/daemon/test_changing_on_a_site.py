"""A change must not get a job what its submission could not have had."""

import pytest

from tests.support import jobs, system

SETTINGS = """
[limits]
gpus = 4
time = "2h"
[system.force]
isolate = false
"""


@pytest.fixture
def site(folder, standin):
    with system.running(folder, SETTINGS, standin.environ) as running:
        yield running


def test_the_sites_limits_and_forced_options_hold(site):
    ann = site.user("daemon")
    site.root("drain", "local")
    job = ann.submit("--time", "1h", "--", "true")
    assert "4 GPUs" in ann.refusal("update", job, "--gpus", 5)
    assert "up to 2h" in ann.refusal("update", job, "--time", "3h")
    assert "--grace" in ann.refusal("update", job, "--grace", "9h")
    assert "for every job" in ann.refusal("update", job, "--isolate")
    ann("update", job, "--unset", "time")
    assert ann.show(job)["request"]["time"] == 7200


def test_only_its_owner_changes_what_a_job_runs(site):
    ann, bob = site.user("daemon"), site.user("bin")
    site.root("drain", "local")
    job = ann.submit("--", "sh", "-c", "echo $WORD $GPUCE_GPU_COUNT")
    assert "another user's" in bob.refusal("update", job, "--gpus", 2)
    assert "only its owner" in site.root.refusal("update", job, "--env", "WORD=root")
    site.root("update", job, "--gpus", 2)
    ann("update", job, "--env", "WORD=s3cret")
    assert "s3cret" not in site.root("audit", "--json").stdout
    site.root("undrain", "local")
    assert ann.output(job) == "s3cret 2\n"


def test_a_running_job_gets_more_time_only_while_no_other_user_waits(site):
    ann, bob, root = site.user("daemon"), site.user("bin"), site.root
    jobs.started(ann, job := ann.submit("--time", "10m", *jobs.gated()))
    ann("update", job, "--time", "20m")
    bob.submit("--after", job, "--", "true")
    assert "only an administrator" in ann.refusal("update", job, "--time", "30m")
    ann("update", job, "--time", "15m")
    root("update", job, "--time", "40m")
    assert ann.show(job)["request"]["time"] == 2400


def test_a_forced_option_comes_with_the_gpus_that_it_describes(folder, standin):
    settings = '[defaults]\nmem_per_gpu = "100M"\n[system.force]\ngpu_vendor = "nvidia"\nmem = "100M"\n'
    with system.running(folder, settings, standin.environ) as site:
        ann = site.user("daemon")
        site.root("drain", "local")
        ids = [ann.submit("--gpus", gpus, "--", "true") for gpus in (0, 1)]
        ann("update", *ids, "--gpus", 2)
        requests = [ann.show(job)["request"] for job in ids]
        assert [(one["gpu_vendor"], one["mem"] >> 20) for one in requests] == [("nvidia", 100)] * 2
