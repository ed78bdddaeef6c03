"""Against the real HTCondor: one partitionable slot with four simulated V100s."""

import contextlib
import json
import sys
import time

import pytest

from gpuce.testing.contract import SchedulerContract
from gpuce.testing.driver import eventually
from tests.support import lab
from tests.support.refusals import FINAL_REFUSAL, assert_is_whole
from tests.targets.owned import (
    alice_of,
    assert_a_job_is_its_owners,
    end,
    figures,
    forge_receipt,
    outlast_a_poll,
    site_on,
    start_gated,
)

pytestmark = pytest.mark.lab

SETTINGS = '[targets.htcondor]\npoll_interval = "1s"\n'
UUIDS = [f"GPU-{start}223334-4445-5667-899a-abbccddeeff0" for start in ("a0", "b1", "c2", "d3")]


@pytest.fixture(scope="module")
def pool():
    with lab.running("htcondor") as running:
        yield running


@pytest.fixture
def gpuce(make_driver, pool):
    driver = make_driver(prefix=pool.user)
    driver.configure(SETTINGS)
    return driver


def attribute(gpuce, program, job, name):
    return gpuce.execute(program, gpuce.show(job)["native_id"], "-af:r", name).stdout.strip()


def evict(gpuce, program, native_id):
    """With no daemon to see it, so that only HTCondor can keep the job from starting again."""
    gpuce("daemon", "stop")
    gpuce.execute(program, native_id)
    evicted = "condor_q", native_id, "-af", "JobStatus != 2 && isUndefined(RemoteHost)"
    eventually(lambda: gpuce.execute(*evicted).stdout == "true\n", "the eviction")


def overtake(gpuce):
    """Once a later job has run, those before it have had their chance."""
    gpuce.write("later", "executable = /bin/true\nlog = later.log\nqueue\n")
    gpuce.execute("sh", "-c", "condor_submit later && condor_wait later.log")


class Contract(SchedulerContract):
    target = "htcondor"
    model, gpu_mem = "v100", "16G"
    verbs = frozenset({"cancel", "hold", "release", "suspend", "resume"})
    submit_command, status_command = ("condor_submit", "*"), ("condor_q", "*")
    refused = ["--native=universe=nosuch"], "'nosuch' universe"

    def cancel_outside(self, gpuce, native_id):
        gpuce.execute("condor_rm", native_id)

    @pytest.mark.parametrize(("command", "words"), [("hold", "via condor_hold"), ("vacate_job", "evicted")])
    def test_a_job_that_is_evicted_is_preempted_and_never_starts_again(self, gpuce, command, words):
        job = self.start(gpuce)
        evict(gpuce, f"condor_{command}", gpuce.show(job)["native_id"])
        overtake(gpuce)
        shown = gpuce.finish(job)
        assert shown["reason_code"] == "preempted" and words in shown["reason"], shown
        assert eventually(lambda: attribute(gpuce, "condor_history", job, "NumJobStarts")) == "1"
        assert gpuce("logs", job).stdout == "up\n"


class TestSharedFolder(Contract):
    pass


