"""CREAM's commands, against a private queue and against a site with the real Slurm."""

import re
import shutil
import sys
import tomllib
from pathlib import Path

import pytest

from gpuce.grid.cream import names
from gpuce.grid.cream.status import describe
from gpuce.model.errors import Refused
from gpuce.testing.driver import Driver, eventually
from tests.support import lab, needs
from tests.support import system as systems
from tests.support.service import Issuer, serving

SCRIPTS = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]["scripts"]
SLEEPER = 'Executable = "/bin/sleep"; Arguments = "900"; GPUNumber = 8;'


def glite(user, line, **options):
    """Runs the entry point that an installation would."""
    name, *words = line.split()
    module, function = SCRIPTS[name].split(":")
    script = f"import sys; from {module} import {function}; sys.exit({function}())"
    result = user.execute(sys.executable, "-c", script, *words, **options)
    assert "Traceback" not in result.stderr
    return result


def states(user, which):
    return re.findall(r"\tStatus +\= \[(.*)\]", glite(user, f"glite-ce-job-status {which}").stdout)


def test_a_jobs_life_in_a_private_queue(gpuce):
    gpuce.environ["BEARER_TOKEN"] = gpuce("token", "create").stdout.strip()
    gpuce.write("long.jdl", SLEEPER)
    gpuce.write("three.jdl", 'Executable = "/bin/sh"; Arguments = "-c \'exit 3\'"; GPUNumber = 1;')
    notes = gpuce.write("ids", "my notes")
    with serving(gpuce) as url:
        at = url.removeprefix("http://")
        first, second = (f"https://{at}/CREAM00000000{n}" for n in (1, 2))
        submit = f"glite-ce-job-submit -a -r {at}/cream-local-default -o ids"
        glite(gpuce, f"{submit} long.jdl", input="n\n", status=1)
        assert notes.read_text() == "my notes"
        glite(gpuce, f"{submit} long.jdl", input="y\n")
        gpuce.reach(1, "running")
        assert glite(gpuce, f"{submit} absent.jdl three.jdl", status=1).stdout == f"{second}\n"
        assert notes.read_text() == f"##CREAMJOBS##\n{first}\n{second}\n"

        glite(gpuce, "glite-ce-job-suspend -N -i ids")
        eventually(lambda: states(gpuce, "-i ids") == ["HELD", "HELD"])
        glite(gpuce, f"glite-ce-job-resume -N -a -e {at}")
        eventually(lambda: states(gpuce, "-i ids") == ["REALLY-RUNNING", "IDLE"])
        assert "cancel it first" in glite(gpuce, f"glite-ce-job-purge -N {first}", status=1).stderr
        asked = glite(gpuce, f"glite-ce-job-cancel {first}", input="y\n").stdout
        assert asked == "Are you sure you want to cancel specified job(s) [y/n]: "
        gpuce.finish(2)
        assert glite(gpuce, f"glite-ce-job-status -a -e {at} -s DONE-OK:ABORTED").stdout == (
            f"\n******  JobID=[{second}]\n\tStatus        = [DONE-OK]\n\tExitCode      = [3]\n\n\n"
        )
        history = glite(gpuce, f"glite-ce-job-status -L 2 {first}").stdout
        assert "Current Status = [CANCELLED]" in history
        assert re.findall(r"Name += \[JOB_(\w+)", history)[2:] == ["SUSPEND", "RESUME", "CANCEL"]
        glite(gpuce, f"glite-ce-job-purge -N {first}")
        assert glite(gpuce, f"glite-ce-job-list {at}").stdout == f"{second}\n"
        assert "Submission enabled = [YES]" in glite(gpuce, f"glite-ce-service-info {at}").stdout


