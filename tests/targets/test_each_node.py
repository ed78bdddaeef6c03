"""`--each-node` with a plug-in whose two nodes are both this machine, and its pure parts."""

import json
import os
import shlex
import shutil

import pytest

from gpuce.daemon.failures.lastwords import last_words
from gpuce.shepherd.nodes import merging
from gpuce.shepherd.nodes.spreading import spreader_in, spreader_in_text
from gpuce.targets.batch import JobSpec
from gpuce.targets.batch.inventory import cards_by_node
from gpuce.targets.batch.vouching import as_granted
from gpuce.testing.driver import eventually

TWO_NODES = """
    from gpuce.targets.batch import Assignment, NodeLauncher
    expresses = frozenset({"gpus", "nodes", "each_node"})
    job_variables = ("DRAFT_",)
    assignment = Assignment(node_variable="DRAFT_NODE")
    node_launcher = NodeLauncher(
        command='$LAUNCH env DRAFT_NODE=b DRAFT_TASK=0 "$@"',
        reads=(),
        count_variable="DRAFT_NODES",
        task_variable="DRAFT_TASK",
        address_variable="DRAFT_FROM",
        node_variables=("DRAFT_NODE",),
    )
    def inventory(self, shell): return [Node(name=name, cards=[Card()]) for name in "ab"]
    def render(self, batch):
        run = "DRAFT_NODES=2 DRAFT_NODE=a sh script; touch $HERE/over"
        return Handover(batch.script([]), ["sh", "-c", f"({run}) >log.1 2>&1 </dev/null & echo 1"])
"""
STATUS = 'Status("ended" if __import__("os").path.exists(shell.environ["HERE"] + "/over") else "running")'
BOTH = "--on", "draft", "--nodes", 2, "--each-node"


@pytest.fixture
def gpuce(draft):
    driver = draft(STATUS, TWO_NODES)
    driver.environ["HERE"] = str(driver.folder)
    return driver


def test_a_plug_ins_nodes_share_a_log_a_receipt_and_one_record(gpuce):
    line = """echo $DRAFT_NODE $NODE_RANK; [ $NODE_RANK = 0 ] || echo '{"loss": 1}' >$GPUCE_RESULT"""
    job = gpuce.submit(*BOTH, "--", "sh", "-c", line)
    assert sorted(gpuce.output(job).splitlines()) == ["[b] b 1", "a 0"]
    shown = gpuce.show(job)
    assert [gpu["node"] for gpu in shown["gpus"]] == ["a", "b"] and shown["result"] == {"loss": 1}
    rows = [line.split() for line in gpuce("show", job).stdout.splitlines()]
    assert ["nodes", "a", "b"] in [row[-3:] for row in rows] and ["device", "b"] not in rows
    assert shown["usage"]["gpu_seconds"] == pytest.approx(
        2 * shown["usage"]["devices"][0]["seconds"], abs=1e-5
    )
    gpuce("apel", "--site=S", "--records=accelerators", "--out", "out")
    (message,) = [path.read_text() for path in (gpuce.folder / "out").rglob("*") if path.is_file()]
    assert [record["Count"] for record in json.loads(message)["UsageRecords"]] == [2]
    gpuce("apel", "--site=S", "--records=jobs", "--out", "jobs")
    (message,) = [path.read_text() for path in (gpuce.folder / "jobs").rglob("*") if path.is_file()]
    assert {"NodeCount: 2", "Processors: 2"} <= set(message.splitlines())


