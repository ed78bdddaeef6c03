"""`--snapshot` on the real Slurm, where there is no daemon beside the job."""

import os
import shutil

import pytest

from gpuce.testing.driver import eventually
from tests.support import lab
from tests.support.containers import Box
from tests.support.projects import GIT, committed, contents, write
from tests.targets.owned import alice_of, site_on

pytestmark = pytest.mark.lab

SETTINGS = '[targets.slurm]\npoll_interval = "0.5s"\npatience = "3s"\n'
FILES = {
    ".gitignore": "data/\nslurm-*\n",
    "train.sh": "echo old $(cat data/set)\n",
    "job.sbatch": "#!/bin/sh\n#SBATCH --array=1-3\ncd $SLURM_SUBMIT_DIR\nsh train.sh > out.$SLURM_ARRAY_TASK_ID\n",
}
ON = "--on", "slurm", "--snapshot"


@pytest.fixture(scope="module")
def slurm():
    with lab.running("slurm") as started:
        started.admin("bash", lab.SCRIPTS / "containers.sh", started.folder, "rootless")
        yield started


def enter_project(driver):
    driver.environ |= GIT
    driver.folder = project = write(committed(driver.folder / "project", FILES), {"data/set": "1"})
    for path in project, *project.rglob("*"):
        shutil.chown(path, lab.ALICE)
    return project


def check_a_sweep(gpuce, project):
    """Returns its first job."""
    blocker = gpuce.submit("--on", "slurm", "--", "sh", "-c", "until [ -e data/go ]; do sleep 0.1; done")
    first, *_ = gpuce.sweep(*ON, "--after", blocker, "job.sbatch")
    last = gpuce.submit("--on", "slurm", "--after", f"sweep:{first}", "--", "cat", "out.1", "out.2", "out.3")
    write(project, {"train.sh": "echo new", "data/set": "2", "data/go": ""})
    assert gpuce.output(last) == "old 2\n" * 3
    assert not [name for name in contents(project) if "gpuce" in name]
    return gpuce.show(first)


def test_a_scripts_array_runs_the_old_files_and_a_killed_shepherd_loses_none(make_driver, slurm):
    gpuce = make_driver(prefix=slurm.user)
    gpuce.configure(SETTINGS)
    project = enter_project(gpuce)
    check_a_sweep(gpuce, project)
    job = gpuce.submit(*ON, "--", "sh", "-c", "echo work > saved; kill -KILL $PPID")
    assert gpuce.finish(job)["state"] == "lost" and (project / "saved").read_text() == "work\n"


def test_a_site_keeps_the_copy_on_its_export(folder, slurm):
    (export := folder / "export").mkdir()
    export.chmod(0o1777)
    with site_on(folder, slurm, "slurm", f'[system]\nshared_folder = "{export}"\n') as site:
        alice = alice_of(site, slurm)
        project = enter_project(alice)
        shown = check_a_sweep(alice, project)
        assert os.path.realpath(shown["cwd"]).startswith(f"{export}/")
        assert (project / "out.1").stat().st_uid == lab.ALICE
        alice("purge", "--all")
        eventually(lambda: not any("train.sh" in names for _, _, names in os.walk(export)), timeout=10)


@pytest.mark.parametrize("runtime", ["podman", "apptainer"])
def test_a_container_has_the_copy_and_what_it_links_to(make_driver, slurm, standin, runtime):
    box = Box(slurm, make_driver, runtime, standin.environ)
    box.configure(SETTINGS)
    project = enter_project(box.gpuce)
    job = box.submit(*ON, "--cwd", "data", script="cd ..; sh train.sh | tee out")
    assert box.gpuce.output(job) == (project / "out").read_text() == "old 1\n"
