"""`--each-node` on the real Slurm, whose two nodes each have stand-in cards of their own."""

import json
import re
import shlex
import subprocess

import pytest

from gpuce.testing.driver import eventually
from tests.support import lab, needs
from tests.support.keyboard import at_keyboard
from tests.support.standin import Standin
from tests.support.visiting import address_of, answer_for, echoing, started
from tests.targets.owned import alice_of, site_on

pytestmark = pytest.mark.lab

BOTH = "--on", "slurm", "--nodes", 2, "--each-node"
SETTINGS = '[targets.slurm]\npoll_interval = "0.5s"\n'
NODES = "n1", "n2"
# Says when it is up, and what it is sent. After SIGTERM it saves its work, once the file `save` is there.
LISTENER = """\
import os, signal, sys, time
def say(word): os.write(1, f"{word}\\n".encode())
heard = []
for number in signal.SIGTERM, signal.SIGUSR1:
    signal.signal(number, lambda number, frame: (say(signal.Signals(number).name), heard.append(number)))
open(f"shepherd.{os.environ['NODE_RANK']}", "w").write(str(os.getppid()))
say("up")
while not (signal.SIGTERM in heard and os.path.exists("save")):
    if os.path.exists(f"fail.{os.environ['NODE_RANK']}"):
        sys.exit(7)
    time.sleep(0.05)
say("saved")
"""
TRAINER = """\
import os, torch, torch.distributed as dist
dist.init_process_group("gloo")
total = torch.tensor(dist.get_rank() + 1)
dist.all_reduce(total)
os.write(1, f"rank {dist.get_rank()} of {dist.get_world_size()} has {total}\\n".encode())
dist.destroy_process_group()
"""
MPI_PROGRAM = r"""
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
int main(int count, char **words) {
    int rank, total;
    MPI_Init(&count, &words);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Allreduce(&rank, &total, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    printf("rank %d on %s has %d\n", rank, getenv("SLURMD_NODENAME"), total);
    return MPI_Finalize();
}
"""


@pytest.fixture(scope="module", params=lab.SLURM_RELEASES)
def slurm(request):
    """Its prolog gives each node the table of cards that is in the folder `cards`."""
    with lab.slurm(request.param) as running:
        prolog = running.folder / "prolog"
        prolog.write_text(
            f'#!/bin/sh\necho "export NVML_STANDIN_TABLE={running.folder}/cards/$SLURMD_NODENAME/nvml-table.txt"\n'
        )
        prolog.chmod(0o755)
        running.restart(f"TaskProlog={prolog}")
        yield running


@pytest.fixture
def cards(slurm, nvml_library, folder):
    """By node."""
    for node in NODES:
        (folder / node).mkdir()
    (slurm.folder / "cards").symlink_to(folder)
    yield {node: Standin(nvml_library, folder / node, 4) for node in NODES}
    (slurm.folder / "cards").unlink()


@pytest.fixture
def gpuce(make_driver, slurm, cards):
    driver = make_driver(cards["n1"].environ, slurm.user)
    driver.configure(SETTINGS)
    yield driver
    driver.write("save", "")


def said(user, job):
    """The lines of each node."""
    lines = user("logs", job).stdout.splitlines()
    others = [line.removeprefix("[n2] ") for line in lines if line.startswith("[n2] ")]
    return [line for line in lines if not line.startswith("[n2] ")], others


def listening(user, *options):
    user.write("listener.py", LISTENER)
    job = user.submit(*BOTH, "--grace", "2m", *options, "--", "python3", "listener.py")
    eventually(lambda: all(lines[:1] == ["up"] for lines in said(user, job)), "both nodes to be up")
    return job


def test_a_bare_torchrun_trains_on_two_nodes(gpuce):
    gpuce.write("train.py", TRAINER)
    job = gpuce.submit(*BOTH, "--gpus", 2, "--", lab.pytorch() / "torchrun", "train.py")
    assert gpuce.finish(job)["state"] == "succeeded", gpuce("logs", job)
    first, second = ([line for line in sorted(lines) if "has" in line] for lines in said(gpuce, job))
    assert first == ["rank 0 of 4 has 10", "rank 1 of 4 has 10"]
    assert second == ["rank 2 of 4 has 10", "rank 3 of 4 has 10"]


