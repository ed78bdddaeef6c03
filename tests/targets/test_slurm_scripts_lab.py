"""`#SBATCH` scripts on the real Slurm, beside the real sbatch."""

import re

import pytest

from gpuce.testing.driver import eventually
from tests.support import lab
from tests.support.service import serving
from tests.targets.owned import site_on

pytestmark = pytest.mark.lab

FIELDS = {
    *("Partition", "Account", "Features", "TimeLimit", "ArrayTaskThrottle", "NumNodes", "NumTasks", "NtasksPerN:B:S:C"),
    *("NumCPUs", "CPUs/Task", "MinCPUsNode", "CpusPerTres", "MinMemoryNode", "MinMemoryCPU", "MemPerTres"),
    *("TRES", "ReqTRES", "TresPerJob", "TresPerNode", "TresPerTask", "TresPerSocket"),
    *("OverSubscribe", "ReqNodeList", "ExcNodeList", "MailType", "Comment", "Nice"),
}  # fmt: skip
FORMS = [
    "--job-name=plain",
    "-N2 -n 4 -c2 -t 90 -p gpu -C kepler -A physics",
    "--nodes 2 --ntasks-per-node 2 --cpus-per-task 3 --gres gpu:a100:2 --mem 2gb --time 1:30",
    "--ntasks=12 --mem-per-cpu=500 --time=0-3",
    "--ntasks=12 --mem=1G --gres=gpu",
    "--ntasks=6 --tasks-per-node=4",
    "--gpus=6 --cpus-per-gpu=2 --mem-per-gpu=1G",
    "-G k20m:3 -N 2",
    "-n 4 --gpus-per-task=1",
    "--gpus-per-node=2 --ntasks-per-gpu=2",
    "--gres=gpu:k20m:1,gpu:a100:1",
    "--nodes=1-2 --mem=0 --exclusive",
    "--time=0 --nice=5",
    "--nodelist=n1,n2",
    "-x n1 --mail-type=BEGIN\n#SBATCH --mail-type END --comment='a # b' # --mem=1G",
    "--time=10 --gres=gpu:2\n\n# then\n#SBATCH --time-m=5 --part gpu --gres=gpu:1 --time=20\ntrue\n#SBATCH -c 4",
    "--array=0-20:5%2 --gres=gpu:1",
]


@pytest.fixture(scope="module", params=lab.SLURM_RELEASES)
def slurm(request):
    with lab.slurm(request.param) as running:
        yield running


@pytest.fixture
def gpuce(make_driver, slurm):
    driver = make_driver({"GPUCE_TARGET": "slurm"}, prefix=slurm.user)
    driver.configure('[targets.slurm]\npoll_interval = "0.5s"\n')
    return driver


def shapes(gpuce):
    """What Slurm has of each waiting job."""
    found = []
    for job in gpuce.execute("scontrol", "--oneliner", "show", "job").stdout.splitlines():
        if "JobState=PENDING" in job:
            fields = dict(re.findall(r"(\S+?)=(\S*)", job))
            tasks = gpuce.execute("squeue", "--noheader", "--array", "--jobs", fields["JobId"]).stdout
            found += [{name: fields[name] for name in FIELDS & fields.keys()}] * len(tasks.splitlines())
    return found


def through_sbatch(gpuce, *words, **options):
    job = gpuce.execute("sbatch", "--parsable", "--hold", *words, **options).stdout.strip()
    found = shapes(gpuce)
    gpuce.execute("scancel", job)
    assert found
    return found


def through_gpuce(gpuce, *words, **options):
    jobs = gpuce.sweep("--native=--hold", *words, **options)
    found = shapes(gpuce)
    gpuce("cancel", *jobs)
    eventually(lambda: not shapes(gpuce))
    return found


def script(gpuce, directives, body="true"):
    return gpuce.write("job.sbatch", f"#!/bin/bash\n#SBATCH {directives}\n{body}\n")


def test_each_form_of_directive_gives_the_job_that_sbatch_gives(gpuce):
    for form in FORMS:
        path = script(gpuce, form)
        assert through_gpuce(gpuce, path) == through_sbatch(gpuce, path), form


