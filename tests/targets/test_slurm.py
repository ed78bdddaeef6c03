"""Slurm's builders and parsers, and the runner's pure parts."""

import re
import tomllib
from dataclasses import replace

import pytest

from gpuce.model.errors import Refused
from gpuce.targets.batch import BatchSettings, Card, JobSpec, Node, Shell, Status, Unreadable
from gpuce.targets.batch.endings import Evidence, ending
from gpuce.targets.batch.inventory import models_for
from gpuce.targets.slurm import nodes
from gpuce.targets.slurm.scheduler import Slurm
from gpuce.targets.slurm.settings import SlurmSettings

SLURM = Slurm(SlurmSettings())


def answering(text):
    """Every command prints this. In a listing of jobs, `|` and a line's end stand for the end of a field."""

    class Answering(Shell):
        def __call__(self, *command, **options):
            end = re.search(r"\|\w+\|", f"{self.environ.get('SQUEUE_FORMAT2')} {command}")
            if not end or "|" not in text:
                return text
            return text.replace("\n", "|\n").replace("|", end[0])

    return Answering({}, 1)


def shown_node(gres, used, state="MIXED", memory=8000, more=""):
    return (
        f"NodeName=n1 Arch=x86_64 CoresPerSocket=1  CPUTot=8 AvailableFeatures=(null) Gres={gres} GresDrain=N/A "
        f"GresUsed={used} OS=Linux #1 SMP RealMemory={memory} Sockets=8 State={state} Partitions=short,long {more}\n"
    )


@pytest.mark.parametrize(
    ("gres", "used", "expected"),
    [
        (
            "gpu:k20m:1,gpu:a100:2",
            "gpu:k20m:0(IDX:N/A),gpu:a100:1(IDX:2)",
            ["k20m free", "a100 free", "a100 allocated"],
        ),
        ("gpu:2(S:0-1)", "gpu:(null):1(IDX:0)", ["None allocated", "None free"]),
        (
            "gpu:v100:3(S:0,1),shard:8",
            "gpu:v100:2(IDX:0,2),shard:0",
            ["v100 allocated", "v100 free", "v100 allocated"],
        ),
        ("gpu:2080:1,gpumem:no_consume:11G", "gpu:2080:0", ["2080 free"]),
        ("gpu:a30:2,shard:a30:8", "gpu:a30:0(IDX:N/A),shard:a30:1(IDX:1)", ["a30 free", "a30 allocated"]),
        ("gpu:2,shard:8", "gpu:(null):0(IDX:N/A),shard:(null):3(3/4,0/4)", ["None allocated", "None free"]),
        ("(null)", "gpu:0", []),
    ],
)
def test_generic_resources_become_cards(gres, used, expected):
    (record,) = nodes.node_records(answering(shown_node(gres, used)), "")
    node = nodes.node(record, SLURM.settings)
    assert [f"{card.model} {card.state}" for card in node.cards] == expected


def test_a_node_in_two_partitions_with_sizes_in_its_types():
    reason = "Reason=bad fan | ask ops Gres=x [root@1000000] Comment=CPUTot=1"
    (node,) = SLURM.inventory(
        answering(shown_node("gpu:a100_80gb:1,gpu:3g.20gb:1", "", "IDLE+DRAIN", 1, reason))
    )
    assert [card.memory_bytes >> 30 for card in node.cards] == [80, 20]
    assert node.queues == ["short", "long"] and node.memory_bytes is None and "bad fan | ask ops" in node.down


@pytest.mark.parametrize(
    ("state", "down"),
    [("IDLE+CLOUD+POWERED_DOWN", False), ("MIXED+PLANNED", False), ("IDLE+NOT_RESPONDING", True)],
)
def test_a_node_that_only_saves_power_is_in_service(state, down):
    (node,) = SLURM.inventory(answering(shown_node("gpu:1", "", state)))
    assert bool(node.down) == down


