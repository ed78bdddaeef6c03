"""Against the real Son of Grid Engine: one host with the consumable gpu=4, which counts and assigns nothing."""

import contextlib
import json
import re
import sys

import pytest

from gpuce.testing.contract import FOREVER, SchedulerContract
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

SETTINGS = '[targets.gridengine]\npoll_interval = "1s"\n'
ON = "--on", "gridengine"


@pytest.fixture(scope="module")
def cell():
    with lab.running("gridengine") as running:
        yield running


@pytest.fixture
def gpuce(make_driver, cell):
    driver = make_driver(prefix=cell.user)
    driver.configure(SETTINGS)
    return driver


@contextlib.contextmanager
def complexes_edited(cell, edit):
    cell.admin("sh", "-c", f"qconf -sc >before && sed -E '{edit}' before >after && qconf -Mc after")
    try:
        yield
    finally:
        cell.admin("qconf", "-Mc", "before")


def free_gpus(gpuce):
    return [card["state"] for card in gpuce.json("gpus", *ON)].count("free")


def start(gpuce, *options):
    job = gpuce.submit(*ON, *options, "--", *FOREVER)
    eventually(lambda: gpuce("logs", job).stdout, "the job to start")
    return job


class TestGridEngine(SchedulerContract):
    target = "gridengine"
    model, gpu_mem = "a100", "40G"
    verbs = frozenset({"cancel", "hold", "release", "suspend", "resume"})
    submit_command, status_command = ("qsub", "*"), ("qstat", "*")
    refused = ["--constraint", "hopper=1"], 'unknown resource "hopper"'

    def cancel_outside(self, gpuce, native_id):
        gpuce.execute("qdel", native_id)

    def test_an_ending_waits_for_accounting_that_lags(self, gpuce):
        script = 'echo >>"$here/asked"; [ -e "$here/flushed" ] || exit 1; real "$@"'
        gpuce.environ |= self.wrap(gpuce, ("qacct", "*"), script)
        assert gpuce.output(self.submit(gpuce, "--", "echo", "a receipt is enough"))
        assert not (gpuce.folder / "asked").exists()
        job = self.start(gpuce, "--native=-l", "--native=h_rt=600")
        asked = gpuce.write("asked", "", 0o666)
        self.cancel_outside(gpuce, gpuce.show(job)["native_id"])
        eventually(lambda: len(asked.read_text()) >= 2, "accounting to be asked twice")
        assert (gpuce.show(job)["state"], gpuce.show(job)["stale"]) == ("running", True)
        gpuce.write("flushed", "")
        assert gpuce.finish(job)["state"] == "cancelled"


def test_where_it_only_counts_the_shepherd_picks_idle_cards_and_shares_none(gpuce, standin):
    standin.resize(5)
    standin.occupy(0)
    gpuce.environ |= standin.environ
    script = "echo $CUDA_VISIBLE_DEVICES; exec sleep 900"
    jobs = gpuce.sweep(*ON, "--param", "n=1..4", "--", "sh", "-c", script, "{n}")
    masks = [eventually(lambda job=job: gpuce("logs", job).stdout) for job in jobs]
    assert sorted(masks) == ["1\n", "2\n", "3\n", "4\n"]
    waiting = gpuce.submit(*ON, "--", "true")
    eventually(lambda: "offers only hc:gpu=0" in gpuce.json("why", waiting)["reason"], "its own reason")


def test_an_rsmap_grant_is_kept_to(gpuce, standin):
    """The lab's Grid Engine has no RSMAP, so a set-up line stands in for it."""
    gpuce.configure(SETTINGS + """setup = ["export SGE_HGR_gpu='gpu3 gpu5'"]""")
    words = *ON, "--gpus", 2, "--", "printenv", "CUDA_VISIBLE_DEVICES"
    job = gpuce.submit(*words, env=standin.environ)
    assert gpuce.output(job) == "3,5\n"
    assert [card["uuid"] for card in gpuce.show(job)["gpus"]] == [standin.uuids[3], standin.uuids[5]]
    assert gpuce.output(gpuce.submit(*words)) == "3,5\n"