class TestFileTransfer(Contract):
    """The shepherd runs in a mount namespace in which the state folder is hidden."""

    shared_folder = False
    # These do not depend on how files travel.
    test_dry_run_and_doctor_start_nothing = None
    test_a_request_is_met_or_refused_at_once = None
    test_a_waiting_job_has_a_reason_and_can_be_held_and_cancelled = None
    test_a_status_that_fails_or_is_garbled_makes_the_state_stale = None
    test_a_submit_command_that_outlives_its_daemon_is_waited_for = None
    test_suspending_works_or_is_refused = None

    @pytest.fixture
    def gpuce(self, gpuce):
        hide = f"""unshare -rm sh -c 'mount -t tmpfs none {gpuce.folder} && exec python3 "$@"' -"""
        gpuce.configure(f"{SETTINGS}shared_folder = false\npython = {json.dumps(hide)}")
        return gpuce

    def test_the_job_sees_only_what_travelled(self, gpuce):
        data = gpuce.write("data.txt", "payload\n")
        gpuce.write("result.txt", "from an earlier run\n", 0o666)
        script = (
            f'ls {gpuce.folder}; cat data.txt; grep -rl "s3cret$NAMED" .; [ $PWD = $_CONDOR_SCRATCH_DIR ]'
        )
        inputs = f"--native=transfer_input_files=$(transfer_input_files), {data}"
        options = inputs, "--env", "NAMED=2", "--stdout", "result.txt", "--gpus", 1
        job = self.submit(gpuce, *options, "--", "sh", "-c", script, env={"EXPORTED": "s3cret2"})
        assert gpuce.output(job) == (gpuce.folder / "result.txt").read_text() == "payload\n"
        dry_run = "submit", "--on", "htcondor", "--dry-run", "--cwd", "/usr", "--", "true"
        assert "scratch folder, not in /usr" in gpuce(*dry_run).stderr

    def test_the_receipt_arrives_where_the_pool_keeps_no_history(self, gpuce):
        environ = self.wrap(gpuce, ("condor_history", "*"), "exit 1")
        assert gpuce.output(self.submit(gpuce, "--", "echo", "ran", env=environ)) == "ran\n"

    def test_a_start_that_htcondor_failed_to_count_is_not_repeated(self, gpuce):
        job = self.start(gpuce)
        native_id = gpuce.show(job)["native_id"]
        evict(gpuce, "condor_hold", native_id)
        gpuce.execute("sh", "-c", f"condor_qedit {native_id} NumJobStarts 0 && condor_release {native_id}")
        overtake(gpuce)
        assert gpuce.finish(job)["reason_code"] == "preempted"
        assert eventually(lambda: attribute(gpuce, "condor_history", job, "NumShadowStarts")) == "1"

    def test_a_node_without_python_is_named(self, gpuce):
        gpuce.configure(SETTINGS + 'shared_folder = false\npython = "python2.5"')
        shown = gpuce.finish(self.submit(gpuce, "--", "true"))
        assert shown["reason_code"] == "not_started" and "python2.5" in shown["reason"]


def test_the_request_reaches_htcondor_and_its_variables_the_job(gpuce):
    gpuce.environ |= {"_CONDOR_SLOT": "outer", "_CONDOR_AssignedGPUs": "GPU-ffffffff", "SECRET": "s3cret"}
    request = ["--gpus", 2, "--gpu-model", "v100", "--gpu-mem", "16G", "--cpus", 3, "--mem", "1G"]
    request += ["--priority", 7, "--account", "physics", "--native=+Project=42"]
    request += ["--constraint", 'TARGET.Machine == "head" && Machine != "$(x)"']
    program = "import json, os; print(json.dumps(dict(os.environ)))"
    job = gpuce.submit("--on", "htcondor", *request, "--", sys.executable, "-c", program)
    seen = json.loads(gpuce.output(job))
    assert seen["_CONDOR_SLOT"].startswith("slot1_") and "no GPU driver" in gpuce.show(job)["warnings"][0]
    assert seen["CUDA_VISIBLE_DEVICES"] == seen["_CONDOR_AssignedGPUs"]
    assert len({*seen["CUDA_VISIBLE_DEVICES"].split(",")} & {uuid[:12] for uuid in UUIDS}) == 2
    query = "condor_history", gpuce.show(job)["native_id"], "-json"
    listing = eventually(lambda: gpuce.execute(*query).stdout)
    (ad,) = json.loads(listing)
    names = "RequestGPUs", "RequestCpus", "RequestMemory", "JobPrio", "AcctGroup", "Project"
    assert [ad[name] for name in names] == [2, 3, 1024, 7, "physics", 42]
    assert 'DeviceName == "Tesla V100-PCIE-16GB" && GlobalMemoryMb >= 15238' in ad["RequireGPUs"]
    assert '"$(x)"' in ad["Requirements"] and "s3cret" not in listing