def test_the_job_has_the_ending_of_the_node_that_failed_first(gpuce):
    line = "[ $NODE_RANK = 0 ] && exec sleep 900; kill -KILL $$"
    shown = gpuce.finish(gpuce.submit(*BOTH, "--", "sh", "-c", line))
    assert (shown["reason"], shown["signal"]) == ("killed by SIGKILL on b", 9)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_failed_program_keeps_its_status_though_its_workers_outlast_the_stop(gpuce, rank):
    # The worker goes only once the other node has been stopped.
    line = f"""
        if [ $NODE_RANK != {rank} ]; then trap 'touch stopped; exit' TERM; touch up; while :; do sleep 0.1; done; fi
        until [ -e up ]; do sleep 0.05; done
        trap '' TERM; until [ -e stopped ]; do sleep 0.05; done &
        exit 3
    """
    shown = gpuce.finish(gpuce.submit(*BOTH, "--grace", "2m", "--", "sh", "-c", line))
    assert (shown["reason_code"], shown["reason"]) == ("exit_code", f"exited with status 3 on {'ab'[rank]}")


def test_a_node_that_cannot_be_reached_fails_the_job_in_the_schedulers_words(gpuce):
    gpuce.environ["LAUNCH"] = str(gpuce.write("launch", "#!/bin/sh\necho b is down >&2\n", 0o755))
    job = gpuce.submit(*BOTH, "--", "echo", "started")
    shown = gpuce.finish(job)
    assert shown["reason_code"] == "not_started" and gpuce("logs", job).stdout == ""
    assert shown["reason"] == "cannot start on its other nodes: b is down"


def test_it_is_refused_by_name_where_it_cannot_work(gpuce):
    for target in "local", "lsf":
        assert "--each-node" in gpuce.refusal(
            "submit", "--dry-run", "--on", target, "--each-node", "--", "true"
        )
    packed = gpuce.refusal("submit", *BOTH, "--pack", 2, "--param", "n=1..3", "--", "echo", "{n}")
    assert "--each-node" in packed and "--pack" in packed
    assert "1,024 devices" in gpuce.refusal("submit", *BOTH, "--gpus", 513, "--", "true")


@pytest.mark.parametrize(
    ("command", "once"),
    [
        ("srun python train.py", True),
        ("env A=1 timeout 1h /opt/mpi/bin/mpirun -n 4 ./a.out", True),
        ("uv run mpiexec python sum.py", True),
        ("bash -ec 'cd run && A=1 srun ./a.out | tee log'", True),
        ("sh -c 'for n in 1 2; do srun ./a.out $n; done'", True),
        ("sh -c '[ $NODE_RANK = 0 ] && srun ./a.out'", False),
        ("sh -c 'echo no srun here # srun'", False),
        ("torchrun train.py --launcher srun", False),
        ("python -c 'import srun'", False),
        ("bash -e -o pipefail -c 'srun ./a.out'", True),
        ("sh -c 'torchrun train.py \"$1\"' sh srun", False),
        ("bash job.sh", True),
        ("sh -c 'date; ./job.sh'", True),
        ("""sh -c '[ "$NODE_RANK" != 0 ] || ./job.sh'""", False),
    ],
)
def test_a_command_that_starts_tasks_of_its_own_is_told_from_one_that_does_not(command, once, tmp_path):
    (tmp_path / "job.sh").write_text("srun ./a.out\n")
    assert bool(spreader_in(shlex.split(command), str(tmp_path))) == once


@pytest.mark.parametrize(
    ("text", "once"),
    [
        ("module load cuda\nsrun python train.py", True),
        ("# It once used srun.\ntorchrun train.py", False),
        ("torchrun train.py --launcher \\\n  srun", False),
        ('echo "Usage:\n  srun train.sh"\ntorchrun train.py', False),
        ("cat <<END\nsrun isn't needed\nEND\ntorchrun train.py", False),
        ("cat >inner <<'END'\necho it's $NODE_RANK\nEND\nsrun sh inner", True),
        ("# It doesn't need $NODE_RANK.\nmpirun ./a.out # That's all.", True),
        ("srun bash -c '\n  torchrun --node-rank $NODE_RANK train.py\n'", True),
        ('run="torchrun --node-rank \\$NODE_RANK train.py"\nsrun bash -c "$run"', True),
        ("export NODE_RANK=$SLURM_NODEID\necho $NODE_RANK\nsrun python train.py", True),
        ('rank=${NODE_RANK:-0}\nif [ "$rank" = 0 ]; then srun ./a.out; fi', False),
    ],
)
def test_so_is_a_script(text, once):
    assert bool(spreader_in_text(f"#!/bin/bash\n{text}\n", None)) == once