@pytest.mark.parametrize(("consumable", "asked"), [("YES", "gpu=0.333333"), ("JOB", "gpu=1")])
def test_cpus_do_not_multiply_the_gpus(gpuce, cell, consumable, asked):
    eventually(lambda: free_gpus(gpuce) == 4)
    with complexes_edited(cell, rf"s/^(gpu .* YES +)YES/\1{consumable}/"):
        job = start(gpuce, "--cpus", 3)
        assert free_gpus(gpuce) == 3
        details = gpuce.execute("qstat", "-j", gpuce.show(job)["native_id"]).stdout
        assert f" {asked}\n" in details and "smp range: 3" in details
        gpuce("cancel", job)
        gpuce.finish(job)


def test_a_sites_own_names_are_settings(gpuce, cell):
    with complexes_edited(cell, r"$a cards cards INT <= YES JOB 0 0\nchip chip RESTRING == YES NO NONE 0"):
        cell.admin("qconf", "-aattr", "exechost", "complex_values", "cards=2,chip=h100", "head")
        try:
            gpuce.configure(SETTINGS + 'gpu_complex = "cards"\nmodel_complex = "chip"')
            job = start(gpuce, "--gpu-model", "H100")
            cards = [(card["model"], card["state"]) for card in gpuce.json("gpus", *ON)]
            assert cards == [("h100", "allocated"), ("h100", "free")]
            gpuce("cancel", job)
            gpuce.finish(job)
        finally:
            cell.admin("qconf", "-dattr", "exechost", "complex_values", "cards=2,chip=h100", "head")


def test_the_request_reaches_grid_engine_and_its_variables_the_job(gpuce):
    gpuce.environ |= {"JOB_ID": "999", "SGE_HGR_gpu": "7", "PERL5LIB": "mine", "SECRET": "s3cret"}
    request = ["--gpus", 2, "--cpus", 2, "--mem", "1G", "--time", "1h", "--priority=-5"]
    request += ["--queue", "gpu.q", "--account", "physics", "--constraint", "hostname=head"]
    program = "import json, os; print(json.dumps([dict(os.environ), os.popen('qstat -j $JOB_ID').read()]))"
    job = gpuce.submit(*ON, *request, "--", sys.executable, "-c", program)
    seen, details = json.loads(gpuce.output(job))
    assert seen["JOB_ID"] == gpuce.show(job)["native_id"] and "SGE_HGR_gpu" not in seen
    assert (seen["NSLOTS"], seen["QUEUE"], seen["PERL5LIB"]) == ("2", "gpu.q", "mine")
    assert seen["SGE_O_WORKDIR"] == str(gpuce.folder)
    for words in "gpu=1,", "h_rss=512M", "h_rt=3640", "hostname=head", "physics", " -5\n":
        assert words in details
    assert "s3cret" not in details


def test_a_sweep_is_one_array_whose_tasks_are_controlled_singly(gpuce):
    jobs = gpuce.sweep(*ON, "--native=-h", "--param", "n=1..300", "--", "echo", "{n}")
    last = gpuce.reach(jobs[-1], "held")
    assert last["native_id"] == gpuce.show(jobs[0])["native_id"].removesuffix("1") + "300"
    gpuce("cancel", jobs[1])
    gpuce("release", jobs[-1])
    assert gpuce.output(jobs[-1]) == "300\n"
    assert [gpuce.finish(jobs[1])["state"], gpuce.show(jobs[2])["state"]] == ["cancelled", "held"]


def test_a_job_in_the_error_state_fails_with_its_reason_and_is_cleared_away(gpuce):
    job = gpuce.submit(*ON, "--native=-i", "--native=/no/such/input", "--", "true")
    shown = gpuce.finish(job)
    assert shown["reason_code"] == "not_started" and "/no/such/input" in shown["reason"], shown
    eventually(lambda: gpuce.execute("qstat").stdout == "", "the job to be deleted")
    # A script that exits so would be run again, or be put in the error state.
    for status in 99, 100:
        shown = gpuce.finish(gpuce.submit(*ON, "--", "sh", "-c", f"exit {status}"))
        assert (shown["exit_code"], shown["attempts"]) == (status, 1)