def listed(job, state, node="", reason="None", ended="0", tres="cpu=1", request="N/A|N/A|N/A|N/A|1|1|*"):
    return f"{job}|{state}|{node}|1000000|1000044|{ended}|{tres}|{request}|5:00|{reason}|name|script\n"


def test_states_and_a_new_one():
    listing = listed(24, "PENDING", reason="Resources") + listed(25, "PENDING", reason="JobHeldUser")
    listing += listed("28_0", "TIMEOUT", "n1", "TimeLimit") + listed(9, "TELEPORTING", "n1")
    statuses = SLURM.status(answering(listing), ["24", "25", "28_0", "9"])
    assert [status.state for status in statuses.values()] == ["waiting", "held", "ended", "unknown"]
    assert (statuses["24"].reason, statuses["28_0"].cause) == ("Resources", "timeout")
    assert (statuses["24"].started_at, statuses["28_0"].started_at) == (None, 1000000)
    with pytest.raises(Unreadable):
        SLURM.status(answering("Maintenance tonight\n"), ["24"])


@pytest.mark.parametrize(("ended", "expected"), [("768", (3, None)), ("9", (None, 9)), ("0", (1, None))])
def test_how_a_script_failed(ended, expected):
    status = SLURM.status(answering(listed(1, "FAILED", "n1", ended=ended)), ["1"])["1"]
    assert (status.exit_code, status.signal, status.ended_at) == (*expected, 1000044)


@pytest.mark.parametrize(
    ("tres", "asked", "expected"),
    [
        ("cpu=1,gres/gpu=3,gres/gpu:a100=1,gres/gpu:k20m=2", "N/A|gres:gpu:1|N/A|N/A|1|1|*", (3, None)),
        ("cpu=1,gres/gpu=2,gres/gpu:a100=2,gres/gpumem=4G", "N/A|gres/gpu:2|N/A|N/A|1|1|*", (2, "a100")),
        ("cpu=2", "N/A|gres:gpu:a100:2,gres:gpu:1|N/A|N/A|2-4|2|*", (6, None)),
        ("cpu=2", "N/A|gpu|N/A|N/A|2|2|*", (2, None)),
        ("cpu=2", "gres/gpu:v100=3|N/A|N/A|N/A|2|2|*", (3, "v100")),
        ("cpu=4", "N/A|N/A|gres/gpu=1|N/A|1|4|*", (4, None)),
        ("cpu=4", "N/A|N/A|N/A|gres:gpu:2|1|1|2", (4, None)),
        ("cpu=1", "N/A|gres:mic:1,gres:gpumem:1|N/A|N/A|1|1|*", (None, None)),
    ],
)
def test_gpus_are_counted_however_they_were_asked_for(tres, asked, expected):
    status = SLURM.status(answering(listed(1, "RUNNING", "n1", tres=tres, request=asked)), ["1"])["1"]
    assert (status.gpus, status.gpu_model) == expected


def test_history_expands_tasks_that_never_started():
    listing = "28_[2-3%2]|CANCELLED by 4242|None assigned|1000000|1000000|0:0||4242|name|/\n"
    listing += "7|RUNNING|n1|1000000|Unknown|0:0|cpu=1|4242|name|/\n"
    history = SLURM.history(answering(listing), ["28_2", "7"])
    assert {job: (status.cause, status.started_at) for job, status in history.items()} == {
        "28_2": ("cancelled", None),
        "28_3": ("cancelled", None),
    }


def test_one_listing_of_each_cluster_covers_all_users():
    asked = []

    class Listing(Shell):
        def __call__(self, *command, **options):
            asked.append(command)
            state = "RUNNING" if "--clusters=b" in command else "PENDING"
            rows = replace(answering(listed(1, state) + listed("2_1", state)), environ=self.environ)
            return "CLUSTER: b\n" * (state == "RUNNING") + rows(*command)

    statuses = SLURM.status(Listing({}, 1, about=(1, 2)), ["1", "1;b", "2_1;b", "3"])
    assert {job: one.state for job, one in statuses.items()} == {
        "1": "waiting",
        "1;b": "running",
        "2_1;b": "running",
    }
    assert [(command[0], command[-1]) for command in asked] == [("squeue", "--user=1,2")] * 2


