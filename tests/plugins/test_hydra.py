"""`hydra/launcher=gpuce`, with the real Hydra and its Optuna sweeper."""

import contextlib
import json
import signal

import pytest

from tests.support.hosts import StandinHosts
from tests.support.lab import CACHE

pytestmark = pytest.mark.slow

MULTIRUN = "python", "app.py", "-m", "hydra/launcher=gpuce", "hydra.sweep.dir=runs"
CONFIG = "x: 1\ndevices: 1\nword: early\ngated: false\n"
APP = """
import json, os, time
import hydra
from hydra.core.hydra_config import HydraConfig

@hydra.main(version_base=None, config_path=".", config_name="config")
def main(config):
    while config.gated and not os.path.exists("gate"):
        time.sleep(0.1)
    if config.x == 13:
        raise LookupError("an unlucky number")
    if config.x == 14:
        os._exit(9)
    if config.x == 15:
        raise SystemExit
    job = HydraConfig.get()
    seen = {"id": job.job.id, "word": config.word, "cwd": hydra.utils.get_original_cwd()}
    seen |= {name: os.environ.get(name) for name in ("GPUCE_GPU_COUNT", "COLOUR")}
    with open(f"{job.runtime.output_dir}/seen.json", "w") as file:
        json.dump(seen, file)
    return (config.x - 3) ** 2

main()
"""

# As Lightning starts a rank.
RESTARTING_APP = """
import os, subprocess, sys
import hydra

@hydra.main(version_base=None, config_path=".")
def main(config):
    import __main__
    print(os.environ.get("LOCAL_RANK", 0), config.x, config.word, flush=True)
    if "LOCAL_RANK" not in os.environ:
        program = ["-m", __main__.__spec__.name] if __main__.__spec__ else sys.argv[:1]
        subprocess.run([sys.executable, *program, *sys.argv[1:]], env=os.environ | {"LOCAL_RANK": "1"}, check=True)

main()
"""
PICKLING_APP = """
import multiprocessing, pickle
import hydra

class Net: pass

def square(x):
    return x * x

@hydra.main(version_base=None, config_path=".", config_name="config")
def main(config):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.map(square, [config.x]), type(pickle.loads(pickle.dumps(Net()))) is Net)

if __name__ == "__main__":
    main()
"""


def with_app(driver):
    driver.write("app.py", APP)
    driver.write("config.yaml", CONFIG)
    return driver


@pytest.fixture
def gpuce(gpuce):
    return with_app(gpuce)


def seen(gpuce, run):
    return json.loads((gpuce.folder / f"runs/{run}/seen.json").read_text())


def jobs(gpuce):
    return sorted(gpuce.json("ls", "--all"), key=lambda job: job["id"])


def test_job_options_may_follow_a_runs_config_and_runs_that_are_alike_are_one_sweep(gpuce):
    options = "hydra.launcher.gpus=${devices}", "hydra.launcher.time=90m", "+hydra.launcher.env.COLOUR=blue"
    said = gpuce.execute(*MULTIRUN, *options, "x=1,2", "devices=1,2").stdout
    assert [(job["sweep"], job["request"]["gpus"], job["params"]["x"]) for job in jobs(gpuce)] == [
        (1, 1, "1"),
        (1, 1, "2"),
        (3, 2, "1"),
        (3, 2, "2"),
    ]
    assert {(job["name"], job["request"]["time"]) for job in jobs(gpuce)} == {("app", 5400)}
    assert [[seen(gpuce, run)[key] for key in ("id", "GPUCE_GPU_COUNT", "COLOUR")] for run in range(4)] == [
        ["1", "1", "blue"],
        ["3", "2", "blue"],
        ["2", "1", "blue"],
        ["4", "2", "blue"],
    ]
    assert "#1 is job 3 : x=1 devices=2" in said


def test_a_refusal_names_its_cause_and_leaves_no_run_in_the_queue(gpuce):
    options = "hydra.launcher.gpus=${devices}", "gated=true", "devices=1,9"
    said = gpuce.execute(*MULTIRUN, *options, status=1).stderr
    assert "gpuce: " in said and "9 GPUs" in said and "Traceback" not in said
    assert gpuce.finish(1)["state"] == "cancelled" and len(jobs(gpuce)) == 1


