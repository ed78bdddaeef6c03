"""The files and commands of docs/recipes.md, with the real programs on stand-in cards."""

import re
import shutil
import venv
from pathlib import Path

import pytest

from gpuce.testing.driver import eventually
from tests.support import jobs, lab, needs, workflows

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/recipes.md").read_text()
SECTIONS = dict(section.split("\n", 1) for section in PAGE.split("\n## ")[1:])


def commands(gpuce, heading):
    """The section's blocks of commands. Each other block is written to the file that its first comment names."""
    blocks = re.findall(r"```(\w+)\n(.*?)```", SECTIONS[heading], re.S)
    for language, text in blocks:
        if language != "sh":
            gpuce.write(re.search(r"^# (\S+)$", text, re.M)[1], text)
    return [text for language, text in blocks if language == "sh"]


def run(gpuce, block):
    return gpuce.execute("bash", "-ec", block).stdout


@pytest.fixture(scope="module")
def tools():
    with workflows.environment() as programs:
        yield programs


@pytest.fixture
def gpuce(gpuce, tools):
    return workflows.with_tools(gpuce, tools)


def test_pytorch_trains_alone_and_under_torchrun(gpuce):
    needs.root()
    needs.programs("unshare", "ip")
    shutil.copy(ROOT / "examples/training/train.py", gpuce.folder)
    # torchrun listens on every interface, so it gets a network of its own.
    inside = f'ip link set lo up && exec {lab.pytorch()}/torchrun "$@"'
    gpuce.write("torchrun", f"#!/bin/sh\nexec unshare --net sh -c '{inside}' sh \"$@\"\n", 0o755)
    gpuce.environ |= {
        "PATH": f"{gpuce.folder}:{lab.pytorch()}:{gpuce.environ['PATH']}",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    (block,) = commands(gpuce, "PyTorch and torchrun")
    assert "finished at step 100\n" in run(gpuce, block)
    assert re.search(r"CUDA_VISIBLE_DEVICES=\d,\d\n.*finished at step 100\n", gpuce.output(2), re.S)


def test_hydra_runs_a_job_for_each_value(gpuce):
    (block,) = commands(gpuce, "Hydra")
    assert run(gpuce, block).endswith("training with 0.1\n")
    (folder,) = gpuce.folder.glob("multirun/*/*")
    assert sorted(path.name for path in folder.iterdir()) == ["0", "1", "multirun.yaml"]
    assert [(job["state"], job["request"]["time"], len(job["gpus"])) for job in gpuce.json("ls")] == [
        ("succeeded", 7200, 1)
    ] * 2


def test_optuna_searches_through_hydra_and_by_itself(gpuce):
    commands(gpuce, "Hydra")
    through_hydra, by_itself = commands(gpuce, "Optuna")
    run(gpuce, through_hydra)
    tried = [float(gpuce.show(job)["params"]["lr"]) for job in range(1, 5)]
    (results,) = gpuce.folder.glob("multirun/*/*/optimization_results.yaml")
    assert f"lr: {min(tried, key=lambda lr: abs(lr - 0.1))}\n" in results.read_text()

    rate, loss = map(float, re.fullmatch(r"{'lr': (.*)} (.*)\n", run(gpuce, by_itself)).groups())
    assert loss == (rate - 0.1) ** 2
    assert jobs.states(gpuce) == ["succeeded"] * 10


def test_snakemake_gives_cards_to_the_rules_that_ask(gpuce):
    (block,) = commands(gpuce, "Snakemake")
    run(gpuce, block)
    cards = {job["name"]: jobs.cards(job) for job in gpuce.json("ls", "--all")}
    expected = [f"seed {seed} had card {cards[f'train seed={seed}'][0]}" for seed in (1, 2)]
    assert (jobs.lines(gpuce, "report.txt"), cards["report"]) == (expected, [])


def test_jobs_run_in_the_active_environment_or_in_one_that_is_named(gpuce):
    needs.programs("micromamba")
    venv.create(gpuce.folder / ".venv", symlinks=True)
    conda = lab.oldest_python().parents[1]
    (gpuce.folder / "mamba/envs").mkdir(parents=True)
    (gpuce.folder / "mamba/envs/train").symlink_to(conda)
    gpuce.environ["PATH"] += f":{Path(shutil.which('micromamba')).parent}"
    gpuce.environ["MAMBA_ROOT_PREFIX"] = str(gpuce.folder / "mamba")
    prefixes = [run(gpuce, block).strip() for block in commands(gpuce, "Conda and virtual environments")]
    assert [Path(prefix).resolve() for prefix in prefixes] == [gpuce.folder / ".venv", conda]


def cut_short(gpuce, job):
    """A limit that the job has passed by the time that it arrives is refused, so each try leaves more room."""
    for room in 3, 6, 12, 24, 48:
        seconds = int(gpuce.show(job)["usage"]["gpu_seconds"]) + room
        if not (tried := gpuce("update", job, "--time", f"{seconds}s", status=None)).returncode:
            return
    pytest.fail(tried.stderr)


def test_gromacs_replicas_go_on_from_their_checkpoints_after_a_time_limit(gpuce):
    needs.programs("gmx")
    needs.cpus(2)
    example = ROOT / "examples/gromacs"
    gpuce.write("md.mdp", re.sub(r"(nsteps *=).*", r"\1 -1", (example / "water.mdp").read_text()))
    shutil.copy(example / "water.top", gpuce.folder / "topol.top")
    run(gpuce, "gmx solvate -cs spc216.gro -box 1.86206 -scale 0 -o start.gro")
    (block,) = commands(gpuce, "GROMACS replicas that outlast time limits")
    replicas = list(map(int, run(gpuce, block.replace("--cpus 8", "--cpus 1")).split()[-2:]))
    for job in replicas:
        eventually(lambda job=job: "starting mdrun" in gpuce("logs", job).stderr, "the simulation to start")

    # Their day is cut short. The drain keeps the next attempts back until each has been given an end to reach.
    gpuce("drain", "local", "--reason", "the test")
    saved = {}
    for job in replicas:
        cut_short(gpuce, job)
        gpuce.reach(job, "waiting")
        log = (gpuce.folder / f"replica{job}.log").read_text()
        saved[job] = int(re.findall(r"Writing checkpoint, step (\d+)", log)[-1])
        run(gpuce, f"gmx convert-tpr -s replica{job}.tpr -o replica{job}.tpr -nsteps {saved[job] + 100}")
    gpuce("update", *replicas, "--time", "24h")
    gpuce("undrain", "local")

    for job in replicas:
        shown = gpuce.finish(job)
        assert (shown["state"], shown["attempts"]) == ("succeeded", 2), gpuce("logs", job).stderr
        assert re.search(rf"continuing from step {saved[job]},", gpuce("logs", job).stderr)
    assert len({(gpuce.folder / f"replica{job}.gro").read_text() for job in replicas}) == 2


def test_a_script_for_slurm_runs_here(gpuce):
    (block,) = commands(gpuce, "Coming from Slurm")
    run(gpuce, block)
    for job in 1, 2:
        assert gpuce.output(job) == f"task {job} has card {jobs.cards(gpuce.show(job))[0]}\n"


def test_calls_are_made_as_with_submitit(gpuce):
    (block,) = commands(gpuce, "Coming from submitit")
    assert run(gpuce, block) == "1 1.0 [2, 4]\n"