def test_short_uuids_name_the_cards_and_10000_names_none(gpuce, standin):
    standin.resize(4)
    # In another order than HTCondor's, so that only the UUIDs can lead to the right card.
    for index, uuid in enumerate(reversed(UUIDS)):
        standin.set(index, uuid=uuid)
    gpuce.environ |= standin.environ
    script = 'echo "$_CONDOR_AssignedGPUs [$CUDA_VISIBLE_DEVICES]"'
    # HTCondor may put a job that needs no GPU in a slot that an earlier job has left, with its GPUs.
    eventually(lambda: all(card["state"] == "free" for card in gpuce.json("gpus", "--on", "htcondor")))
    none = gpuce.submit("--on", "htcondor", "--gpus", 0, "--", "sh", "-c", script)
    assert gpuce.output(none) == "10000 []\n"
    one = gpuce.submit("--on", "htcondor", "--", "sh", "-c", script)
    output = gpuce.output(one)
    (card,) = gpuce.show(one)["gpus"]
    assert output == f"{card['uuid'][:12]} [{standin.uuids.index(card['uuid'])}]\n"


def test_a_sweep_is_one_cluster(gpuce):
    jobs = gpuce.sweep("--on", "htcondor", "--native=hold=true", "--param", "n=1..300", "--", "echo", "{n}")
    last = gpuce.reach(jobs[-1], "held")
    assert last["native_id"] == gpuce.show(jobs[0])["native_id"].removesuffix("0") + "299"
    gpuce("release", jobs[-1])
    assert gpuce.output(jobs[-1]) == "300\n"


def test_what_no_slot_can_match_is_refused(gpuce):
    def refusal(*words):
        return gpuce.refusal("submit", "--on", "htcondor", *words, "--", "true")

    assert "4 x Tesla V100" in refusal("--gpus", 5)
    assert "memory" in refusal("--mem", "9G")
    assert "meets --constraint has no nodes" in refusal("--constraint", 'OpSys == "WINDOWS"')
    assert "ClassAd expression" in refusal("--constraint", "OpSys is like LINUX")
    assert "--queue" in refusal("--queue", "gpu")
    assert gpuce.json("ls", "--all") == []
    assert [card["uuid"] for card in gpuce.json("gpus", "--on", "htcondor")] == UUIDS


@contextlib.contextmanager
def schedd_with(gpuce, pool, **settings):
    path = pool.folder / "condor/condor_config"
    usual = path.read_text()

    def reconfigure(text, mark):
        path.write_text(f"{text}MARK = {mark}\n")
        gpuce.execute("condor_reconfig", "-schedd")
        ask = "condor_config_val", "-schedd", "MARK"
        eventually(lambda: gpuce.execute(*ask, status=None).stdout == f"{mark}\n", "the new settings")

    try:
        reconfigure(usual + "".join(f"{name} = {value}\n" for name, value in settings.items()), "changed")
        yield
    finally:
        reconfigure(usual, "usual")


def requirement(expression, reason):
    return {
        "SUBMIT_REQUIREMENT_NAMES": "Site",
        "SUBMIT_REQUIREMENT_Site": expression,
        "SUBMIT_REQUIREMENT_Site_REASON": json.dumps(reason),
    }


