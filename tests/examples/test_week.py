"""The tutorial's own commands, in order, with the real PyTorch, git and Apprise on stand-in cards."""

import csv
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from gpuce.testing.driver import eventually
from tests.support import jobs, lab, needs
from tests.support.listener import listening
from tests.support.terminal import lines_on_terminal

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/week.md").read_text()


@pytest.fixture
def gpuce(make_driver, standin, folder):
    needs.programs("git")
    standin.resize(3)
    for index in 0, 1:
        standin.set(index, name="NVIDIA GeForce RTX 4090", mem_total=24564)
    standin.set(2, name="NVIDIA A100-SXM4-80GB", mem_total=81920)
    standin.occupy(2)
    shutil.copy(ROOT / "tests/support/cuda_memory.py", folder / "sitecustomize.py")
    driver = make_driver(standin.environ)
    driver.environ |= {
        "PATH": f"{lab.pytorch()}:{Path(sys.executable).parent}:/usr/bin",
        "PYTHONPATH": str(folder),
        "CARD_GIB": "23.65 23.65 79.15",
        "ALLOCATION_GATE": str(driver.folder / "gate"),
        "GIT_CONFIG_GLOBAL": str(driver.write("gitconfig", "[user]\nname = test\nemail = test@localhost\n")),
    }
    (driver.folder / "project").mkdir()
    shutil.copy(ROOT / "examples/training/train.py", driver.folder / "project")
    return driver


def assert_as_on_the_page(gpuce, *words):
    """Apart from times, and figures that depend on PyTorch's release."""

    def plain(text):
        return re.sub(r"\b([\d.]+[hms])+\b|\d+\.\d{3,}(e-\d+)?", "#", " ".join(text.split()))

    shown = "\n".join(lines_on_terminal(gpuce, *words))
    excerpt = re.search(rf"{re.escape(shlex.join(words))}\n```\n\n```text\n(.*?)```", PAGE, re.S)
    for part in excerpt[1].split("..."):
        assert plain(part) in plain(shown)


@pytest.mark.slow
def test_a_week_goes_as_the_tutorial_says(gpuce, standin):
    with listening() as phone:
        page = PAGE.replace("ntfys://ntfy.example.org", f"ntfy://{phone.place}")
        blocks = re.findall(r"```sh\n(.*?)```", page, re.S)

        def run(expected):
            assert expected in blocks[0]
            return gpuce.execute("bash", "-ec", f"cd project\n{blocks.pop(0)}")

        run("git init")
        assert run("--snapshot").stderr == ""
        eventually(lambda: jobs.states(gpuce) == ["running"] * 2 + ["waiting"] * 2, "two jobs to run")
        run("new_idea")
        assert_as_on_the_page(gpuce, "ls")
        run("update")
        assert {job["request"]["time"] for job in gpuce.json("ls")} == {6 * 3600}

        jobs.open_gate(gpuce)
        run("why")
        assert_as_on_the_page(gpuce, "why", "sweep:1")
        assert "2 succeeded, 2 failed" in eventually(lambda: phone.posts)[0][1]["title"]
        standin.vacate(2)
        run("retry")
        assert [jobs.cards(gpuce.show(job)) for job in (2, 4)] == [[2], [2]]

        run("--sort")
        assert_as_on_the_page(gpuce, "ls", "sweep:1", "--sort", "loss")
        commit = gpuce.execute("git", "-C", "project", "rev-parse", "HEAD").stdout.strip()
        shown = run("show").stdout
        assert "checkpoint-4.pt" in shown and commit[:7] in shown
        with open(gpuce.folder / "project/runs.csv") as file:
            assert min(csv.DictReader(file), key=lambda row: float(row["loss"]))["lr"] == "0.1"

        run("--resume-on")
        assert gpuce.finish(5)["result"]["step"] == 1000
        eventually(lambda: len(phone.posts) == 3, "a message for each ending")
        assert (phone.posts[-1][1]["title"], blocks) == ("gpuce: job 5 (train.py) succeeded", [])