def test_a_run_that_raises_or_crashes_fails_its_job_and_the_multirun_but_no_other_run(gpuce):
    said = gpuce.execute(*MULTIRUN, "x=15,13,14,1", status=1)
    assert [job["state"] for job in jobs(gpuce)] == ["succeeded", "failed", "failed", "succeeded"]
    for text in said.stderr, gpuce("logs", 2).stderr:
        assert "LookupError: an unlucky number" in text and 'app.py", line 11, in main' in text
    assert "#2, job 3, did not succeed" in said.stdout and "status 9" in said.stdout


def test_runs_go_on_after_ctrl_c_with_the_config_and_the_snapshot_that_they_were_given(gpuce, standin):
    standin.resize(1)
    first = gpuce.submit("--", "sleep", 900)
    with gpuce.spawn(*MULTIRUN, "hydra.launcher.snapshot=true", "x=1,2") as multirun:
        assert any("#1 is job 3" in line for line in multirun.stdout)
        multirun.send_signal(signal.SIGINT)
        said = multirun.stdout.read()
    assert multirun.returncode == 130 and "The jobs go on. To stop them: gpuce cancel sweep:2" in said
    gpuce.write("config.yaml", CONFIG.replace("early", "late"))
    gpuce("cancel", first)
    assert [gpuce.finish(job)["state"] for job in (2, 3)] == ["succeeded"] * 2
    assert (seen(gpuce, 1)["word"], seen(gpuce, 1)["cwd"]) == ("early", gpuce.show(3)["snapshot"])


def test_a_run_that_starts_its_script_again_gets_that_run_and_no_new_multirun(gpuce):
    gpuce.write("app.py", RESTARTING_APP)
    gpuce.execute("python", "app.py", "--config-name", "config", *MULTIRUN[2:], "x=5,6", "word='a ${x}'")
    assert [gpuce.output(job["id"]) for job in jobs(gpuce)] == [f"0 {x} a {x}\n1 {x} a {x}\n" for x in (5, 6)]


def test_a_run_may_pickle_and_spawn_what_its_script_defines(gpuce):
    gpuce.write("app.py", PICKLING_APP)
    gpuce.execute(*MULTIRUN, "x=3")
    assert gpuce.output(1) == "[9] True\n"


def test_the_optuna_sweeper_gets_each_value_and_goes_on_after_a_crash(gpuce):
    # This seed draws 4, 14, 9 and 1. With a grid, the sweeper itself fails if the crash happens to come last.
    sweeper = "n_trials=4", "n_jobs=2", "max_failure_rate=0.5", "direction=minimize", "sampler.seed=9"
    options = (
        "hydra/sweeper=optuna",
        "hydra/sweeper/sampler=random",
        *(f"hydra.sweeper.{one}" for one in sweeper),
    )
    gpuce.execute(*MULTIRUN, *options, "x=choice(1,4,14,9)")
    best = (gpuce.folder / "runs/optimization_results.yaml").read_text()
    assert "x: 4\n" in best and "best_value: 1.0\n" in best
    assert sorted(job["state"] for job in jobs(gpuce)) == ["failed"] + ["succeeded"] * 3


def test_runs_on_a_host_need_no_gpuce_in_their_python_and_their_folders_come_back(
    folder, nvml_library, tools
):
    with contextlib.closing(StandinHosts(folder, nvml_library)) as hosts:
        hosts.add("box", setup=[f"source {CACHE}/workflows/bin/activate"])
        hosts.connect("box")
        laptop = with_app(hosts.laptop)
        laptop.execute(tools / "python", *MULTIRUN[1:], "hydra.launcher.target=box", "x=1,2")
        there = laptop.show(2)["folder_on_host"]
        assert [seen(laptop, 1)[key] for key in ("id", "GPUCE_GPU_COUNT", "cwd")] == ["2", "1", there]
