"""`--snapshot`, and the commit that every job records, through the real commands."""

import fcntl
import os
import shutil
from pathlib import Path

import psutil
import pytest

from gpuce import Client
from gpuce.testing.driver import eventually
from tests.support import jobs, system
from tests.support.projects import GIT, committed, contents, git, write
from tests.support.service import serving

FILES = {".gitignore": "data/\n", "src/train.sh": "echo old $(cat ../data/set)\n", "notes": "first\n"}
# Waits for a file that only the test can make.
AWAIT = 'until [ -e "$GATES/{}" ]; do sleep 0.05; done'


def enter_project(driver):
    """From now on, its commands run in a project."""
    driver.environ |= {**GIT, "GATES": str(driver.folder)}
    driver.folder = write(committed(driver.folder / "project", FILES), {"data/set": "1"})
    return driver.folder


@pytest.fixture
def project(gpuce):
    return enter_project(gpuce)


def shell(line, *options):
    return "--snapshot", *options, "--", "sh", "-c", line


def copies(gpuce):
    return [parent for parent, _, names in os.walk(gpuce.home) if "train.sh" in names]


def test_a_sweep_runs_the_files_as_they_were_and_its_dependant_has_its_outputs(gpuce, project):
    gpuce("drain", "local")
    line = "sh train.sh; echo {n} > out.{n}"
    sweep = gpuce.sweep(*shell(line, "--cwd", "src", "--param", "n=1,2", "--stdout", "log.{n}", "--key", "k"))
    again = gpuce.sweep(*shell(line, "--cwd", "src", "--param", "n=1,2", "--stdout", "log.{n}", "--key", "k"))
    dependant = gpuce.submit("--after", f"sweep:{sweep[0]}", "--", "cat", "src/out.1", "src/out.2")
    write(project, {"src/train.sh": "echo half-sav", "data/set": "2"})
    gpuce("undrain", "local")
    assert gpuce.output(dependant) == "1\n2\n" and again == sweep
    assert (project / "src/log.1").read_text() == (project / "src/log.2").read_text() == "old 2\n"
    commit = git(project, "rev-parse", "HEAD")
    shown = gpuce.show(sweep[1])
    assert shown["git"] == {"commit": commit, "dirty": False} and not shown["warnings"]
    assert gpuce.show(dependant)["git"] == {"commit": commit, "dirty": None}
    assert copies(gpuce) == [shown["cwd"]]
    assert os.path.dirname(shown["cwd"]) in gpuce("show", sweep[0]).stdout

    assert gpuce.show(gpuce.submit(*shell("true")))["git"] == {"commit": commit, "dirty": True}
    gpuce("wait", "--all")
    before = contents(project)
    assert not gpuce("purge", "--all").stderr
    assert not copies(gpuce) and contents(project) == before


def test_attempts_share_the_copy_and_an_edit_meanwhile_is_kept(gpuce, project):
    line = f"echo job >> notes; echo $GPUCE_ATTEMPT >> steps; {AWAIT.format('go')}; [ $(wc -l < steps) = 2 ]"
    job = gpuce.submit(*shell(line))
    write(project, {"notes": "mine\n", "../go": ""})
    assert f"kept as notes.gpuce-{job}" in gpuce.reach(job, "failed")["warnings"][0]
    assert "as they were at submission" in gpuce("retry", job, "--gpus", 2).stderr
    gpuce.reach(job, "succeeded")
    made = {"notes": "mine\n", f"notes.gpuce-{job}": "first\njob\njob\n", "steps": "1\n2\n", "data/set": "1"}
    assert contents(project) == FILES | made


def test_a_file_that_another_job_is_writing_waits_for_that_job(gpuce, project):
    writer = (
        f"exec 3> saving 4>> log; echo half >&3; touch $GATES/open; {AWAIT.format('go')}; mv saving model"
    )
    write(project, {"../lines": f"{writer}\n{AWAIT.format('open')}; echo quick >> log\n"})
    slow, quick = gpuce.sweep("--snapshot", "--commands", "../lines")
    gpuce.reach(quick, "succeeded")
    assert not (project / "saving").exists() and (project / "log").read_text() == "quick\n"
    write(project, {"../go": ""})
    gpuce.reach(slow, "succeeded")
    assert contents(project) == {**FILES, "data/set": "1", "log": "quick\n", "model": "half\n"}


