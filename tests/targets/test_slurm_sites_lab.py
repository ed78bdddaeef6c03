"""Slurm as sites configure it, on each release of the lab."""

import re
import shlex
import tomllib

import pytest

from gpuce.testing.driver import eventually
from tests.support import lab

pytestmark = pytest.mark.lab

ON = "--on", "slurm"
SETTINGS = '[targets.slurm]\npoll_interval = "0.5s"\n'
UNTIL_GO = "echo up; until [ -e go ]; do sleep 0.1; done"

H100, SLICE = "nvidia_h100_80gb_hbm3", "nvidia_h100_80gb_hbm3_1g.10gb"
ROUTING = """
function slurm_job_submit(job, partitions, uid)
    if job.account == "closed" then
        local advice = string.rep("Ask the help desk. ", 40)
        slurm.log_user("Your project is temporarily closed.\\n" .. advice .. "Thank you.")
        return slurm.ERROR
    end
    if job.account == "low" then slurm.log_user("Your budget is nearly spent.") end
    if job.partition == nil and job.tres_per_node ~= nil then job.partition = "gpu" end
    return slurm.SUCCESS
end
function slurm_job_modify() return slurm.SUCCESS end
"""


def site(*settings, **files):
    return settings, files


def with_cards(n1, n2, *settings):
    """A site whose two nodes each have these types of card, in turn. An empty type is none."""

    def declared(types):
        return ",".join(
            f"gpu:{model}:{types.count(model)}".replace("::", ":") for model in dict.fromkeys(types)
        )

    cards = {"n1": n1, "n2": n2}
    nodes = [f"NodeName={node} Gres={declared(types)}" for node, types in cards.items()]
    gres = {
        node: [
            f"Name=gpu {model and f'Type={model}'} File={{dev}}/nvidia{n}" for n, model in enumerate(types)
        ]
        for node, types in cards.items()
    }
    return site("NodeName=DEFAULT Gres=", "AccountingStorageTRES=gres/gpu", *nodes, *settings, gres=gres)


def with_cpu_default(*settings, **files):
    partitions = "PartitionName=gpu Nodes=n2 Default=NO", "PartitionName=cpu Nodes=n1 Default=YES MaxTime=10"
    lines, cards = with_cards([], ["a100"] * 4, *partitions, *settings)
    return lines, cards | files


SITES = {
    "private data": site("PrivateData=nodes,jobs,partitions,usage,users,accounts"),
    "CPU default": with_cpu_default(),
    "CPU default, private nodes": with_cpu_default("PrivateData=nodes"),
    "features": with_cards([""] * 4, [""] * 4, "NodeName=n1 Features=ib,k80", "NodeName=n2 Features=ib,v100"),
    "no GRES": site(
        "GresTypes=", "AccountingStorageTRES=", "NodeName=DEFAULT Gres=", "NodeName=n2 Features=a100", gres=[]
    ),
    "MIG": with_cards([SLICE] * 4, [H100] * 2),
    "shards": site(
        "GresTypes=gpu,shard",
        "NodeName=DEFAULT Gres=gpu:a100:2,shard:8",
        gres=["Name=gpu Type=a100 File={dev}/nvidia[0-1]", "Name=shard Count=8"],
    ),
    "plug-in": with_cpu_default("PartitionName=more Nodes=n2", plugin=ROUTING),
    "two clusters": site(other=[]),
    "cgroups": site("TaskPlugin=task/cgroup", "ProctrackType=proctrack/cgroup"),
}


@pytest.fixture(scope="module", params=lab.SLURM_RELEASES)
def slurm(request):
    with lab.slurm(request.param) as running:
        yield running


@pytest.fixture
def at(make_driver, slurm, standin):
    """Makes the lab that site, and returns a user of it who has four cards on each node."""

    def become(described, settings=""):
        lines, files = SITES[described] if isinstance(described, str) else described
        slurm.restart(*lines, **files)
        standin.resize(4)
        gpuce = make_driver(standin.environ, slurm.user)
        gpuce.configure(SETTINGS + settings)
        return gpuce

    return become