def test_torchrun_under_srun_finds_its_peer_too(gpuce):
    gpuce.write("train.py", TRAINER)
    job = gpuce.submit(*BOTH, "--", "srun", lab.pytorch() / "torchrun", "train.py")
    assert sorted(re.findall("rank.*", gpuce.output(job))) == ["rank 0 of 2 has 3", "rank 1 of 2 has 3"]


def test_an_mpi_program_runs_once_with_its_tasks_on_both_nodes(gpuce, cards):
    needs.programs("mpicc")
    subprocess.run(["mpicc", "-o", gpuce.folder / "sum", gpuce.write("sum.c", MPI_PROGRAM)], check=True)
    # The lab's nodes are one machine, where each would take the other's shared memory for its own.
    words = "--tasks-per-node", 2, "--env", "OMPI_MCA_btl=self,tcp"
    job = gpuce.submit(*BOTH, *words, "--", "mpirun", "./sum")
    assert sorted(gpuce.output(job).splitlines()) == [f"rank {n} on {NODES[n // 2]} has 6" for n in range(4)]
    assert [gpu["uuid"] for gpu in gpuce.show(job)["gpus"]] == [cards[node].uuids[0] for node in NODES]


@pytest.mark.parametrize(
    ("options", "line"),
    [
        ((), "srun printenv SLURMD_NODENAME"),
        (("--each-node",), "cd . && srun printenv SLURMD_NODENAME"),
        (("--each-node",), "[ $NODE_RANK = 0 ] || srun printenv SLURMD_NODENAME"),
    ],
)
def test_srun_starts_the_jobs_tasks_from_any_node(gpuce, options, line):
    job = gpuce.submit(*BOTH[:-1], *options, "--tasks-per-node", 3, "--", "sh", "-c", line)
    assert sorted(gpuce.output(job).replace("[n2] ", "").split()) == ["n1"] * 3 + ["n2"] * 3


def test_each_node_has_its_own_cards_and_the_same_meeting_point(gpuce, cards):
    gpuce.environ |= {"MASTER_ADDR": "localhost", "MINE": "kept"}
    gpuce.write("show.py", "import json, os; os.write(1, json.dumps(dict(os.environ)).encode() + b'\\n')")
    words = (
        "--gpus",
        2,
        "--env-file",
        gpuce.write("own.env", "URL=tcp://${MASTER_ADDR}/${NODE_RANK}"),
        "--name",
        "mine",
        "--time",
        "1h",
    )
    job = gpuce.submit(*BOTH, *words, "--", "python3", "show.py")
    gpuce.output(job)
    first, second = (json.loads(lines[0]) for lines in said(gpuce, job))
    for rank, (node, own) in enumerate(zip(NODES, (first, second), strict=True)):
        assert own["GPUCE_GPU_UUIDS"] == ",".join(cards[node].uuids[:2]) and own["SLURMD_NODENAME"] == node
        assert own["NODE_RANK"] == own["PET_NODE_RANK"] == own["SLURM_NODEID"] == str(rank)
        assert own["URL"] == f"tcp://{own['MASTER_ADDR']}/{rank}" and own["MASTER_ADDR"] != "localhost"
    same = "MASTER_ADDR", "MASTER_PORT", "PET_MASTER_PORT", "GPUCE_DEADLINE", "GPUCE_JOB_ID", "GPUCE_RESULT"
    assert [first[name] for name in same] == [second[name] for name in same]
    wanted = {"MINE": "kept", "SLURM_JOB_NAME": "mine", "SLURM_NNODES": "2", "PET_NPROC_PER_NODE": "2"}
    assert wanted.items() <= second.items() and "SLURM_STEP_ID" not in second


def test_all_of_the_output_of_a_node_arrives_in_whole_lines(gpuce):
    line = r'[ $NODE_RANK = 0 ] || { seq 200000; printf "\377%05000d\n" 1 >&2; printf end; }'
    job = gpuce.submit(*BOTH, "--", "sh", "-c", line)
    shown = gpuce.finish(job)
    with open(shown["stdout_path"]) as output, open(shown["stderr_path"], "rb") as errors:
        assert output.read() == "".join(f"[n2] {word}\n" for word in [*range(1, 200001), "end"])
        assert errors.read() == b"[n2] \xff%05000d\n" % 1