def test_the_pools_domain_decides_whether_files_travel(gpuce):
    words = "--on", "htcondor", "--", "sh", "-c", '[ "$PWD" = "$_CONDOR_SCRATCH_DIR" ] && echo scratch || pwd'
    assert gpuce.output(gpuce.submit(*words)) == f"{gpuce.folder}\n"
    gpuce.environ["_CONDOR_FILESYSTEM_DOMAIN"] = "elsewhere.example.org"
    job = gpuce.submit(*words)
    assert gpuce.output(job) == "scratch\n"
    assert any("does not share this host's files" in warning for warning in gpuce.show(job)["warnings"])
    script = gpuce.write("job.sbatch", "#!/bin/sh\n#SBATCH -J fit\necho $SLURM_JOB_NAME\n")
    assert gpuce.output(gpuce.submit("--on", "htcondor", script)) == "fit\n"
    gpuce.configure(SETTINGS + "shared_folder = true")
    assert "leave out the setting shared_folder" in gpuce.refusal("submit", *words)
    assert "FileSystemDomain" in gpuce("doctor", "--on", "htcondor", status=None).stdout


def test_streaming_is_given_up_where_it_is_refused(gpuce, pool):
    gpuce.configure(SETTINGS + "shared_folder = false")
    with schedd_with(gpuce, pool, **requirement("StreamOut =!= true && StreamErr =!= true", "Not here.")):
        job = gpuce.submit("--on", "htcondor", "--", "sh", "-c", "echo out; echo err >&2")
    assert gpuce.output(job) == "out\n" and gpuce("logs", job).stderr == "err\n"
    assert any("does not stream" in warning for warning in gpuce.show(job)["warnings"])


@pytest.mark.parametrize("shared", ["true", "false"])
def test_a_schedds_refusal_is_final_and_whole(gpuce, pool, shared):
    gpuce.configure(f"{SETTINGS}shared_folder = {shared}")
    with schedd_with(gpuce, pool, **requirement("false", FINAL_REFUSAL)):
        assert_is_whole(gpuce.refusal("submit", "--on", "htcondor", "--", "true"))
    assert gpuce.json("ls", "--all") == []


def test_a_schedds_warning_reaches_the_user(gpuce, pool):
    warning = requirement("false", "Your grant ends in May.") | {"SUBMIT_REQUIREMENT_Site_IS_WARNING": "true"}
    with schedd_with(gpuce, pool, **warning):
        job = gpuce.submit("--on", "htcondor", "--", "true")
    assert any("Your grant ends in May." in warning for warning in gpuce.finish(job)["warnings"])


def test_a_sweep_waits_for_the_schedds_limit_on_jobs(gpuce, pool):
    with schedd_with(gpuce, pool, MAX_JOBS_PER_OWNER=2):
        jobs = gpuce.sweep("--on", "htcondor", "--param", "n=1..3", "--", "echo", "{n}")
        assert [gpuce.output(job) for job in jobs] == ["1\n", "2\n", "3\n"]
    assert len({gpuce.show(job)["native_id"].partition(".")[0] for job in jobs}) > 1


def test_another_job_under_the_same_id_is_left_alone_and_its_name_adds_no_row(gpuce):
    gpuce.configure(SETTINGS + 'patience = "1s"')
    jobs = [gpuce.submit("--on", "htcondor", "--native=hold=true", "--", "echo", "ran") for _ in range(2)]
    stranger, ours = (gpuce.reach(job, "held")["native_id"] for job in jobs)
    row = {"ClusterId": int(ours.partition(".")[0]), "ProcId": 0, "JobStatus": 3, "JobBatchName": ""}
    gpuce("daemon", "stop")
    gpuce.execute("condor_qedit", stranger, "JobBatchName", json.dumps('x"\n},\n' + json.dumps(row)[:-2]))
    gpuce.execute("condor_qedit", stranger, "Iwd", '"/usr"')
    gpuce("release", jobs[0], status=None)
    gpuce("cancel", jobs[0], status=None)
    assert gpuce.finish(jobs[0])["state"] == "cancelled"
    gpuce("release", jobs[1])
    assert gpuce.output(jobs[1]) == "ran\n"
    assert gpuce.execute("condor_q", stranger, "-af", "JobStatus").stdout == "5\n"
    gpuce.execute("condor_rm", stranger)