def asked(gpuce, *request, env=None):
    """What Slurm has recorded of such a job."""
    job = gpuce.submit(*ON, "--native=--hold", *request, "--", "true", env=env)
    shown = gpuce.execute("scontrol", "--oneliner", "show", "job", gpuce.show(job)["native_id"]).stdout
    fields = dict(re.findall(r"(\w+)=(\S*)", shown))
    return fields | {"gres": re.sub("gres[:/]", "", fields.get("TresPerNode", ""))}


def refusal(gpuce, *request, **options):
    return gpuce.refusal("submit", *ON, *request, "--", "true", **options)


def cards_of(gpuce, *request):
    job = gpuce.submit(*ON, *request, "--", "printenv", "GPUCE_GPU_UUIDS")
    return gpuce.output(job).strip().split(",")


@pytest.mark.parametrize("name", SITES)
def test_a_job_of_two_gpus_runs_with_no_settings_or_is_told_the_one_to_add(at, standin, name):
    gpuce = at(name)
    gpuce.configure("")
    if name == "no GRES":
        table, setting = re.search(r"add under (\[.*\]): (.*)", refusal(gpuce, "--gpus", 2)).groups()
        gpuce.configure(f"{table}\n{setting}\n")
    cards = cards_of(gpuce, "--gpus", 2)
    assert len(set(cards) & set(standin.uuids)) == 2
    assert "fault" not in gpuce("doctor", *ON).stdout


def test_where_nodes_are_private_slurm_judges_the_request(at):
    gpuce = at("private data")
    assert asked(gpuce, "--gpu-model", "a100", "--time", "1h")["gres"] == "gpu:a100:1"
    assert asked(gpuce, "--gpu-model", "ampere")["Features"] == "ampere"
    assert "configuration is not available" in refusal(gpuce, "--gpus", 5)
    assert "gpu_memory" in refusal(gpuce, "--gpu-mem", "30G")
    assert "does not let you list" in gpuce("gpus", *ON, status=None).stderr


def test_the_types_of_private_nodes_come_from_their_partitions_totals(at):
    gpuce = at(
        with_cards(
            [SLICE] * 4, [H100] * 2, "PrivateData=nodes", f"AccountingStorageTRES=gres/gpu,gres/gpu:{H100}"
        )
    )
    assert asked(gpuce, "--gpu-model", "h100")["gres"] == f"gpu:{H100}:1"


def test_a_site_that_forbids_scontrol_takes_jobs_all_the_same(at):
    gpuce = at(site())
    gpuce.write("scontrol", "#!/bin/sh\necho 'scontrol is for staff' >&2; exit 1\n", 0o755)
    gpuce.environ["PATH"] = f"{gpuce.folder}:/usr/bin:/bin"
    assert len(cards_of(gpuce, "--gpus", 2, "--time", "1h")) == 2


def test_without_gres_jobs_get_whole_nodes_and_models_are_features(at):
    gpuce = at("no GRES", 'gres = ""')
    job = asked(gpuce, "--gpus", 2, "--gpu-model", "A100")
    assert (job["gres"], job["OverSubscribe"], job["Features"]) == ("", "NO", "a100")
    assert asked(gpuce, "--gpus", 0)["OverSubscribe"] == "OK"


def test_the_one_partition_that_fits_is_used_and_several_are_listed(at, slurm):
    closed = (
        "hidden Hidden=YES",
        "staff AllowGroups=root",
        "paid AllowAccounts=rich",
        "vip AllowQos=high",
        "off State=DOWN",
    )
    gpuce = at(with_cpu_default(*(f"PartitionName={one} Nodes=n2" for one in closed)))
    assert asked(gpuce, "--gpus", 2)["Partition"] == "gpu"
    assert asked(gpuce, "--gpus", 0)["Partition"] == "cpu"
    assert "the partition cpu has 1 node with no GPU" in refusal(gpuce, "--queue", "cpu")

    slurm.admin("scontrol", "create", "PartitionName=long", "Nodes=n2")
    gpuce("daemon", "stop")
    assert asked(gpuce, "--time", "3d")["Partition"] == "long"
    said = refusal(gpuce, "--gpus", 2)
    assert "gpu, long can" in said
    table, setting = re.search(r"under (\[.*\]): (.*)", said).groups()
    gpuce.configure(f"{table}\n{setting}\n")
    assert asked(gpuce, "--gpus", 2)["Partition"] == tomllib.loads(setting)["queue"]