def assert_both_nodes_are_counted_once(user, cards):
    job = listening(user, "--gpus", 2)
    cards["n2"].set(0, util=80)

    def is_metered():
        return [use["peak_utilization"] for use in user.show(job)["usage"]["devices"]] == [0, 0, 0.8, 0]

    def held():
        return [(card["node"], card["index"]) for card in user.json("gpus", "--on", "slurm") if card["jobs"]]

    eventually(is_metered, "the second node's readings")
    eventually(lambda: held() == [(node, index) for node in NODES for index in (0, 1)], "its cards' listing")
    user.write("save", "")
    user("cancel", job)
    shown = user.finish(job)
    assert shown["state"] == "cancelled" and said(user, job) == (["up", "SIGTERM", "saved"],) * 2
    assert [(gpu["node"], gpu["uuid"]) for gpu in shown["gpus"]] == [
        (node, uuid) for node in NODES for uuid in cards[node].uuids[:2]
    ]
    seconds = shown["usage"]["devices"][0]["seconds"]
    assert shown["usage"]["gpu_seconds"] == pytest.approx(4 * seconds, abs=1e-5)
    assert sum(row["gpu_hours"] for row in user.json("usage")["rows"]) == pytest.approx(
        4 * seconds / 3600, abs=1e-4
    )
    assert "GPU 0 of n2" in user("show", job).stdout


def test_the_receipt_covers_both_nodes_and_a_cancel_reaches_both(gpuce, cards):
    assert_both_nodes_are_counted_once(gpuce, cards)


def test_a_shared_site_counts_them_once_too(folder, slurm, cards):
    with site_on(folder, slurm, "slurm", "[limits]\ngpus = 4\n") as site:
        alice = alice_of(site, slurm)
        alice.environ |= cards["n1"].environ
        assert "4" in alice.refusal("submit", *BOTH, "--gpus", 3, "--", "true")
        assert_both_nodes_are_counted_once(alice, cards)
        job = alice.submit(*BOTH, "--", "sh", "-c", "[ $NODE_RANK = 1 ] && exit 7; exec sleep 900")
        assert alice.finish(job)["reason"] == "exited with status 7 on n2"


@pytest.mark.parametrize("rank", [0, 1])
def test_when_a_node_fails_the_other_gets_one_sigterm_and_its_grace(gpuce, rank):
    job = listening(gpuce)
    gpuce.write(f"fail.{rank}", "")
    eventually(lambda: "SIGTERM" in said(gpuce, job)[1 - rank])
    gpuce.write("save", "")
    shown = gpuce.finish(job)
    assert (shown["reason_code"], shown["exit_code"]) == ("exit_code", 7)
    assert shown["reason"] == f"exited with status 7 on {NODES[rank]}"
    assert (said(gpuce, job)[rank], said(gpuce, job)[1 - rank]) == (["up"], ["up", "SIGTERM", "saved"])


@pytest.mark.parametrize("rank", [0, 1])
def test_so_do_both_when_a_shepherd_is_killed(gpuce, rank):
    job = listening(gpuce)
    gpuce.execute("sh", "-c", f"kill -KILL $(cat shepherd.{rank})")
    eventually(lambda: all("SIGTERM" in lines for lines in said(gpuce, job)))
    gpuce.write("save", "")
    shown = gpuce.finish(job)
    assert shown["reason_code"] == "shepherd_failure" and len(shown["gpus"]) == 2
    assert shown["reason"] == f"its shepherd on {NODES[rank]} was killed by signal 9"
    assert said(gpuce, job) == (["up", "SIGTERM", "saved"],) * 2


def test_a_job_does_not_wait_for_a_node_whose_whole_task_is_killed(gpuce):
    # The shepherd goes first, since the end of its parent may wake it, and it would then report that.
    line = '[ $NODE_RANK = 0 ] && exec sleep 900; both="$PPID $(ps -o ppid= $PPID)"; kill -STOP $both; kill -KILL $both'
    shown = gpuce.finish(gpuce.submit(*BOTH, "--", "sh", "-c", line))
    assert shown["state"] == "failed" and re.search("lost touch.*n2.*Killed", shown["reason"])


