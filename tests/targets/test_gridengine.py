"""Grid Engine's builders and parsers. The recordings are of Son of Grid Engine 8.1.9."""

import re
from pathlib import Path

import pytest

from gpuce.targets.batch import Batch, JobSpec, Refused, Shell, Unreadable
from gpuce.targets.gridengine import GridEngine, listings
from tests.support import needs

RECORDINGS = Path(__file__).parent / "recordings/gridengine"
QACCT = (RECORDINGS / "qacct.txt").read_text()


def site(*complexes):
    """A shell at a site with these complexes, each as `name TYPE CONSUMABLE`."""
    rows = [row.split() for row in ("slots INT YES", *complexes)]
    answers = {
        "-sc": "".join(f"{name} {name} {kind} <= YES {consumable} 0 0\n" for name, kind, consumable in rows),
        "-sconf": "#global:\nmax_aj_tasks 100\n",
    }

    class Site(Shell):
        def __call__(self, *command, **options):
            return answers[command[1]]

    return Site({}, 1)


def resolved(shell, models=None, **fields):
    scheduler = GridEngine(GridEngine.Settings(parallel_environment="smp")).dialect(shell)
    return scheduler.resolve(shell, JobSpec(**fields), models)


@pytest.mark.parametrize(
    ("complexes", "expected"),
    [
        (["gpu INT YES"], {"gpu": "0.5", "h_rss": "2048M"}),
        (["ngpus INT JOB", "h_vmem MEMORY YES"], {"ngpus": "2", "h_vmem": "2048M"}),
        (["gpu RSMAP HOST", "h_vmem MEMORY YES", "mem_free MEMORY JOB"], {"gpu": "2", "mem_free": "8192M"}),
    ],
)
def test_what_counts_for_each_slot_is_divided(complexes, expected):
    words = resolved(site(*complexes), gpus=2, cpus=4, mem=8 << 30)
    assert (words["resources"], words["max_array"]) == (expected, 100)


@pytest.mark.parametrize(
    ("complexes", "fields", "words"),
    [
        (["gpu RSMAP YES"], {"cpus": 2}, "multiple of 2"),
        (["gpu BOOL NO"], {}, "gpu_complex"),
        ([], {}, "gpu_complex"),
        (["gpu INT YES"], {"models": ["a100"]}, "model_complex"),
        (["gpu INT YES", "gpu_type STRING NO"], {"models": ["a100,h_rt=1"]}, "GPU model"),
        (["gpu INT YES"], {"priority": 1}, "only lower"),
    ],
)
def test_what_cannot_be_said_is_refused(complexes, fields, words):
    with pytest.raises(Refused, match=words):
        resolved(site(*complexes), **fields)


def test_the_request_is_in_directives_and_a_users_text_is_not():
    scheduler, text = GridEngine(GridEngine.Settings()), "x\n#$ -V"
    spec = JobSpec(gpus=10, gpu_mem=40 << 30, cpus=4, time=86400, max_running=2, queue=text, account=text)
    batch = Batch(
        name="job.g1",
        tag="g1",
        spec=spec,
        words=scheduler.resolve(None, spec, ["a100", "h100"]),
        folder="/state",
        orders=[{}] * 3,
        variables=[{}] * 3,
        settings=scheduler.settings,
    )
    handover = scheduler.render(batch)
    assert handover.text.splitlines()[1:6] == [
        "#$ -l gpu=10,gpu_model=a100|h100,gpu_mem=38093M,h_rt=24:00:40",
        "#$ -pe smp 4",
        "#$ -t 1-3",
        "#$ -tc 2",
        "#$ -r n",
    ]
    assert "-V" not in handover.text and handover.command.count(text) == 2


def test_a_recorded_listing():
    listing = (RECORDINGS / "qstat.xml").read_text()
    assert {job: status.state for job, status in listings.jobs(listing).items()} == {
        **dict.fromkeys(["9", "16.1"], "running"),
        **dict.fromkeys(["11", "16.2", "16.3"], "waiting"),
        **dict.fromkeys(["14", "15"], "ended"),
        "12": "held",
    }
    assert [listings.number_of(listing, name) for name in ("array", "arr")] == ["16", None]
    assert [listings.jobs(listing)[job].label for job in ("9", "16.3", "14")] == ["run", "array", "exit100"]
    assert listings.accounted(QACCT)["9"].label == "run"


@pytest.mark.parametrize(
    ("letters", "state"),
    [
        *((letters, "running") for letters in ("hr", "dr", "t")),
        *((letters, "suspended") for letters in ("S", "hs")),
        *((letters, "ended") for letters in ("Rq", "Ehqw")),
        ("Zz", "unknown"),
    ],
)
def test_state_letters_and_ranges_of_tasks(letters, state):
    entry = f"<JB_job_number>7</JB_job_number><state>{letters}</state><tasks>1,4-8:2</tasks>"
    jobs = listings.jobs(f"<job_info><job_list>{entry}</job_list></job_info>")
    assert list(jobs) == ["7.1", "7.4", "7.6", "7.8"] and jobs["7.6"].state == state


@pytest.mark.parametrize(
    ("failed", "category", "cause"),
    [
        ("100 : assumedly after job", "gpu=1", "cancelled"),
        ("37  : qmaster enforced h_rt, h_cpu, or h_vmem limit", "h_rt=20,h_vmem=1G", "timeout"),
        ("37  : qmaster enforced h_rt, h_cpu, or h_vmem limit", "h_rt=600,h_vmem=1G", "oom"),
        ("28  : changing into working directory", "gpu=1", "not_started"),
        ("0", "gpu=1", None),
    ],
)
def test_accounting_says_why(failed, category, cause):
    record = QACCT.replace("100 : assumedly after job", failed).replace("gpu=1", category)
    assert listings.accounted(QACCT + record)["9"].cause == cause


def test_a_rescheduled_job_keeps_its_first_time_and_a_later_job_under_its_id_does_not():
    def record(hour, failed):
        text = re.sub(r"(?m)^qsub_time .*", f"qsub_time 2026-01-01 {hour}:00:00", QACCT)
        return text.replace("100 : assumedly after job", failed)

    first, again, other = record(10, "25  : rescheduling"), record(11, "0"), record(12, "0")
    owner, at = listings.submissions(first)["9"]
    assert listings.submissions(first + again)["9"] == (owner, at)
    assert listings.submissions(first + again + other)["9"] == (owner, at + 7200)


def test_the_cluster_schedulers_output():
    accounted = listings.accounted(needs.public("gridengine/ocs90-qacct-j.txt").read_text())
    assert [(job, one.cause, one.node) for job, one in accounted.items()] == [("8.97", None, "master")]
    details = needs.public("gridengine/gcs91-qstat-j.txt").read_text()
    assert listings.reasons(details) == {}
    informed = details.rpartition("(Collecting")[0] + "queue is full\n     no gpu\n"
    assert listings.reasons(informed) == {"23": "queue is full; no gpu"}


def test_a_hosts_capacity_in_an_rsmap_over_several_lines():
    host = "hostname a\ncomplex_values  my_gpu=9,slots=8, \\\n     gpu=2(gpu0 gpu1)\nprocessors 8\n"
    assert [listings.capacity(host, name) for name in ("gpu", "mic")] == [2, None]


@pytest.mark.parametrize("parse", [listings.jobs, listings.accounted, listings.complexes])
@pytest.mark.parametrize(
    "listing", ["Maintenance tonight\n", "<comunication_error/>", "<job_info><job_list>"]
)
def test_unknown_output_is_not_an_empty_listing(parse, listing):
    with pytest.raises(Unreadable):
        parse(listing)