def test_a_reservation_brings_its_partition(at, slurm):
    gpuce = at(with_cpu_default("PartitionName=class Nodes=n2 ReqResv=YES"))
    when = "StartTime=now", "Duration=60", "Users=alice", "Nodes=n2"
    slurm.admin("scontrol", "create", "ReservationName=course", "PartitionName=class", *when)
    assert asked(gpuce, "--gpu-model", "a100", "--native=--reservation=course")["Partition"] == "class"
    assert asked(gpuce, env={"SBATCH_RESERVATION": "course"})["Partition"] == "class"


def test_a_time_beyond_the_partitions_is_refused_unless_the_jobs_own_words_may_lift_it(at):
    gpuce = at(site())
    gpuce.write("plain.sh", "#!/bin/sh\n", 0o755)
    assert "at most 1d" in gpuce.refusal("submit", *ON, "--time", "2d", "plain.sh")
    assert "waits for ever" in gpuce("submit", *ON, "--time", "2d", "--qos", "normal", "plain.sh").stderr


@pytest.mark.parametrize("closed", ["Hidden=YES", "AllowGroups=root", "AllowAccounts=rich"])
def test_a_type_comes_from_where_the_job_may_go(at, closed):
    partitions = (
        "PartitionName=gpu Nodes=n2",
        f"PartitionName=owned Nodes=n1 {closed}",
        "PartitionName=all Nodes=n1,n2 Hidden=YES",
    )
    gpuce = at(with_cards(["a100"] * 4, ["a100_80gb"] * 2, *partitions, "NodeName=n2 Features=big"))
    model = "--gpu-model", "a100"
    assert asked(gpuce, *model)["gres"] == "gpu:a100_80gb:1"
    assert asked(gpuce, *model, env={"SBATCH_PARTITION": "all"})["gres"] == "gpu:a100:1"
    assert asked(gpuce, *model, "--native=-pall")["gres"] == "gpu:a100:1"
    assert asked(gpuce, *model, "--queue", "all", "--constraint", "big")["gres"] == "gpu:a100_80gb:1"


def test_a_model_means_a_whole_card(at):
    gpuce = at("MIG")
    assert asked(gpuce)["gres"] == asked(gpuce, "--gpu-model", "h100")["gres"] == f"gpu:{H100}:1"
    assert asked(gpuce, "--gpu-mem", "8G", "--gpus", 2)["gres"] == f"gpu:{H100}:2"
    assert asked(gpuce, "--gpu-model", "1g.10gb")["gres"] == f"gpu:{SLICE}:1"
    assert "needs 3 GPUs" in refusal(gpuce, "--gpus", 3)


def test_a_model_that_is_a_feature_becomes_a_constraint(at):
    gpuce = at("features", 'gpu_memory = { v100 = "32G", k80 = "12G" }')
    job = gpuce.submit(*ON, "--gpu-model", "V100", "--", "printenv", "SLURMD_NODENAME")
    assert gpuce.output(job) == "n2\n"
    assert asked(gpuce, "--gpu-mem", "20G")["Features"] == "v100"
    assert asked(gpuce, "--gpu-model", "v100", "--native=--constraint=ib|k80")["Features"] == "(ib|k80)&v100"
    assert asked(gpuce, "--gpu-model", "v100", env={"SBATCH_CONSTRAINT": "ib"})["Features"] == "ib&v100"
    assert "needs 1 h100 GPU" in refusal(gpuce, "--gpu-model", "h100")
    assert re.search("one of its features: .*k80.*v100", refusal(gpuce, "--gpu-model", "h100"))


def test_jobs_share_a_card_by_its_shards(at):
    gpuce = at("shards", 'gpu_memory = { a100 = "40G" }\ndevice_wait = "1s"')
    part = "--share", "--gpu-mem", "15G", "--native=--nodelist=n1"
    assert asked(gpuce, *part)["gres"] == "shard:2"
    jobs = [gpuce.submit(*ON, *part, "--", "sh", "-c", UNTIL_GO) for _ in range(4)]
    for job in jobs:
        eventually(lambda job=job: gpuce("logs", job).stdout, "each job's start")
    states = [(card["node"], card["state"]) for card in gpuce.json("gpus", *ON)]
    assert states == [("n1", "allocated")] * 2 + [("n2", "free")] * 2
    gpuce.write("go", "")
    assert [gpuce.output(job) for job in jobs] == ["up\n"] * 4
    assert "shows none" in refusal(at(site()), "--share", "--gpu-mem", "15G")