def test_a_queues_time_limit_may_be_asked_for_in_full_but_not_exceeded(gpuce, cell):
    cell.admin("qconf", "-mattr", "queue", "h_rt", "5", "gpu.q")
    try:
        assert "no suitable queues" in gpuce.refusal("submit", *ON, "--time", "6s", "--", "true")
        shown = gpuce.finish(gpuce.submit(*ON, "--time", "5s", "--", *FOREVER))
        assert shown["reason_code"] == "timeout" and "no grace" in shown["warnings"][0], shown
        assert "h_rt" in gpuce.finish(gpuce.submit(*ON, "--", *FOREVER))["reason"]
    finally:
        cell.admin("qconf", "-mattr", "queue", "h_rt", "INFINITY", "gpu.q")


def test_a_job_that_an_administrator_reschedules_is_preempted(gpuce, cell):
    job = start(gpuce)
    cell.admin("qmod", "-f", "-rj", gpuce.show(job)["native_id"])
    shown = gpuce.finish(job)
    assert shown["reason_code"] == "preempted", shown
    assert gpuce("logs", job).stdout == "up\n"


def verifier(gpuce, *answers):
    """The options for a job submission verifier that gives these answers."""
    lines = "; ".join(f'echo "{answer}"' for answer in answers)
    cases = f"START) echo STARTED ;; BEGIN) {lines} ;; QUIT) exit ;;"
    script = gpuce.write(
        "jsv", f"#!/bin/sh\nwhile read -r word rest; do case $word in {cases} esac; done\n", 0o755
    )
    return "--native=-jsv", f"--native={script}"


def test_a_verifiers_words_reach_the_user_whole(gpuce):
    refusing = verifier(gpuce, f"RESULT STATE REJECT {FINAL_REFUSAL}")
    assert_is_whole(gpuce.refusal("submit", *ON, *refusing, "--", "true"))
    assert gpuce.json("ls", "--all") == []
    warning = verifier(gpuce, "LOG INFO Your grant ends in May.", "RESULT STATE ACCEPT")
    shown = gpuce.finish(gpuce.submit(*ON, *warning, "--", "true"))
    assert "gridengine says: Your grant ends in May." in shown["warnings"]


def test_a_sweep_waits_for_the_limit_on_a_users_jobs(gpuce, cell):
    def limit(jobs):
        edit = f"/^global:/d; /^#/d; s/^max_u_jobs.*/max_u_jobs {jobs}/"
        cell.admin("sh", "-c", f"qconf -sconf | sed '{edit}' >global && qconf -Mconf global")

    gpuce.configure(SETTINGS + "max_array = 1")
    limit(1)
    try:
        script = "until [ -e go ]; do sleep 0.1; done; echo {n}"
        jobs = gpuce.sweep(*ON, "--param", "n=1..2", "--", "sh", "-c", script)
        eventually(lambda: "allowed per user" in (gpuce.show(jobs[1])["reason"] or ""), "the limit")
        gpuce.write("go", "")
        assert [gpuce.output(job) for job in jobs] == ["1\n", "2\n"]
    finally:
        limit(0)


def stop_master(cell):
    pid = (cell.folder / "spool/qmaster/qmaster.pid").read_text().strip()
    cell.admin("qconf", "-km")
    eventually(lambda: not cell.admin("ls", f"/proc/{pid}/fd", check=False), "the master to stop")


def test_another_job_under_the_same_id_is_left_alone_and_its_name_adds_no_row(gpuce, cell):
    gpuce.configure(SETTINGS + 'patience = "1s"')
    jobs = [gpuce.submit(*ON, "--native=-h", "--", "echo", "ran") for _ in range(2)]
    ours, stranger = (gpuce.reach(job, "held")["native_id"] for job in jobs)
    gpuce("daemon", "stop")
    gpuce.execute("qalter", "-N", "renamed", ours)
    gpuce.execute("qdel", stranger)
    stop_master(cell)
    (cell.folder / "spool/qmaster/jobseqnum").write_text(ours)
    cell.admin("sge_qmaster")
    eventually(lambda: not gpuce.execute("qstat", status=None).returncode, "the master to start")
    assert gpuce.execute("qsub", "-terse", "-h", input="true").stdout.strip() == stranger
    assert gpuce.execute("qalter", "-N", "x\ny", stranger, status=None).returncode
    gpuce.execute("qalter", "-N", f"<job_list><JB_job_number>{ours}<state>Eqw&", stranger)
    gpuce("release", jobs[1], status=None)
    gpuce("cancel", jobs[1], status=None)
    assert gpuce.finish(jobs[1])["state"] == "cancelled"
    gpuce("release", jobs[0])
    assert gpuce.output(jobs[0]) == "ran\n"
    assert "hqw" in gpuce.execute("qstat").stdout
    gpuce.execute("qdel", stranger)