@pytest.mark.parametrize("ending", ["cancelled", "lost"])
def test_files_come_back_however_the_attempt_ends(gpuce, project, ending):
    job = gpuce.submit(*shell("echo work > out; echo $PPID > $GATES/shepherd; exec sleep 600"))
    (shepherd,) = jobs.lines(gpuce, "../shepherd")
    gpuce("cancel", job) if ending == "cancelled" else jobs.kill(psutil.Process(int(shepherd)))
    gpuce.reach(job, ending)
    assert (project / "out").read_text() == "work\n"


def test_a_job_that_has_finished_is_not_lost_with_a_shepherd_that_was_bringing_its_files_back(gpuce, project):
    line = f"echo ran >> out; echo $PPID > $GATES/shepherd; {AWAIT.format('go')}; echo {{}} > $GPUCE_RESULT"
    job = gpuce.submit(*shell(line))
    shepherd = psutil.Process(int(jobs.lines(gpuce, "../shepherd")[0]))
    lock = str(Path(gpuce.show(job)["snapshot"]).parents[1] / "notes/returned.lock")
    with open(lock, "w") as held:
        fcntl.lockf(held, fcntl.LOCK_EX)
        write(project, {"../go": ""})
        eventually(lambda: lock in [file.path for file in shepherd.open_files()], "it to wait for the lock")
        jobs.kill(shepherd)
    shown = gpuce.finish(job)
    assert (shown["state"], shown["result"]) == ("succeeded", {}) and (project / "out").read_text() == "ran\n"


def test_purge_keeps_a_job_whose_files_cannot_come_back(gpuce, project):
    away = project.with_name("away")
    job = gpuce.submit(*shell(f"echo work > out; mv {project} {away}"))
    gpuce.folder = project.parent
    shown = gpuce.reach(job, "failed")
    assert shown["reason_code"] == "transfer" and shown["cwd"] in shown["reason"]
    assert "is not purged" in gpuce.refusal("purge", job)
    away.rename(project)
    assert "brought back" in gpuce("purge", job).stderr
    assert (project / "out").read_text() == "work\n" and not copies(gpuce)


def test_a_job_that_failed_keeps_its_reason_when_its_files_cannot_come_back(gpuce, project):
    job = gpuce.submit(*shell(f"echo work > out; mv {project} {project}.away; exit 3"))
    gpuce.folder = project.parent
    shown = gpuce.reach(job, "failed")
    assert shown["reason_code"] == "exit_code" and "cannot bring" in shown["warnings"][-1]


def test_run_a_script_and_python_use_the_copy(gpuce, project, monkeypatch):
    ran = gpuce("run", *shell("pwd; echo 1 > by-run"))
    assert ran.stdout.startswith(str(gpuce.home)) and (project / "by-run").exists()
    write(project, {"job.sbatch": "#!/bin/sh\n#SBATCH --time=5\ncd $SLURM_SUBMIT_DIR; pwd\n"})
    job = gpuce.submit("--snapshot", "job.sbatch")
    gpuce.reach(job, "succeeded")
    assert gpuce("logs", job).stdout == gpuce.show(job)["cwd"] + "\n"

    monkeypatch.chdir(project.parent)
    for name, value in gpuce.environ.items():
        monkeypatch.setenv(name, value)
    record = Client().submit(["cat", "notes"], snapshot=True, cwd=str(project))
    assert gpuce.output(record.id) == "first\n" and record.git["dirty"] is True


def test_jobs_run_at_their_own_places_by_any_name_of_the_project(gpuce, project):
    (project.parent / "shortcut").symlink_to(project / "src")
    job = gpuce.submit(*shell("pwd -P", "--cwd", project.parent / "shortcut"))
    assert gpuce.output(job) == copies(gpuce)[0] + "\n"
    sweep = gpuce.sweep(*shell("echo {in} > here", "--cwd", "{in}", "--param", "in=src,data"))
    gpuce("wait", *sweep)
    assert [(project / name / "here").read_text() for name in ("src", "data")] == ["src\n", "data\n"]
    assert "outside the project" in gpuce.refusal(
        "submit", *shell("true", "--cwd", "{in}", "--param", "in=src,..")
    )