def test_no_program_starts_while_a_card_of_another_node_is_busy(gpuce, cards):
    gpuce.configure(SETTINGS + 'device_wait = "0.5s"\n')
    cards["n2"].occupy(0)
    job = gpuce.submit(*BOTH, "--", "echo", "started")
    shown = gpuce.finish(job)
    assert shown["reason_code"] == "devices_busy" and shown["reason"].startswith("no idle devices on n2")
    assert gpuce("logs", job).stdout == ""


def test_the_warning_reaches_both_and_both_resume(gpuce, slurm):
    gpuce.write("save", "")
    job = listening(gpuce, "--time", "1h", "--signal", "USR1@30m", "--resume-on", "timeout")
    slurm.admin("scontrol", "update", f"JobId={gpuce.show(job)['native_id']}", "TimeLimit=29")
    eventually(lambda: all("SIGUSR1" in lines for lines in said(gpuce, job)), "the warning")
    gpuce.write("listener.py", "import os; os.write(1, b'again\\n'); open(os.environ['GPUCE_DONE'], 'w')")
    gpuce.write("fail.1", "")
    shown = gpuce.finish(job)
    assert (shown["state"], shown["attempts"]) == ("succeeded", 2)
    assert said(gpuce, job) == (["up", "SIGUSR1", "SIGTERM", "saved", "again"], ["up", "SIGUSR1", "again"])


def test_a_job_whose_second_node_goes_down_resumes_on_both(gpuce, slurm):
    line = '[ $GPUCE_ATTEMPT = 1 ] && echo up && exec sleep 900; echo again; touch "$GPUCE_DONE"'
    job = gpuce.submit(*BOTH, "--resume-on", "node_failure", "--", "sh", "-c", line)
    eventually(lambda: said(gpuce, job) == (["up"],) * 2)
    slurm.admin("scontrol", "update", "NodeName=n2", "State=DOWN", "Reason=test")
    slurm.admin("scontrol", "update", "NodeName=n2", "State=RESUME", check=False)
    assert [one["reason_code"] for one in gpuce.finish(job)["attempt_history"]] == ["node_failure", None]
    assert said(gpuce, job) == (["up", "again"],) * 2


def test_a_time_limit_stops_a_node_that_outlasts_the_first(gpuce):
    job = gpuce.submit(*BOTH, "--time", "3s", "--", "sh", "-c", "[ $NODE_RANK = 0 ] || exec sleep 900")
    assert gpuce.finish(job)["reason"] == "reached its time limit of 3s"


def test_a_retry_runs_every_node_again(gpuce):
    line = "touch $NODE_RANK.$GPUCE_ATTEMPT; [ $NODE_RANK$GPUCE_ATTEMPT != 11 ]"
    shown = gpuce.finish(gpuce.submit(*BOTH, "--retries", 1, "--", "sh", "-c", line))
    assert shown["state"] == "succeeded" and {path.name for path in gpuce.folder.glob("?.2")} == {
        "0.2",
        "1.2",
    }


@pytest.mark.parametrize("whom", ["--batch", "--quiet"])
def test_a_signal_of_slurms_for_the_script_or_for_its_steps_reaches_both(gpuce, whom):
    job = listening(gpuce)
    native_id = gpuce.show(job)["native_id"]
    gpuce.execute("scancel", whom, "--signal=USR1", native_id)
    eventually(lambda: said(gpuce, job) == (["up", "SIGUSR1"],) * 2)
    gpuce.write("save", "")
    gpuce.execute("scancel", native_id)
    assert gpuce.finish(job)["state"] == "cancelled"


def test_a_job_is_idle_only_once_every_node_is(gpuce, cards):
    gpuce.configure(SETTINGS + '[meter]\ninterval = "0.1s"\nstop_idle = "1s"\n[idle]\nmax_utilization = 1\n')
    gpuce.write("save", "")
    cards["n2"].set(0, util=50)
    job = listening(gpuce)
    eventually(lambda: any((use["idle_seconds"] or 0) > 2 for use in gpuce.show(job)["usage"]["devices"]))
    assert gpuce.show(job)["state"] == "running"
    cards["n2"].set(0, util=0)
    assert gpuce.finish(job)["reason_code"] == "idle"