def test_a_line_that_is_started_only_once_is_told_so(gpuce):
    job = gpuce.submit(*BOTH, "--", "sh", "-c", "false && srun true; echo $DRAFT_NODE")
    assert gpuce.output(job) == "a\n"
    assert "on the first node only, since it calls srun" in gpuce("logs", job).stderr


def test_a_job_whose_every_node_turns_out_to_call_a_launcher_is_warned(gpuce):
    (gpuce.folder / "mpirun").symlink_to(shutil.which("sleep"))
    job = gpuce.submit(*BOTH, "--", "sh", "-c", 'launcher=./mpirun; "$launcher" 900')
    eventually(lambda: "mpirun ran on several of its nodes" in gpuce("logs", job).stderr, "the warning")
    gpuce("cancel", job)
    assert any("several times over" in warning for warning in gpuce.finish(job)["warnings"])


@pytest.mark.parametrize(("seen", "address"), [("192.0.2.7", "192.0.2.7"), ("0.0.0.0", os.uname().nodename)])
def test_ranks_meet_at_the_first_nodes_address_and_a_rendezvous_is_at_its_name(gpuce, seen, address):
    gpuce.environ["LAUNCH"] = f"env DRAFT_FROM={seen}"
    line = "false && srun true; echo $MASTER_ADDR ${PET_RDZV_ENDPOINT%:*}"
    assert gpuce.output(gpuce.submit(*BOTH, "--", "sh", "-c", line)) == f"{address} {os.uname().nodename}\n"


def test_a_node_that_never_named_its_cards_has_held_them_all_the_same():
    own = {"node": "a", "devices": [{"index": 3}], "cpu_seconds": 2, "host_memory_bytes": 5}
    others = [{"name": "b", "receipt": {"cpu_seconds": 1, "host_memory_bytes": 7}}]
    assert merging.use_of_all(own, others, {}) == {
        "devices": [{"index": 3, "node": "a"}, {"kind": "gpu", "node": "b"}],
        "cpu_seconds": 3,
        "host_memory_bytes": 7,
    }


def test_the_largest_jobs_receipt_is_short_enough_to_be_read():
    readings = dict.fromkeys(["mean_utilization", "peak_utilization", "energy_joules", "idle_seconds"], 1 / 3)
    device = {"uuid": "u" * 40, "model": "m" * 120, "series": [100] * 120, **readings}
    others = [{"name": "n" * 64, "receipt": {"devices": [device] * 8}}] * 127
    merged = merging.use_of_all({"devices": [device] * 8}, others, {})
    assert len(merged["devices"]) == 1024 and len(json.dumps(merged)) < 3 << 18


@pytest.mark.parametrize("claimed", [0, 1, 4, 9])
def test_a_shared_site_counts_what_its_scheduler_gave_whatever_the_receipt_lists(claimed):
    spec = JobSpec(gpus=2, nodes=2, each_node=True)
    assert len(as_granted({"devices": [{"node": "a"}] * claimed}, 4, spec)) == 4


def test_a_receipt_cannot_place_a_job_on_a_node_that_it_does_not_have():
    receipt = {"devices": [{"node": "n1", "index": 2}, {"node": "n9", "index": 0}]}
    assert list(cards_by_node(receipt, "n[1-2]", each_node=True)) == [("n1", "gpu", 2)]


def test_the_cause_is_found_behind_a_nodes_label():
    log = b"[n2] [rank3]: KeyError: 'no shard'\nstopping\n"
    assert last_words(b"", log, each_node=True).cause == "KeyError: 'no shard'"