def test_typed_options_and_sbatchs_variables_override_a_script(gpuce):
    directives = "-N2 --ntasks-per-node=2 -c1 --gres=gpu:k20m:1 -t 10 -C kepler"
    ours = "--nodes", 1, "--cpus", 6, "--gpus", 2, "--mem", "1G", "--time", "1h"
    theirs = "-N1", "-c3", "--gres=gpu:k20m:2", "--mem=1G", "-t60"
    wanted = through_sbatch(gpuce, *theirs, script(gpuce, f"{directives} --mem=100"))
    # The first is more than the sbatch of 22.05 allows.
    for memory in "--mem-per-cpu=100", "--mem=100":
        path = script(gpuce, f"{directives} {memory}")
        assert through_gpuce(gpuce, *ours, path) == wanted
    env = {"SBATCH_TIMELIMIT": "7", "SBATCH_CONSTRAINT": "ampere", "SBATCH_GRES": "gpu:a100:2"}
    assert through_gpuce(gpuce, path, env=env) == through_sbatch(gpuce, path, env=env)


def test_a_script_with_no_time_limit_does_not_get_the_partitions_default(gpuce, slurm):
    with slurm.changed("PartitionName=gpu DefaultTime=10 MaxTime=UNLIMITED"):
        assert through_gpuce(gpuce, script(gpuce, "--time=0"))[0]["TimeLimit"] == "UNLIMITED"


@pytest.mark.parametrize("tasks", ["--tasks-per-node=2", "--native=--ntasks-per-node=2", "--native=-n2"])
def test_a_nodes_tasks_share_its_cpus(gpuce, tasks):
    (job,) = through_gpuce(gpuce, "--cpus", 4, tasks, "--", "true")
    assert (job["NumCPUs"], job["NumTasks"], job["CPUs/Task"]) == ("4", "2", "2")


def test_an_arrays_steps_see_the_indices_that_it_asked_for(gpuce):
    body = "srun sh -c 'echo $SLURM_JOB_NAME $SLURM_ARRAY_TASK_ID $SLURM_ARRAY_TASK_MAX ${OMP_NUM_THREADS-unset}'"
    first, second = gpuce.sweep(script(gpuce, "-J fit -a 0,7 -N2 -o %x-%a.out --gres=gpu:1", body))
    assert [gpuce.output(first), gpuce.output(second)] == ["fit 0 7 unset\n" * 2, "fit 7 7 unset\n" * 2]
    assert gpuce.show(second)["stdout_path"] == str(gpuce.folder / "fit-7.out")


def test_a_script_has_the_cards_that_slurm_gave_it_on_its_node(gpuce, standin):
    gpuce.environ |= standin.environ
    body = "echo $GPUCE_GPU_COUNT $CUDA_VISIBLE_DEVICES"
    # Six are spread over two nodes of four.
    count, mask = gpuce.output(gpuce.submit(script(gpuce, "--gpus=6", body))).split()
    assert 2 <= int(count) == len(mask.split(",")) <= 4
    submitted = gpuce("submit", script(gpuce, "-t 5", body))
    assert "asks for no GPU, so it gets none" in submitted.stderr
    assert gpuce.output(int(submitted.stdout)) == "0\n"


def test_a_script_that_takes_a_whole_node_has_the_cards_that_come_with_it(gpuce, standin):
    gpuce.environ |= standin.environ
    path = script(gpuce, "--exclusive", "echo $CUDA_VISIBLE_DEVICES")
    gpuce.execute("sbatch", "--wait", "--output=plain", path)
    job = gpuce.submit(path)
    assert gpuce.output(job) == (gpuce.folder / "plain").read_text() == "0,1,2,3\n"
    assert gpuce.output(gpuce.submit("--gpus", 0, path)) == "\n"


def test_a_script_with_more_nodes_than_its_partition_has_never_waits_in_silence(gpuce):
    path = script(gpuce, "-N3 -G3")
    # Slurm 22.05 takes it and lets it wait for ever. Newer ones refuse it.
    plain = gpuce.execute("sbatch", "--parsable", path, status=None)
    if plain.returncode:
        assert plain.stderr.strip() in gpuce.refusal("submit", path)
        return
    gpuce.execute("scancel", plain.stdout.strip())
    submitted = gpuce("submit", path)
    assert "has only 2 nodes" in submitted.stderr
    gpuce("cancel", int(submitted.stdout))
    gpuce.finish(int(submitted.stdout))


def test_where_gpus_are_not_counted_a_script_has_all_of_its_nodes(gpuce, slurm, standin):
    standin.resize(4)
    gpuce.environ |= standin.environ
    gpuce.configure('[targets.slurm]\npoll_interval = "0.5s"\ngres = ""\n')
    with slurm.changed("GresTypes=", "AccountingStorageTRES=", "NodeName=DEFAULT Gres=", gres=[]):
        path = script(gpuce, "-N1 -t 5", "echo $GPUCE_GPU_COUNT")
        assert through_gpuce(gpuce, path) == through_sbatch(gpuce, path)
        submitted = gpuce("submit", path)
        assert "asks for no GPU, so it gets those of its node" in submitted.stderr
        assert gpuce.output(int(submitted.stdout)) == "4\n"