@pytest.mark.parametrize("gpus", ["--ntasks-per-node=2 --gpus-per-task=1", "--gpus=8", "--gres=gpu:a100:2"])
def test_a_script_in_a_snapshot_has_its_gpus_and_brings_back_what_every_node_wrote(gpuce, gpus):
    script = f"#!/bin/sh\n#SBATCH -N 2 {gpus}\necho $GPUCE_GPU_COUNT >made.$NODE_RANK\n"
    gpuce.write("job.sh", script)
    job = gpuce.submit("--on", "slurm", "--each-node", "--snapshot", "job.sh")
    assert gpuce.finish(job)["state"] == "succeeded", gpuce.show(job)["reason"]
    assert [(gpuce.folder / f"made.{rank}").read_text() for rank in (0, 1)] == [
        "4\n" if "8" in gpus else "2\n"
    ] * 2


def test_one_node_is_a_job_of_one(gpuce):
    job = gpuce.submit("--on", "slurm", "--each-node", "--", "printenv", "NODE_RANK", "PET_NNODES")
    assert gpuce.output(job) == "0\n1\n"


def test_a_job_that_a_node_submits_is_none_of_the_nodes(gpuce):
    line = f"[ $NODE_RANK = 0 ] || {shlex.join(gpuce.program)} run --on local --gpus 0 -- env"
    variables = gpuce.output(gpuce.submit(*BOTH, "--", "sh", "-c", line))
    assert "GPUCE_JOB_ID=" in variables and not re.search("NODE_RANK|PET_NNODES|MASTER_ADDR", variables)


def test_run_on_a_terminal_shows_every_node(gpuce):
    line = 'if [ $NODE_RANK = 0 ]; then read word; echo "first has $word"; else echo second; fi'
    with at_keyboard(gpuce, *gpuce.program, "run", *map(str, BOTH), "--", "sh", "-c", line) as keyboard:
        keyboard.expect("[n2] second")
        keyboard.type("it\n")
        keyboard.expect("first has it")
    assert gpuce.finish(1)["state"] == "succeeded"


def test_it_goes_on_with_no_daemon(gpuce, slurm):
    gpuce.write("save", "")
    job = listening(gpuce)
    gpuce.kill_daemon()
    gpuce.write("fail.1", "")
    eventually(lambda: not slurm.admin("squeue", "--noheader"))
    assert gpuce.finish(job)["reason"] == "exited with status 7 on n2"


def test_a_sandbox_is_filled_before_any_node_starts_and_emptied_after_the_last(gpuce):
    gpuce.write("in", "given\n")
    gpuce.write("both.sh", '#!/bin/sh\ncat in >"out.$NODE_RANK"; echo "$CREAM_JOBID" >>"out.$NODE_RANK"\n')
    description = """[ Executable = "both.sh"; InputSandbox = {"both.sh", "in"}; GPUNumber = 1;
        OutputSandbox = {"out.0", "out.1"}; OutputSandboxBaseDestURI = "gsiftp://localhost"; ]"""
    job = gpuce.submit(*BOTH, gpuce.write("job.jdl", description))
    gpuce.output(job)
    gpuce("output", job, "--dir", "back")
    assert [path.read_text() for path in (gpuce.folder / "back").rglob("out.?")] == [f"given\n{job}\n"] * 2