def test_history_covers_more_jobs_than_fit_in_one_argument():
    class Accounting(Shell):
        def __call__(self, *command, **options):
            assert max(map(len, command)) < 128 << 10
            jobs = command[-1].removeprefix("--jobs=").split(",")
            rows = "".join(f"{job}|COMPLETED|n1|1000000|1000044|0:0|cpu=1|4242|name|/\n" for job in jobs)
            return answering(rows)(*command)

    ids = [str(10_000_000 + number) for number in range(20_001)]
    assert list(SLURM.history(Accounting({}, 1), ids)) == ids


def test_dry_run_needs_no_slurm_and_keeps_users_text_out_of_the_script(make_driver):
    gpuce = make_driver({"PATH": "/nowhere"})
    request = [
        "--gpus",
        2,
        "--gpu-model",
        "a100",
        "--cpus",
        4,
        "--mem",
        "8G",
        "--time",
        "26h",
        "--param",
        "n=1..3",
    ]
    words = ["--name", "x\n#SBATCH -p evil", "--account", "a b", "--native=--exclusive", "--", "echo", "{n}"]
    result = gpuce("submit", "--on", "slurm", "--dry-run", *request, *words)
    script, command = result.stdout.split("# submitted with: ")
    for directive in (
        "gres=gpu:a100:2",
        "cpus-per-task=4",
        "mem=8192M",
        "time=1-02:00:00",
        "array=1-3",
        "no-requeue",
    ):
        assert f"\n#SBATCH --{directive}\n" in script
    assert "evil" not in script and "echo" not in script and str(gpuce.home) not in script
    assert "'--account=a b' --exclusive" in command and "not checked" in result.stderr
    assert "not on your PATH" in gpuce.refusal("submit", "--on", "slurm", "--", "true")
    assert "cannot honour --queue" in gpuce.refusal("submit", "--queue", "gpu", "--gpus", 0, "--", "true")


def test_a_table_that_lacks_its_kind_is_told_so(make_driver):
    gpuce = make_driver()
    gpuce.configure('[targets.big]\nsetup = ["module load cuda"]\n')
    said = gpuce.refusal("submit", "--on", "big", "--", "true")
    assert "unknown target" in said and "[targets.big] needs a `kind`" in said


NODES = [
    Node(name="a", cards=[Card(model="a100", memory_bytes=40 << 30)] * 2, cpus=8, queues=["gpu"]),
    Node(name="b", cards=[Card(model="a100_80gb", memory_bytes=80 << 30)] * 4, cpus=64, queues=["big"]),
    Node(name="c", cards=[Card(model="a10", memory_bytes=24 << 30)], cpus=8, queues=["gpu"]),
]


@pytest.mark.parametrize(
    ("asked", "models"),
    [
        ({}, None),
        ({"gpu_mem": 16 << 30}, None),
        ({"gpu_mem": 30 << 30}, ["a100", "a100_80gb"]),
        ({"gpu_model": "A10"}, ["a10"]),
        ({"gpu_model": "a100", "gpus": 3}, ["a100_80gb"]),
        ({"gpu_model": "big"}, ["a100_80gb"]),
    ],
)
def test_a_request_in_the_sites_models(asked, models):
    settings = BatchSettings(gpu_models={"Big": "a100_80gb"})
    assert models_for(JobSpec(**asked), NODES, settings, False, "site") == models


@pytest.mark.parametrize(
    "asked", [{"gpus": 3, "queue": "gpu"}, {"gpu_model": "a10", "cpus": 9}, {"gpus": 2, "nodes": 3}]
)
def test_no_one_node_has_it_all(asked):
    with pytest.raises(Refused, match="1 node with 2 x a100"):
        models_for(JobSpec(**asked), NODES, BatchSettings(), False, "site")