def test_a_plugin_routes_warns_and_refuses(at):
    gpuce = at("plug-in")
    assert asked(gpuce, "--gpu-model", "a100", "--time", "2h")["Partition"] == "gpu"
    assert "nearly spent" in gpuce("submit", *ON, "--account", "low", "--", "true").stderr
    before = gpuce.json("ls", "--all")
    for request in ["--gpus", 0], ["--gpus", 1]:
        said = refusal(gpuce, "--account", "closed", *request)
        assert (
            "temporarily closed" in said and said.count("Ask the help desk.") == 40 and "Thank you." in said
        )
    assert len(gpuce.json("ls", "--all")) == len(before)
    assert "waits for ever" in gpuce("submit", *ON, "--time", "2d", "--", "true").stderr


def test_a_job_on_another_cluster_is_followed_and_controlled_there(at):
    gpuce = at("two clusters")
    bystander = gpuce.execute("sbatch", "--parsable", "--hold", "--wrap=true").stdout.strip()
    step = "srun", "sh", "-c", "echo $SLURM_CLUSTER_NAME $SLURMD_NODENAME"
    gpuce.write("job.sbatch", f"#!/bin/sh\n#SBATCH -M other\n#SBATCH --hold\n{shlex.join(step)}\n")
    cancelled = gpuce.submit(*ON, "--native=--hold", "--", *step, env={"SBATCH_CLUSTERS": "other"})
    assert gpuce.reach(cancelled, "held")["native_id"] == f"{bystander};other"
    both = {"SBATCH_CLUSTERS": "test", "SLURM_CLUSTERS": "other"}
    assert gpuce.execute("sbatch", "--parsable", "--wrap=true", env=both).stdout.endswith(";other\n")
    assert "--clusters=other" in gpuce("submit", *ON, "--dry-run", "--", "true", env=both).stdout
    swept = gpuce.sweep(
        *ON, "--native=-Mother", "--native=--hold", "--param", "n=1..2", "--env=N={n}", "--", *step
    )
    jobs = *swept, gpuce.submit(*ON, "job.sbatch")
    gpuce.reach(jobs[-1], "held")
    gpuce("release", *jobs)
    assert [gpuce.output(job) for job in jobs] == ["other m1\n"] * 3
    gpuce("cancel", cancelled)
    assert gpuce.finish(cancelled)["state"] == "cancelled"
    eventually(lambda: not gpuce.execute("squeue", "-hMother", "-o%i").stdout.replace("CLUSTER: other\n", ""))
    assert gpuce.execute("squeue", "-h", "-o%i").stdout.strip() == bystander


def test_a_cluster_that_gives_no_listing_gets_no_control_and_hides_no_others_jobs(at):
    gpuce = at("two clusters")
    down = f'case "$*" in *=other*) [ -e {gpuce.folder}/up ] || {{ echo "it is down" >&2; exit 1; }} ;; esac'
    gpuce.write("squeue", f'#!/bin/sh\n{down}\nexec /usr/bin/squeue "$@"\n', 0o755)
    gpuce.environ["PATH"] = f"{gpuce.folder}:/usr/bin:/bin"
    there, here = (
        gpuce.submit(*ON, "--native=--hold", *more, "--", "true") for more in (["--native=-Mother"], [])
    )
    gpuce.reach(here, "held")
    eventually(lambda: gpuce.show(there)["stale"])
    gpuce("cancel", here, there)
    assert gpuce.finish(here)["state"] == "cancelled"
    assert "JobHeldUser" in gpuce.execute("/usr/bin/squeue", "-Mother", "-o%r").stdout
    gpuce.write("up", "")
    assert gpuce.finish(there)["state"] == "cancelled"