def test_three_nodes_with_cgroups_and_the_oldest_python_stop_together(make_driver, slurm):
    gpuce = make_driver(prefix=slurm.user)
    gpuce.configure(SETTINGS + f'python = "{lab.oldest_python()}"')
    gpuce.write("listener.py", LISTENER)
    gpuce.write("save", "")
    third = "NodeName=m1 NodeHostname=head NodeAddr=192.0.2.1 Port=17003", "PartitionName=gpu Nodes=n1,n2,m1"
    try:
        slurm.restart(*third, "TaskPlugin=task/cgroup", "ProctrackType=proctrack/cgroup")
        job = gpuce.submit("--on", "slurm", "--nodes", 3, "--each-node", "--", "python3", "listener.py")
        eventually(lambda: gpuce("logs", job).stdout.count("up") == 3)
        gpuce.write("fail.2", "")
        shown = gpuce.finish(job)
    finally:
        slurm.restart(f"TaskProlog={slurm.folder}/prolog")
    nodes = [gpu["node"] for gpu in shown["gpus"]]
    assert sorted(nodes) == ["m1", "n1", "n2"] and shown["reason"] == f"exited with status 7 on {nodes[2]}"
    lines = gpuce("logs", job).stdout.splitlines()
    assert sorted(line for line in lines if "SIGTERM" in line) == ["SIGTERM", f"[{nodes[1]}] SIGTERM"]


def test_an_exception_on_the_second_node_is_the_cause_that_is_shown(gpuce):
    waiting = "import os, time\nif os.environ['RANK'] == '1': raise KeyError('no shard')\ntime.sleep(900)\n"
    job = gpuce.submit(*BOTH, "--", lab.pytorch() / "torchrun", gpuce.write("train.py", waiting))
    assert gpuce.finish(job)["reason"] == "exited with status 1 on n2"
    assert "KeyError: 'no shard'" in gpuce("why", job).stdout


def test_the_warning_reaches_the_tasks_that_srun_starts(gpuce, slurm):
    gpuce.write("listener.py", LISTENER.replace("NODE_RANK", "SLURMD_NODENAME"))
    options = "--time", "1h", "--signal", "USR1@30m"
    job = gpuce.submit(*BOTH, *options, "--", "srun", "python3", "listener.py")
    eventually(lambda: gpuce("logs", job).stdout.count("up") == 2)
    slurm.admin("scontrol", "update", f"JobId={gpuce.show(job)['native_id']}", "TimeLimit=29")
    eventually(lambda: gpuce("logs", job).stdout.count("SIGUSR1") == 2, "both tasks to be warned")
    gpuce.write("save", "")
    gpuce("cancel", job)
    assert gpuce.finish(job)["state"] == "cancelled"


def tasks_listening(user, *words, count=2):
    user.write("listener.py", LISTENER.replace("NODE_RANK", "SLURMD_NODENAME"))
    job = user.submit(*BOTH[:-1], *words)
    eventually(lambda: user("logs", job).stdout.count("up") == count, "the tasks to be up")
    return job


@pytest.mark.parametrize(
    ("words", "count"),
    [
        (("--", "srun", "python3", "listener.py"), 2),
        (("--each-node", "--", "sh", "-c", "srun python3 listener.py; echo went on"), 2),
        (("--each-node", "--", "sh", "-c", ": $NODE_RANK; srun --overlap python3 listener.py"), 4),
    ],
)
def test_the_tasks_of_srun_get_one_sigterm_and_their_grace(gpuce, words, count):
    job = tasks_listening(gpuce, "--grace", "2m", *words, count=count)
    gpuce("cancel", job)
    eventually(lambda: gpuce("logs", job).stdout.count("SIGTERM") >= count, "the tasks' SIGTERM")
    gpuce.write("save", "")
    assert gpuce.finish(job)["state"] == "cancelled"
    first, second = said(gpuce, job)
    assert sorted(first + second) == sorted(["up", "SIGTERM", "saved"] * count)


def test_tasks_that_outlast_the_grace_are_killed(gpuce):
    job = tasks_listening(gpuce, "--grace", "1s", "--", "srun", "python3", "listener.py")
    gpuce("cancel", job)
    shown = gpuce.finish(job)
    assert shown["state"] == "cancelled" and "outlasted the grace of 1s: srun" in " ".join(shown["warnings"])


def test_attach_and_forward_go_to_the_first_node(gpuce):
    job = gpuce.submit(*BOTH, *echoing())
    assert gpuce("attach", "--wait", job, "printenv", "SLURMD_NODENAME").stdout == "n1\n"
    with started(gpuce, "forward", job, "--json") as forward:
        assert answer_for(gpuce, address_of(forward)["port"]) == "1hello"