def test_a_site_that_hides_its_configuration_judges_the_request(gpuce):
    for program in "qconf", "qhost":
        environ = TestGridEngine().wrap(gpuce, (program, "*"), "echo denied >&2; exit 1")
    assert (
        gpuce.output(gpuce.submit(*ON, "--gpus", 2, "--cpus", 2, "--", "echo", "ran", env=environ)) == "ran\n"
    )
    assert "no suitable queues" in gpuce.refusal("submit", *ON, "--gpus", 5, "--", "true", env=environ)


def test_under_the_system_daemon(folder, cell):
    assert_a_job_is_its_owners(folder, cell, "gridengine")


def test_under_the_system_daemon_the_figures_are_grid_engines(folder, cell):
    with site_on(folder, cell, "gridengine") as site:
        alice = alice_of(site, cell)
        job = start_gated(alice, "gridengine", "--gpus", 0, "--constraint", "gpu=3")
        forge_receipt(alice, job)
        outlast_a_poll(alice, "gridengine")
        row = rf"(?s)<JB_job_number>{alice.show(job)['native_id']}<.*?<JAT_start_time>(.*?)<"
        dispatched = re.search(row, alice.execute("qstat", "-xml").stdout)[1]
        end(alice, job, 3)
        found = figures(alice, job)
        lines = cell.admin("qacct", "-j", alice.show(job)["native_id"]).splitlines()
        record = dict(line.split(None, 1) for line in lines[1:])
        times = dispatched, record["start_time"], record["end_time"]
        *starts, ended = (int(cell.admin("date", "+%s", "-d", time)) for time in times)
        # The master's start may fall in the second before the node's, and the earlier one counts.
        assert found == ("failed", min(starts), ended - min(starts), 3)


def test_under_the_system_daemon_jobs_renamed_while_it_is_down_are_counted_and_cancelled(folder, cell):
    with site_on(folder, cell, "gridengine") as site:
        alice = alice_of(site, cell)
        short, long = (alice.submit(*ON, "--native=-h", "--", "sleep", seconds) for seconds in (2, 900))
        ids = [alice.reach(job, "held")["native_id"] for job in (short, long)]
        site.stop()
        for native_id in ids:
            alice.execute("qalter", "-N", "renamed", "-v", "A<&\1=<&\1", "-h", "U", native_id)
        eventually(lambda: "renamed" in cell.admin("qacct", "-j", ids[0], check=False), "its record")
        site.start()
        state, _, seconds, gpus = figures(alice, short)
        assert (state, gpus) == ("succeeded", 1) and seconds >= 2
        alice.reach(long, "running")
        alice("suspend", long)
        site.root("cancel", long)
        eventually(lambda: "renamed" not in alice.execute("qstat").stdout)
        assert alice.finish(long)["state"] == "cancelled"


def test_a_job_waits_while_the_master_is_down(gpuce, cell):
    stop = 'touch "$here/asked"; until [ -e "$here/down" ]; do sleep 0.1; done; real "$@"'
    environ = TestGridEngine().wrap(gpuce, ("qsub", "*"), stop)
    with gpuce.start("submit", *ON, "--native=-h", "--", "true", env=environ) as submit:
        eventually((gpuce.folder / "asked").exists, "qsub to be run")
        try:
            stop_master(cell)
            gpuce.write("down", "")
            assert submit.wait() == 0
            (job,) = gpuce.json("ls")
            assert job["state"] == "waiting" and "qmaster" in job["reason"], job
        finally:
            cell.admin("sge_qmaster")
    gpuce.reach(job["id"], "held")
