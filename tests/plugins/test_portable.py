"""One Hydra application and one Snakefile run unchanged here and on Slurm, each run on a card of its own."""

import json
import sys

import pytest

from tests.support import lab, needs, system, workflows
from tests.support.containers import Box

# Each run notes its card, and then holds it until all have one. Two jobs that shared a card would note the same.
HOLD = """
import os, sys, time

def hold(run, runs):
    os.makedirs("cards", exist_ok=True)
    with open(f"cards/{run}", "w") as file:
        print(os.environ.get("SLURMD_NODENAME", "here"), os.environ["CUDA_VISIBLE_DEVICES"], file=file)
    while len(os.listdir("cards")) < runs:
        time.sleep(0.1)

if __name__ == "__main__":
    hold(*map(int, sys.argv[1:]))
"""
APP = """
import hydra
from hold import hold

@hydra.main(version_base=None)
def main(config):
    hold(config.seed, 2)

main()
"""
SNAKEFILE = """
rule all:
    input: expand("done/{seed}", seed=[0, 1])

rule train:
    output: "done/{seed}"
    resources: gpu=1, mem_mb=500, runtime=10
    shell: "python hold.py {wildcards.seed} 2 && touch {output}"
"""
COMMANDS = {
    "hydra": "python app.py -m +seed=0,1 hydra/launcher=gpuce hydra.launcher.on={target}",
    "snakemake": "snakemake --executor gpuce --jobs 10 --gpuce-on {target}",
}


def assert_each_run_has_a_card_of_its_own(gpuce, tool, target):
    for name, text in ("hold.py", HOLD), ("app.py", APP), ("Snakefile", SNAKEFILE):
        gpuce.write(name, text)
    gpuce.execute(*COMMANDS[tool].format(target=target).split())
    cards = [(gpuce.folder / f"cards/{run}").read_text().split() for run in range(2)]
    assert cards[0] != cards[1] and all(card.isdigit() for _, card in cards), cards
    assert [(job["target"], job["state"]) for job in gpuce.json("ls", "--all")] == [(target, "succeeded")] * 2


@pytest.fixture(scope="module")
def slurm():
    with lab.running("slurm") as running:
        yield running


@pytest.mark.slow
@pytest.mark.parametrize("tool", COMMANDS)
def test_on_the_local_queue(gpuce, tool):
    needs.cpus(2)
    assert_each_run_has_a_card_of_its_own(gpuce, tool, "local")


@pytest.mark.slow
@pytest.mark.parametrize("tool", COMMANDS)
def test_under_a_sites_daemon(folder, standin, tools, tool):
    needs.cpus(2)
    with system.running(folder, environ=standin.environ) as site:
        assert_each_run_has_a_card_of_its_own(workflows.with_tools(site.user("bin"), tools), tool, "local")


@pytest.mark.lab
@pytest.mark.parametrize("tool", COMMANDS)
def test_on_slurm(make_driver, slurm, tools, tool):
    gpuce = workflows.with_tools(make_driver(prefix=slurm.user), tools)
    gpuce.configure('[targets.slurm]\npoll_interval = "1s"\n')
    assert_each_run_has_a_card_of_its_own(gpuce, tool, "slurm")


@pytest.mark.lab
def test_hydras_runs_can_be_packed(make_driver, slurm, tools):
    gpuce = workflows.with_tools(make_driver(prefix=slurm.user), tools)
    gpuce.configure('[targets.slurm]\npoll_interval = "1s"\n')
    gpuce.write("hold.py", HOLD)
    gpuce.write("app.py", APP.replace("seed, 2", "seed, 1"))
    gpuce.execute(*COMMANDS["hydra"].format(target="slurm").split(), "hydra.launcher.pack=1")
    first, second = gpuce.json("ls", "--all")
    assert first["native_id"] == second["native_id"] and second["state"] == "succeeded"


@pytest.fixture(scope="module")
def containers(slurm):
    slurm.admin("bash", lab.SCRIPTS / "containers.sh", slurm.folder, "rootless")
    return slurm


@pytest.mark.lab
@pytest.mark.parametrize("tool", COMMANDS)
def test_in_a_container(make_driver, containers, standin, tools, tool):
    box = Box(containers, make_driver, "podman", standin.environ)
    gpuce = workflows.with_tools(box.gpuce, tools)
    borrowed = {
        "/usr",
        sys.prefix,
        sys.base_prefix,
        tools.parent,
        lab.CACHE / "workflows",
        workflows.CHECKOUT,
    }
    box.configure(
        f'[defaults]\nruntime = "podman"\nimage = "{box.options[-1]}"\nenv = ["PATH={tools}:/usr/bin:/bin"]\n'
        f"mount = {json.dumps([f'{path}:ro' for path in borrowed])}\n"
    )
    gpuce.write("app.py", APP.replace("hold(config.seed, 2)", "open('done', 'w')"))
    gpuce.write("hold.py", HOLD)
    gpuce.write("Snakefile", 'rule it:\n    output: "done"\n    shell: "touch done"\n')
    gpuce.execute(
        *COMMANDS[tool].format(target="local").split(), *["hydra.launcher.gpus=0"] * (tool == "hydra")
    )
    assert (gpuce.folder / "done").exists()
    assert {(job["image"], job["state"]) for job in gpuce.json("ls", "--all")} == {
        (box.options[-1], "succeeded")
    }