def test_a_script_gets_its_input_file_and_only_the_variables_that_it_exports(gpuce):
    gpuce.write("in", "typed\n")
    path = script(gpuce, "--input=in --export=KEPT,NEW=3", "srun -n1 cat; echo $KEPT $NEW ${LOST-lost}")
    assert gpuce.output(gpuce.submit(path, env={"KEPT": "1", "LOST": "2"})) == "typed\n1 3 lost\n"


def test_a_script_without_a_time_limit_gets_the_warning_from_slurm(gpuce):
    body = "trap 'echo warned; exit' USR1; echo $SLURM_JOB_ID; while :; do sleep 0.1; done"
    path = script(gpuce, "--signal=B:USR1@60", body)
    assert "--signal=B:USR1@60" in gpuce("submit", "--dry-run", path).stdout
    job = gpuce.submit(path)
    number = eventually(lambda: gpuce("logs", job).stdout.strip())
    gpuce.execute("scancel", "--batch", "--signal=USR1", number)
    assert gpuce.output(job) == f"{number}\nwarned\n"


def test_slurms_refusal_of_a_directive_reaches_the_user(gpuce):
    assert "unrecognized option '--no-such=1'" in gpuce.refusal("submit", script(gpuce, "--no-such 1"))
    assert gpuce.json("ls", "--all") == []


def test_a_remote_script_needs_the_sites_leave_for_what_a_typed_option_would(gpuce):
    with serving(gpuce) as url:
        far = {"GPUCE_SERVER": url, "BEARER_TOKEN": gpuce("token", "create").stdout.strip()}
        path = script(gpuce, "-N2 -n4 --gres=gpu:1 --mem=1G -t 5")
        assert "#SBATCH --ntasks=4" in gpuce("submit", "--dry-run", path, env=far).stdout
        for first, rest in ("--account=physics", ""), ("--exclusive", ""), ("--ntasks=8", "--gres=gpu:4"):
            refused = gpuce("submit", script(gpuce, f"{first} {rest}"), env=far, status=None)
            assert refused.returncode and f"does not let remote jobs use {first}" in refused.stderr


def test_a_shared_site_counts_a_scripts_whole_shape_and_runs_its_copy(folder, slurm):
    with site_on(folder, slurm, "slurm", "[limits]\ngpus = 3\ncpus = 6\n") as site:
        ann = site.user("daemon")
        for form in "-N2 --gres=gpu:2", "-n4 --gpus-per-task=1", "-n4 -c2":
            assert "at once" in ann.refusal("submit", "--on", "slurm", script(ann, form))
        assert (
            ann.output(ann.submit("--on", "slurm", script(ann, "-n2 -G1", "srun id -un"))) == "daemon\n" * 2
        )


@pytest.mark.parametrize(
    "change",
    [("--mem", "1G"), ("--gpus", 2), ("--gpu-model", "a100"), ("--nodes", 1, "--cpus", 6), ("--time", "2h")],
    ids=lambda change: change[0],
)
def test_a_change_overrides_a_script_as_if_it_had_been_typed_at_first(gpuce, change):
    path = script(gpuce, "-N2 --ntasks-per-node=2 -c1 --gres=gpu:1 --mem-per-cpu=100 -t 10")
    wanted = through_gpuce(gpuce, *change, path)
    job = gpuce.submit("--native=--hold", path)
    before = gpuce.reach(job, "held")
    gpuce("update", job, *change)
    if change[0] == "--time":
        assert gpuce.show(job)["native_id"] == before["native_id"]
    else:
        gpuce("release", job)
    eventually(lambda: shapes(gpuce) == wanted, f"{wanted}", timeout=30)
    assert gpuce.show(job)["request"] == gpuce.show(job - 1)["request"]


def test_only_operators_give_a_running_job_more_time(gpuce):
    gpuce.sweep("--time", "10m", "--max-running", 1, "--param", "n=900,901", "--", "sleep", "{n}")
    gpuce.reach(1, "running")
    assert "operators" in gpuce.refusal("update", "sweep:1", "--time", "20m")
    assert [job["request"]["time"] for job in gpuce.json("ls")] == [600, 1200]
    limits = gpuce.execute("squeue", "--noheader", "--array", "--format=%T %l").stdout.splitlines()
    assert sorted(limits) == ["PENDING 20:00", "RUNNING 10:00"]
