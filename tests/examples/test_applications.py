"""GROMACS really runs, on the CPU. AMBER's and DisVis's job files are only checked."""

import re
import shutil
from pathlib import Path

import pytest

from tests.support import needs

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.slow
def test_gromacs_simulates_water_from_a_jdl_file(gpuce):
    needs.programs("gmx")
    shutil.copytree(EXAMPLES / "gromacs", gpuce.folder, dirs_exist_ok=True)
    job = gpuce.submit("water.jdl")
    shown = gpuce.finish(job)
    assert (shown["state"], shown["warnings"], len(shown["gpus"])) == ("succeeded", [], 1), gpuce("logs", job)
    gpuce("output", job, "--dir", "results")
    log = (gpuce.folder / "results/water.log").read_text()
    assert "Statistics over 501 steps" in log and "Finished mdrun" in log
    assert len(re.findall(r"SOL +OW", (gpuce.folder / "results/water.gro").read_text())) == 216


@pytest.mark.parametrize(
    ("file", "inputs", "expected"),
    [
        ("amber/pmemd.jdl", "md.in system.prmtop system.rst7", ["pmemd.cuda", "exclusive_process"]),
        (
            "disvis/disvis.jdl",
            "fixed.pdb scanning.pdb restraints.dat",
            ["disvis", "restraints.dat"],
        ),
    ],
)
def test_the_job_files_that_are_not_run_pass_a_dry_run(gpuce, file, inputs, expected):
    assert (EXAMPLES / file).read_text().startswith("// NOT RUN")
    for name in inputs.split():
        gpuce.write(name, "")
    (job,) = gpuce.json("submit", "--dry-run", "--on", "slurm", EXAMPLES / file)
    assert job["request"]["gpus"] == 1 and all(text in str(job) for text in expected), job