@pytest.mark.lab
def test_two_subjects_run_on_slurm_as_two_accounts_and_cannot_reach_each_other(folder):
    amber, issuer = needs.public("jdl/cream-gpu-amber.jdl"), Issuer(folder)
    settings = '[targets.slurm]\npoll_interval = "1s"\n'
    settings += issuer.settings('subjects = { ann = "daemon", bob = "bin" }')

    def remote_user(subject):
        (folder / subject).mkdir()
        environ = {"BEARER_TOKEN": issuer.token(subject), "GPUCE_SERVER": "localhost:8443"}
        return Driver(folder / subject, environ, slurm.root)

    with (
        lab.running("slurm") as slurm,
        systems.running(folder, settings, prefix=slurm.root) as system,
        # The lab has a network of its own, so the usual port is free.
        serving(system.user("sys"), port=8443),
    ):
        ann, bob = remote_user("ann"), remote_user("bob")
        hers = ann.submit("--on", "slurm", "--", "sh", "-c", "id -un; exec sleep 900")
        assert bob("run", "--on", "slurm", "--", "id", "-un").stdout == "bin\n"
        eventually(lambda: ann("logs", hers).stdout == "daemon\n")

        shutil.copy(amber, bob.folder / "test.jdl")
        bob.write("test_gpu.sh", "id -un; echo $CUDA_VISIBLE_DEVICES >min.out; echo h >heat.out\n")
        line = "glite-ce-job-submit -o jobid.txt -d -a -r localhost:8443/cream-slurm-gpu test.jdl"
        his = glite(bob, line).stdout.strip()
        assert his == "https://localhost:8443/CREAM000000003"
        bob("wait", 3)
        assert states(bob, "-i jobid.txt") == ["DONE-OK"]
        said = glite(bob, "glite-ce-job-output -i jobid.txt").stdout
        assert said.endswith(f"[{his}] output will be stored in the dir ./localhost_8443_CREAM000000003\n")
        files = {path.name: path.read_text() for path in (bob.folder / said.split()[-1]).iterdir()}
        assert files.keys() == {"out.out", "err.err", "min.out", "heat.out"}
        assert files["out.out"] == "bin\n" and files["min.out"].count(",") == 1

        her_id = glite(ann, "glite-ce-job-list localhost").stdout.strip()
        assert her_id == "https://localhost:8443/CREAM000000001"
        for user, command, job in (bob, "logs", hers), (bob, "cancel", hers), (ann, "output", 3):
            assert "there is no job" in user.refusal(command, job)
        for user, line in (bob, f"status {her_id}"), (bob, f"cancel -N {her_id}"), (ann, f"purge -N {his}"):
            assert "there is no job" in glite(user, f"glite-ce-job-{line}", status=1).stderr
        assert slurm.admin("squeue", "--noheader", "--states=running", "--format=%u") == "daemon\n"
        glite(ann, f"glite-ce-job-cancel -N {her_id}")
        assert ann.finish(hers)["state"] == "cancelled"

        minting = f"env -i GPUCE_SYSTEM={system.state} {sys.executable} -m gpuce token create"
        job = bob.submit("--", "sh", "-c", f"{minting} 2>&1; exec sleep 900")
        eventually(lambda: "issuer's users" in bob("logs", job).stdout)
        system.root("ban", f"{issuer.url},bob")
        assert system.root.finish(job)["state"] == "cancelled" and "banned" in bob.refusal("ls")
        eventually(lambda: not slurm.admin("squeue", "--noheader", "--states=running"))


def test_ce_ids_and_files_of_job_ids(tmp_path):
    where = {"target": "sge", "queue": "long-gpu"}
    assert names.parse_ce_id("ce/cream-sge-long-gpu") == ("ce:8443", where)
    (path := tmp_path / "ids").write_text("\ufeff##CREAMJOBS##\r\n\r\n https://ce:1/CREAM000000012 \r\n")
    assert names.read_ids(str(path)) == [("ce:1", 12)]
    path.write_text("https://ce:1/CREAM000000012\n")
    with pytest.raises(Refused, match="its first line must be"):
        names.read_ids(str(path))


@pytest.mark.parametrize(
    ("state", "code", "signal", "expected"),
    [
        ("failed", "signal", 9, ["DONE-OK", "137"]),
        ("failed", "transfer", None, ["DONE-FAILED", "N/A", "a b"]),
        ("failed", "refused", None, ["ABORTED", "N/A", "a b"]),
        ("lost", "lost", None, ["ABORTED", "N/A", "a b"]),
    ],
)
def test_endings(state, code, signal, expected):
    job = {"state": state, "reason_code": code, "signal": signal}
    job |= {"exit_code": None, "reason": "a\nb", "ended_at": "then"}
    assert re.findall(r"= \[(.*)\]", describe(names.JobId("ce:1", 1), job, 0)) == expected
