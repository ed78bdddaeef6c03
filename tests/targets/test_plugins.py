import os
import subprocess
import sys
from pathlib import Path

import pytest

from gpuce.testing.driver import eventually
from tests.support import lab, needs
from tests.support.service import serving

EXAMPLE = Path(__file__).parents[2] / "examples/plugin"


@pytest.fixture
def site_packages(folder):
    """A folder with the example plug-in installed in it."""
    install = [
        "pip",
        "install",
        "--quiet",
        "--no-build-isolation",
        "--no-index",
        "--target",
        folder / "site",
        EXAMPLE,
    ]
    subprocess.run([sys.executable, "-m", *install], check=True)
    return folder / "site"


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_example_passes_the_contract_as_its_author_would_run_it(site_packages, folder):
    """The node's `python3` is 3.9 here, so this is also the contract for the shepherd on its oldest Python."""
    needs.programs("tsp")
    path = f"{lab.oldest_python().parent}:{os.environ['PATH']}"
    command = [sys.executable, "-m", "pytest", "-q", "-c", os.devnull, "-p", "no:cacheprovider"]
    result = subprocess.run(
        [*command, "--basetemp", folder / "t", EXAMPLE / "test_contract.py"],
        env={**os.environ, "PYTHONPATH": str(site_packages), "PATH": path},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-5000:]


def test_doctor_says_which_loaded_and_why_others_did_not(make_driver, site_packages):
    broken = site_packages / "broken-1.dist-info"
    broken.mkdir()
    (broken / "METADATA").write_text("Name: broken\nVersion: 1\n")
    (broken / "entry_points.txt").write_text(
        "[gpuce.schedulers]\nabsent = no_such_module:X\nhalf = gpuce.targets.batch:Scheduler\nslurm = x:Y\n"
    )
    gpuce = make_driver({"PYTHONPATH": str(site_packages)})
    said = [
        (one["status"], one["detail"]) for one in gpuce.json("doctor", status=1) if one["check"] == "plug-in"
    ]
    assert ("ok", "tsp, from gpuce_tsp:TaskSpooler") in said
    faults = " ".join(detail for status, detail in said if status == "fault")
    assert "no_such_module" in faults and "it lacks control" in faults and "of its own" in faults
    assert "did not load" in gpuce.refusal("submit", "--on", "absent", "--", "true")
    assert "did you mean tsp" in gpuce.refusal("submit", "--on", "tps", "--", "true")


def daemon_log(gpuce):
    return Path(gpuce.json("daemon", "status")["log"]).read_text()


UNTIL_MENDED = '(Status("waiting") if is_mended() else {})'
IS_MENDED = """
def is_mended():
    import pathlib
    return pathlib.Path(__file__).with_name("mended").exists()
"""


def mend(gpuce, job):
    """Until a status shows whose a job is, a cancel has to wait."""
    (gpuce.folder.parent / "site/mended").touch()
    eventually(lambda: not gpuce.show(job)["stale"], "the state to be fresh again")


def test_a_state_that_does_not_exist_makes_jobs_stale_and_spares_the_daemon(draft):
    gpuce = draft(UNTIL_MENDED.format('Status("R")'), IS_MENDED)
    job = gpuce.submit("--on", "draft", "--", "true")
    eventually(lambda: "'R'" in daemon_log(gpuce), "the complaint")
    assert "ERROR" not in daemon_log(gpuce)
    assert gpuce.show(job)["stale"]
    mend(gpuce, job)


@pytest.mark.slow
def test_the_log_says_once_where_a_plug_in_raised(draft):
    gpuce = draft(UNTIL_MENDED.format("Status(misspelt)"), IS_MENDED)
    job = gpuce.submit("--on", "draft", "--", "true")
    eventually(lambda: daemon_log(gpuce).count("no status from draft") >= 2, "two polls")
    log = daemon_log(gpuce)
    assert 'draft.py", line' in log and log.count("Traceback") == 1
    mend(gpuce, job)


SLOW_TO_HOLD = """
    verbs, max_array = {"cancel", "hold"}, 10
    def submit(self, shell, batch, handover): return [order["token"] for order in batch.orders]
    def control(self, shell, verb, ids):
        CANCELLED.update(ids if verb == "cancel" else ())
        shell("sh", "-c", 'touch "$0.asked"; until [ -e "$0" ]; do sleep 0.1; done', shell.environ["GATE"])
"""


def test_an_array_leaves_out_the_jobs_that_a_command_is_about_to_hold(draft):
    gpuce = draft(more=SLOW_TO_HOLD)
    gpuce.environ["GATE"] = str(gpuce.folder / "gate")
    handed = gpuce.submit("--on", "draft", "--", "true")
    gpuce("drain", "draft")
    wanted, unwanted = gpuce.sweep("--on", "draft", "--param", "n=1..2", "--", "echo", "{n}")
    with gpuce.start("hold", handed, unwanted) as holding:
        eventually((gpuce.folder / "gate.asked").exists)
        gpuce("undrain", "draft")
        eventually(lambda: gpuce.show(wanted)["native_id"])
        gpuce.write("gate", "")
        holding.communicate()
    assert (holding.returncode, gpuce.show(unwanted)["state"]) == (0, "held")


def test_a_refusal_reaches_the_submitter_of_a_job_with_input_files(draft):
    gpuce = draft(more="    def submit(self, shell, *rest): shell('sh', '-c', 'echo no account >&2; exit 1')")
    words = "submit", "--on", "draft", "--input", gpuce.write("data", ""), "--", "true"
    assert "no account" in gpuce.refusal(*words)
    assert gpuce.json("ls", "--all") == []


def test_the_daemon_starts_whatever_an_owner_has_made_of_a_batchs_orders(draft):
    gpuce = draft()
    job = gpuce.submit("--on", "draft", "--", "true")
    gpuce("daemon", "stop")
    (orders,) = gpuce.home.glob("submissions/*/*/g*/orders")
    orders.write_text(f'{{"token": "t.{10**30}.1"}}')
    assert gpuce.show(job)["state"] == "waiting"


def test_doctor_reads_well_with_no_programs_and_with_one_missing(draft):
    gpuce = draft()

    def said(target, **options):
        findings = gpuce.json("doctor", "--on", target, **options)
        return [one["detail"] for one in findings if one["check"] == target]

    assert said("draft") == ["it answers"]
    assert said("kubernetes", status=1, env={"PATH": str(gpuce.folder)}) == [
        "kubectl is not on your PATH; use a host that has it, or load its module"
    ]


@pytest.mark.slow
def test_a_remote_job_for_another_target_learns_nothing_of_the_servers_files(draft, folder):
    gpuce = draft()
    gpuce.configure('[serve]\nallow_targets = ["draft"]\n[targets.draft]\n')
    script = gpuce.write("secret", "#!/private/python\r\n", 0o755)
    path = f"--env=PATH={gpuce.folder}"
    with serving(gpuce) as url:
        remote = {"GPUCE_SERVER": url, "BEARER_TOKEN": gpuce("token", "create").stdout}

        def said(*words, env=remote):
            return gpuce("submit", "--dry-run", "--on", "draft", *words, env=env, status=None).stderr

        assert "did you mean secret?" in said(path, "--", "secrt", env={})
        for words in [path, "--", "secrt"], ["--", script], ["--", "sh", script]:
            assert said(*words) == ""
        assert said(path, "--", "sh", "secret") == said(path, "--", "sh", "absent") == ""
        assert "separate words" in said("--", "python train.py")
        assert "send it with --input" in said("--", "sh", "absent")
