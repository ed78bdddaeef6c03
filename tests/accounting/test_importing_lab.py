"""The real systems' own logs, with a job that gpuce ran, the tasks of a sweep, and a job from elsewhere."""

import json

import pytest

from gpuce.testing.driver import eventually
from tests.support import lab
from tests.support.apel import parse, send

pytestmark = pytest.mark.lab

# For each system: how another job with two GPUs is submitted, and the commands that print its logs.
SYSTEMS = {
    "slurm": (
        "sbatch --gres=gpu:2 -J 'a|b' --comment 'c\n|d' --wrap 'true | true\n\n# e|f'",
        "sacct -a -D -P -o JobID,User,Partition,AllocTRES,TotalCPU,ElapsedRaw,Start,End",
        "sacct -a -D -p -o ALL",
        "sacct -a -D -P -o SubmitLine,Start,End,AllocTRES,JobID",
        "sacct -a -D --json",
        "cat {lab}/log/jobcomp.txt",
    ),
    "gridengine": ("qsub -b y -l gpu=2 true", "cat {lab}/root/default/common/accounting"),
    "htcondor": (
        "printf 'executable = /bin/true\\nrequest_gpus = 2\\nqueue\\n' | condor_submit",
        'cat "$(condor_config_val HISTORY)"',
        *(f"condor_history -{form}" for form in ("long", "json", "jsonl")),
    ),
}


@pytest.fixture(params=SYSTEMS)
def system(request):
    with lab.running(request.param) as running:
        yield request.param, running


def test_a_job_that_gpuce_ran_is_counted_once(system, make_driver):
    kind, running = system
    submit, *logs = SYSTEMS[kind]
    gpuce = make_driver(prefix=running.user)
    gpuce.configure(f'[targets.cluster]\nkind = "{kind}"\npoll_interval = "1s"\n')
    gpuce.execute("sh", "-c", submit)
    gpuce.submit("--on", "cluster", "--", "sleep", 1)
    gpuce.sweep("--on", "cluster", "--param", "n=1,2", "--", "echo", "{n}")
    gpuce("wait", "--all", status=None)
    (ours,) = gpuce.json("usage", "--by", "target")["rows"]
    assert ours["jobs"] == 3

    def imported(command):
        log = gpuce.execute("sh", "-c", command.format(lab=running.folder)).stdout
        counts = json.loads(gpuce("usage", "import", "--json", "-", input=log).stdout)
        return counts["new"] + counts["known"] == 4

    for command in logs:
        eventually(lambda command=command: imported(command), f"four jobs in `{command}`")
        rows = {row["target"]: row for row in gpuce.json("usage", "--by", "target")["rows"]}
        assert (rows["cluster"], rows[kind]["jobs"]) == (ours, 1)
    gpuce("apel", "--site", "EXAMPLE-SITE", "--out", "out")
    records = [record for _, some in map(parse, send(gpuce.folder / "out")) for record in some]
    assert len({record["LocalJobId"] for record in records}) == len(records) == 4