def test_a_job_that_another_cluster_took_without_an_answer_is_found_there(at):
    gpuce = at("two clusters")
    gpuce.write("sbatch", '#!/bin/sh\n/usr/bin/sbatch "$@" >/dev/null; kill -9 $$\n', 0o755)
    gpuce.environ |= {"PATH": f"{gpuce.folder}:/usr/bin:/bin", "SBATCH_CLUSTERS": "other"}
    job = gpuce.submit(*ON, "--native=--hold", "--", "true")
    assert gpuce.reach(job, "held")["native_id"].endswith("0000;other")
    assert {card["node"] for card in gpuce.json("gpus", *ON)} == {"m1"}
    failed = gpuce("submit", *ON, "--native=--clusters=nowhere", "--", "true", status=None)
    assert failed.returncode and "nowhere" in failed.stderr and len(gpuce.json("ls", "--all")) == 1


def test_under_cgroups_each_job_has_the_cards_that_it_may_open(at, slurm, standin):
    gpuce = at("cgroups", 'device_wait = "1s"')
    for index in range(4):
        standin.set(index, device=slurm.folder / f"dev/n1/nvidia{index}", minor=index)
    script = "echo $GPUCE_GPU_UUIDS; until [ -e go ]; do sleep 0.1; done"
    jobs = [gpuce.submit(*ON, "--native=-wn1", "--gpus", n, "--", "sh", "-c", script) for n in (1, 1, 2)]
    seen = [eventually(lambda job=job: gpuce("logs", job).stdout, "each job's start") for job in jobs]
    assert sorted(",".join(map(str.strip, seen)).split(",")) == sorted(standin.uuids)
    gpuce.write("go", "")
    assert {gpuce.finish(job)["state"] for job in jobs} == {"succeeded"}


def test_what_a_login_exports_is_kept_and_what_an_outer_job_set_is_not(at):
    gpuce = at(site())
    login = {"SLURM_MPI_TYPE": "pmi2", "SRUN_CPUS_PER_TASK": "3", "SLURM_NNODES": "9"}
    show = *ON, "--", "sh", "-c", "echo $SLURM_MPI_TYPE $SLURM_NNODES $SRUN_CPUS_PER_TASK"
    assert gpuce.output(gpuce.submit(*show, env=login)) == "pmi2 1 3\n"
    flags = {"SBATCH_GRES_FLAGS": "enforce-binding", "SBATCH_GRES": "gpu:4"}
    job = asked(gpuce, env=flags)
    assert (job.get("GresEnforceBind"), job["gres"]) == ("Yes", "gpu:1")
    # Inside a job, gpuce has a daemon of that job's own.
    gpuce("daemon", "stop")
    gpuce.environ |= login | {"SLURM_JOB_ID": "7"}
    assert gpuce.output(gpuce.submit(*show)) == "pmi2 1\n"


def test_native_words_ask_for_gpus_nodes_and_tasks_as_they_would_of_sbatch(at):
    gpuce = at(site("GresTypes=gpu,tmp", "NodeName=DEFAULT Gres=gpu:k20m:2,gpu:a100:2,tmp:100"))
    assert asked(gpuce, "--gpus", 2, "--native=--gres=tmp:10")["gres"] == "tmp:10,gpu:2"
    assert asked(gpuce, env={"SBATCH_GRES": "tmp:5"})["gres"] == "tmp:5,gpu:1"
    assert asked(gpuce, "--native=--gpus-per-node=a100:2")["gres"] == "gpu:a100:2"
    job = asked(gpuce, "--gpus", 8, "--cpus", 8, "--native=--gpus=8", "--native=-N2", "--native=-n16")
    assert (job["gres"], job["NumCPUs"]) == ("", "16")


def test_a_prolog_that_fails_is_a_node_failure_and_is_retried(at, slurm):
    (prolog := slurm.folder / "prolog").write_text('#!/bin/sh\n[ "$SLURMD_NODENAME" != n1 ]\n')
    prolog.chmod(0o755)
    gpuce = at(site(f"Prolog={prolog}", "NodeName=n2 Weight=9"))
    shown = gpuce.finish(gpuce.submit(*ON, "--retries", 2, "--", "true"))
    assert (shown["state"], shown["attempts"]) == ("succeeded", 2)
    slurm.admin("scontrol", "update", "NodeName=n1", "State=resume")
    assert gpuce.finish(gpuce.submit(*ON, "--native=-wn1", "--", "true"))["reason_code"] == "node_failure"