def test_under_the_system_daemon(folder, pool):
    assert_a_job_is_its_owners(folder, pool, "htcondor")


def test_under_the_system_daemon_the_figures_are_the_historys(folder, pool):
    with site_on(folder, pool, "htcondor") as site:
        alice = alice_of(site, pool)
        job = start_gated(alice, "htcondor", "--gpus", 0, "--native=+RequestGPUs=3")
        forge_receipt(alice, job)
        outlast_a_poll(alice, "htcondor")
        native_id = alice.show(job)["native_id"]
        began = int(attribute(alice, "condor_q", job, "JobCurrentStartDate"))
        for name, value in ("RequestGPUs", 0), ("JobCurrentStartDate", began + 100):
            alice.execute("condor_qedit", native_id, name, value, status=None)
        end(alice, job, 3)
        found = figures(alice, job)
        ended = int(eventually(lambda: attribute(alice, "condor_history", job, "CompletionDate")))
        assert found == ("failed", began, ended - began, 3)


def disguise(user, native_id):
    edits = {"JobBatchName": '"renamed"', "Iwd": '"/usr"', "QDate": 2_000_000_000, "GlobalJobId": '"x"'}
    user.execute("condor_qedit", native_id, *(f"{name}={value}" for name, value in edits.items()))


def test_under_the_system_daemon_jobs_disguised_while_it_is_down_are_followed(folder, pool):
    with site_on(folder, pool, "htcondor") as site:
        alice = alice_of(site, pool)
        jobs = [alice.submit("--on", "htcondor", "--native=hold=true", "--", "true") for _ in range(2)]
        held, removed = (alice.reach(job, "held")["native_id"] for job in jobs)
        site.stop()
        disguise(alice, held)
        disguise(alice, removed)
        alice.execute("condor_rm", removed)
        site.start()
        assert "condor_rm" in alice.finish(jobs[1])["reason"]
        site.root("cancel", jobs[0])
        assert alice.finish(jobs[0])["state"] == "cancelled"
        assert alice.execute("condor_q", held, "-af", "JobStatus").stdout == ""


def test_under_the_system_daemon_a_job_under_the_same_id_after_a_cold_start_is_left_alone(folder, pool):
    with site_on(folder, pool, "htcondor", 'patience = "1s"') as site:
        alice = alice_of(site, pool)
        job = alice.submit("--on", "htcondor", "--native=hold=true", "--", "true")
        native_id = alice.reach(job, "held")["native_id"]
        site.stop()
        alice.execute("condor_off", "-fast", "-schedd")
        eventually(lambda: alice.execute("condor_q", status=None).returncode, "the schedd to stop")
        # The queue's age is in whole seconds.
        time.sleep(1)
        alice.execute("sh", "-c", 'rm "$(condor_config_val JOB_QUEUE_LOG)" && condor_on -schedd')
        eventually(lambda: not alice.execute("condor_q", status=None).returncode, "the schedd to start")
        stranger = "executable = /bin/true\nhold = true\nqueue\n"
        while alice.execute("condor_submit", "-terse", input=stranger).stdout.split()[0] != native_id:
            alice.execute("condor_rm", "-all")
        site.start()
        site.root("cancel", job, status=None)
        assert alice.finish(job)["state"] == "cancelled"
        assert alice.execute("condor_q", native_id, "-af", "JobStatus").stdout == "5\n"
        alice.execute("condor_rm", native_id)


def test_a_job_waits_while_the_schedd_is_down(gpuce):
    gpuce.execute("condor_off", "-fast", "-schedd")
    try:
        eventually(lambda: gpuce.execute("condor_q", status=None).returncode, "the schedd to stop")
        job = gpuce.submit("--on", "htcondor", "--", "echo", "ran")
        assert "cannot hand it to htcondor yet" in gpuce.show(job)["reason"]
    finally:
        gpuce.execute("condor_on", "-schedd")
    assert gpuce.output(job) == "ran\n"