def test_refusals_and_dry_runs_leave_nothing(gpuce, project):
    warned = gpuce(
        "submit", "--dry-run", *shell(f"sh {project}/src/train.sh"), env={"PYTHONPATH": str(project)}
    )
    assert "the command names" in warned.stderr and "PYTHONPATH names" in warned.stderr
    assert "home folder" in gpuce.refusal("submit", *shell("true"), env={"HOME": str(project)})
    assert "choose one" in gpuce.refusal("submit", *shell("true", "--input", "notes"))
    assert "no such program" in gpuce.refusal("submit", "--snapshot", "--", "./absent")
    with open(project / "src/weights.bin", "w") as sparse:
        sparse.truncate(1 << 40)
    for options in (), ("--dry-run",):
        assert "largest files are src/weights.bin (1T)" in gpuce.refusal("submit", *options, *shell("true"))
    assert not copies(gpuce) and not list(gpuce.home.glob("hosts/*/incoming/*"))
    assert gpuce.submit("--", "true") == 1


def test_a_target_or_a_service_that_cannot_have_the_copy_refuses_it_and_the_commit_travels(gpuce, project):
    refusal = gpuce.refusal("submit", "--dry-run", *shell("true", "--on", "kubernetes", "--image", "busybox"))
    assert "cannot honour --snapshot" in refusal
    write(project.parent, {"config.toml": "[defaults]\nsnapshot = true\n"})
    token = gpuce("token", "create").stdout.strip()
    with serving(gpuce) as url:
        remote = {"GPUCE_SERVER": url, "BEARER_TOKEN": token}
        assert "--snapshot" in gpuce.refusal("submit", *shell("true"), env=remote)
        shown = gpuce.finish(gpuce.submit("--", "true", env=remote))
    assert shown["git"] == {"commit": git(project, "rev-parse", "HEAD"), "dirty": None} and not copies(gpuce)
    gpuce.submit("--", "true")
    assert copies(gpuce)


def test_on_a_site_all_is_done_as_the_owner_and_within_the_limit(folder, standin):
    with system.running(folder, '[limits]\ninput_size = "1M"\n', standin.environ) as site:
        ann, bob = site.user("daemon"), site.user("bin")
        project = enter_project(ann)
        for path in project, *project.rglob("*"):
            shutil.chown(path, "daemon")
        write(project, {"secret": "root's"}).joinpath("secret").chmod(0o600)
        line = "cat notes; cat secret; mkdir -p kept/in; echo 1 > kept/in/out; chmod 500 kept/in; mkdir ../../lost"
        job = ann.submit(*shell(line))
        shown = ann.reach(job, "failed")
        logs = ann("logs", job)
        assert logs.stdout == "first\n" and logs.stderr.count("Permission denied") == 2
        assert shown["warnings"] == ["--snapshot: secret cannot be read, and is left out"]
        assert (project / "kept/in/out").owner() == Path(shown["cwd"], "notes").owner() == "daemon"
        assert str(project) not in bob("show", "--json", job).stdout
        assert bob.execute("ls", shown["cwd"], status=None).returncode
        site.root("purge", job)
        eventually(lambda: not Path(shown["cwd"]).parents[2].exists(), "the copy to go", timeout=10)
        write(project, {"large": "x" * (2 << 20)})
        assert "may have 1M" in ann.refusal("submit", *shell("true"))


@pytest.mark.slow
def test_a_sweep_that_fills_a_sites_disk_through_its_copy_is_stopped(folder, standin):
    with system.small_disk(folder) as prefix, system.running(folder, "", standin.environ, prefix) as site:
        ann = site.user("daemon")
        ann.folder = write(ann.folder / "project", FILES)
        shutil.chown(ann.folder, "daemon")
        with open(ann.folder / "large", "w") as sparse:
            sparse.truncate(200 << 20)
        assert "free" in ann("submit", *shell("true"), status=None).stderr
        (ann.folder / "large").unlink()
        line = "while :; do head -c 2M /dev/zero >> out.{n}; sleep 0.1; done"
        job, _ = ann.sweep(*shell(line, "--param", "n=1,2", "--max-running", 1))
        assert "filling the disk" in ann.finish(job)["reason"]