def test_a_job_that_its_owner_cancels_during_the_prolog_is_not_retried(at, slurm, folder):
    (prolog := slurm.folder / "prolog").write_text(
        f"#!/bin/sh\ntouch {folder}/in; until [ -e {folder}/out ]; do sleep 0.1; done\n"
    )
    prolog.chmod(0o755)
    gpuce = at(site(f"Prolog={prolog}", "PrologFlags=Alloc"))
    job = gpuce.submit(*ON, "--retries", 2, "--", "true")
    eventually((folder / "in").exists)
    gpuce.execute("scancel", gpuce.show(job)["native_id"])
    (folder / "out").touch()
    shown = gpuce.finish(job)
    assert shown["state"] == "cancelled" and shown["attempts"] <= 1


def test_a_sweep_beyond_max_array_tasks_becomes_several_arrays(at):
    gpuce = at(site("SchedulerParameters=max_array_tasks=10"))
    jobs = gpuce.sweep(*ON, "--native=--hold", "--param", "n=1..11", "--", "echo", "{n}")
    gpuce.reach(jobs[-1], "held")
    assert len({job["native_id"].partition("_")[0] for job in gpuce.json("ls")}) == 2


def test_cloud_nodes_that_are_powered_down_take_jobs(at):
    cloud = "NodeName=c[1-2] State=CLOUD Gres=gpu:h100:2", "PartitionName=cloud Nodes=c[1-2]"
    gpuce = at(site(*cloud, "ResumeProgram=/bin/true", "SuspendProgram=/bin/true", "SuspendTime=600"))
    assert asked(gpuce, "--queue", "cloud", "--gpus", 2)["Partition"] == "cloud"
    job = asked(gpuce, "--gpu-model", "h100")
    assert (job["Partition"], job["gres"]) == ("cloud", "gpu:h100:1")


def test_no_jobs_name_comment_or_command_spoils_the_listing(at):
    gpuce = at(site())
    job = gpuce.submit(*ON, "--", "sh", "-c", UNTIL_GO)
    native_id = gpuce.reach(job, "running")["native_id"]
    row = f"x|y\n{native_id}|FAILED|n1|1|2|256|cpu=1|N/A|N/A|N/A|N/A|1|1|*|5:00|None|name|script\n"
    gpuce.write("script", "#!/bin/sh\n")
    # Their commands add up to more than gpuce reads of a listing.
    others = "--hold", "--array=1-1000", f"--job-name={row}", f"--comment={row}"
    for _ in range(3):
        gpuce.execute("sbatch", *others, gpuce.folder / "script", row + "x" * 100_000)
    # The end of another job takes a listing.
    assert gpuce.output(gpuce.submit(*ON, "--", "true")) == ""
    shown = gpuce.show(job)
    assert (shown["state"], shown["stale"]) == ("running", False)
    gpuce.write("go", "")
    assert gpuce.output(job) == "up\n"


def test_a_renamed_job_is_still_controlled_and_another_under_its_id_is_not(at, slurm):
    gpuce = at(site("FirstJobId=7000"))
    lost, renamed = (gpuce.submit(*ON, "--native=--hold", "--", "echo", "ran") for _ in range(2))
    gpuce.execute("scontrol", "update", f"JobId={gpuce.show(renamed)['native_id']}", "JobName=mine now")
    gpuce("release", renamed)
    assert gpuce.output(renamed) == "ran\n"

    native_id = gpuce.show(lost)["native_id"]
    gpuce("daemon", "stop")
    slurm.restart(f"FirstJobId={native_id}")
    assert gpuce.execute("sbatch", "--parsable", "--hold", "--wrap=true").stdout.strip() == native_id
    assert gpuce("release", lost, status=None).returncode
    gpuce("cancel", lost)
    assert gpuce.finish(lost)["state"] == "cancelled"
    assert gpuce.execute("squeue", "-h", "-o%i %r").stdout == f"{native_id} JobHeldUser\n"