def test_the_setting_that_a_refusal_suggests_names_the_sites_own_model():
    listed = [Node(name="a", cards=[Card(model="k20m"), Card(model="v100.s")])]
    spec = JobSpec(gpu_model="v100.s", gpu_mem=16 << 30)
    with pytest.raises(Refused, match=r"under \[targets.site\]") as refusal:
        models_for(spec, listed, BatchSettings(), False, "site")
    assert tomllib.loads(str(refusal.value).rpartition(": ")[2]) == {"gpu_memory": {"v100.s": "SIZE"}}


SLICED = [
    Node(name="a", cards=[Card(model="h100_80gb", memory_bytes=80 << 30)] * 2),
    Node(name="b", cards=[Card(model="h100_80gb_1g.10gb", memory_bytes=10 << 30)] * 7),
]


@pytest.mark.parametrize(
    ("asked", "models"),
    [
        ({}, ["h100_80gb"]),
        ({"gpu_model": "h100"}, ["h100_80gb"]),
        ({"gpu_model": "h100", "gpu_mem": 8 << 30}, ["h100_80gb"]),
        ({"gpu_mem": 8 << 30, "gpus": 2}, ["h100_80gb"]),
        ({"gpu_mem": 8 << 30}, None),
        ({"gpu_model": "1g.10gb"}, ["h100_80gb_1g.10gb"]),
        ({"gpus": 0}, None),
    ],
)
def test_a_slice_is_only_for_a_job_that_names_it_or_asks_for_one_by_memory(asked, models):
    assert models_for(JobSpec(**asked), SLICED, BatchSettings(), False, "site") == models


@pytest.mark.parametrize(
    ("said", "waits"),
    [
        ("Batch job submission failed: Unable to contact slurm controller (connect failure)", True),
        ("Batch job submission failed: Socket timed out on send/recv operation", True),
        (
            "Your project is temporarily closed\nsbatch: error: Batch job submission failed: Unspecified error",
            False,
        ),
        (
            "Socket timed out on send/recv operation\nsbatch: error: Batch job submission failed: Invalid qos",
            False,
        ),
    ],
)
def test_only_a_controller_that_was_not_reached_leaves_a_job_waiting(said, waits):
    assert bool(re.search(SLURM.transient, f"sbatch: error: {said}", re.IGNORECASE)) == waits


DONE = {"ended_at": 2.0, "exit_code": 0}
KILLED = {"ended_at": 2.0, "signal": 15, "cause": "terminated"}


@pytest.mark.parametrize(
    ("evidence", "at_first", "at_last"),
    [
        (Evidence(status=Status("running"), receipt=DONE), "open", "open"),
        (Evidence(status=Status("unknown"), receipt=DONE), "open", "open"),
        (Evidence(receipt=DONE), None, None),
        (Evidence(status=Status("ended", cause="timeout"), receipt=DONE), "timeout", "timeout"),
        (Evidence(status=Status("ended", cause="node_failure")), "node_failure", "node_failure"),
        (Evidence(receipt=KILLED), "open", "terminated"),
        (Evidence(receipt={"started_at": 1.0}), "open", "lost"),
        (Evidence(status=Status("ended"), receipt={"started_at": 1.0}), "open", "lost"),
        (Evidence(untaken=True), "open", "cancelled"),
        (
            Evidence(status=Status("ended"), untaken=True, log="python3: not found"),
            "not_started",
            "not_started",
        ),
        (
            Evidence(status=Status("waiting"), receipt=KILLED, receipt_came_first=True),
            "preempted",
            "preempted",
        ),
    ],
)
def test_how_an_attempt_ends_before_and_after_patience_is_spent(evidence, at_first, at_last):
    receipts = [ending(evidence, "site", None, False, spent) for spent in (False, True)]
    assert ["open" if receipt is None else receipt.get("cause") for receipt in receipts] == [
        at_first,
        at_last,
    ]
