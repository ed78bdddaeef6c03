"""`#SBATCH` scripts on this machine's queue: through the command, Python and a server."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from gpuce import Client, Refused
from gpuce.shepherd import script as on_node
from tests.support.service import serving


def script(driver, directives, body="true", name="job.sbatch", mode=0o644):
    driver.write(name, f"#!/bin/bash\n#SBATCH {directives}\n{body}\n", mode)
    return name


def request(driver, *words):
    return driver.json("submit", "--dry-run", *words)[0]["request"]


def test_directives_are_options_and_typed_ones_override_them(gpuce):
    gpuce.configure('[defaults]\nmem = "50M"\ntime = "1d"\n')
    name = script(gpuce, "--gres=gpu:2 -c 1 -t 90", mode=0o755)
    gpuce.write("job.toml", f'command = ["./{name}"]\n')
    for words in [name], ["--", f"./{name}"], ["job.toml"]:
        asked = request(gpuce, "--gpus", 3, *words)
        assert (asked["gpus"], asked["cpus"], asked["time"], asked["mem"]) == (3, 1, 5400, 50 << 20)
        assert request(gpuce, "--no-directives", *words)["time"] == 86400
    gpuce.configure("[defaults]\nno_directives = true\n")
    assert request(gpuce, name)["gpus"] == 1


def test_a_script_is_copied_unless_it_follows_the_dashes(gpuce):
    gate = gpuce.submit("--", "sh", "-c", "until [ -e go ]; do sleep 0.05; done")
    name = script(gpuce, "-G1", 'echo old "$@"', mode=0o755)
    copied = gpuce("submit", "--after", gate, name, "a b", "--time", "--", "-h")
    assert "--time goes to job.sbatch" in copied.stderr
    in_place = gpuce.submit("--after", gate, "--", f"./{name}")
    script(gpuce, "-G1", "echo new $0", mode=0o755)
    gpuce.write("go", "")
    assert gpuce.output(int(copied.stdout)) == "old a b --time -- -h\n"
    assert gpuce.output(in_place) == "new ./job.sbatch\n"
    assert not list(gpuce.home.rglob("*.script"))


def test_an_array_is_a_sweep_with_slurms_variables_and_log_names(gpuce):
    gpuce.submit("--", "true")
    body = "env | grep ^SLURM_ | sort; echo '{id} {SLURM_ARRAY_TASK_ID}' >&2"
    name = script(gpuce, "-J fit -a 0-10:5%1 -G1 -o logs/%x_%A_%3a_%j.out", body)
    assert gpuce.sweep(name, env={"SLURM_NTASKS": "4"}) == [2, 3, 4]
    jobs = [gpuce.finish(job) for job in (2, 3, 4)]
    assert jobs[0]["ended_at"] <= jobs[1]["started_at"]
    assert (gpuce.folder / "logs/fit_2_005_3.out").read_text().splitlines() == [
        "SLURM_ARRAY_JOB_ID=2",
        "SLURM_ARRAY_TASK_COUNT=3",
        "SLURM_ARRAY_TASK_ID=5",
        "SLURM_ARRAY_TASK_MAX=10",
        "SLURM_ARRAY_TASK_MIN=0",
        "SLURM_ARRAY_TASK_STEP=5",
        "SLURM_CPUS_PER_TASK=1",
        "SLURM_JOB_NAME=fit",
        f"SLURM_SUBMIT_DIR={gpuce.folder}",
        "{id} {SLURM_ARRAY_TASK_ID}",
    ]
    assert "not --array=0-10:5%1 (job.sbatch, line 2)" in gpuce("run", name, status=125).stderr


def test_a_script_changes_its_folder_and_appends_to_its_log(gpuce):
    (gpuce.folder / "sub").mkdir()
    gpuce.write("sub/log", "earlier\n")
    name = script(gpuce, "-D sub -o log --open-mode=append", "echo $PWD $SLURM_SUBMIT_DIR", mode=0o755)
    assert gpuce.output(gpuce.submit("--", f"./{name}")) == f"earlier\n{gpuce.folder}/sub {gpuce.folder}\n"


def test_a_script_without_directives_is_an_ordinary_program(gpuce):
    gpuce.write("plain", "#!/bin/sh\necho $GPUCE_GPU_COUNT ${SLURM_JOB_NAME-none}; exit 3\n")
    ran = gpuce("run", "plain", status=3)
    assert (ran.stdout, ran.stderr) == ("1 none\n", "")


def test_scripts_run_however_they_were_saved(gpuce):
    text = "#!/bin/bash\n#SBATCH -G 2 # für zwei\nif true; then echo $GPUCE_GPU_COUNT; fi\n"
    saved = {
        "windows.sh": text.replace("\n", "\r\n").encode("utf-8-sig"),
        "wide": text.replace("\n", "\r\n").encode("utf-16"),
        "mac.SBATCH": text.replace("\n", " \r").encode(),
        "latin one.job": text.encode("latin-1"),
        "train.py": f"#!{sys.executable} -u\n#SBATCH -G2\nimport os\nprint(os.environ['GPUCE_GPU_COUNT'])",
    }
    for name, content in saved.items():
        gpuce.write(name, content, 0o755 if name == "windows.sh" else 0o644)
        assert gpuce.output(gpuce.submit(name)) == "2\n", name
    assert "Windows line ends or a byte-order mark" in gpuce.refusal("submit", "--", "./windows.sh")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("#SBATCH -t 5\ntrue\n", "has no #! line"),
        ("", "has no #! line"),
        ("#!/no/shell\ntrue\n", "/no/shell, is missing"),
        ("#!/bin/sh\n\0", "NUL"),
        ("#!/bin/sh\n#SBATCH -D gone\n", "--chdir=gone (job.sbatch, line 2): there is no folder"),
        ("#!/bin/sh\n#SBATCH -o .\n", "is a folder; name a file, such as %j.out"),
        ("#!/bin/sh\n#SBATCH -t1 --signal=USR1@90\n", "--signal=USR1@90 (job.sbatch, line 2): the warning"),
        ("#!/bin/sh\n#SBATCH -o ~/%j.out\n", "~ and variables are not expanded"),
        ("#!/bin/sh\n#SBATCH -e $HOME/%j.err\n", "~ and variables are not expanded"),
        ("#!/bin/sh\n#SBATCH -N 2\n", r"cannot honour --nodes=2 (job.sbatch, line 2)"),
        ("#!/bin/sh\n#SBATCH -n 2\n", r"cannot honour --ntasks=2 (job.sbatch, line 2)"),
    ],
)
def test_a_script_that_cannot_run_here_is_refused(gpuce, content, message):
    gpuce.write("job.sbatch", content)
    assert message in gpuce.refusal("submit", "job.sbatch")


def test_sbatchs_options_that_mean_something_else_here_are_not_misread(gpuce):
    name = script(gpuce, "-G1", "true")
    assert "use --stdout" in gpuce.refusal("submit", "--output", "my.log", name)
    assert "did you mean --gpus?" in gpuce.refusal("submit", "--gres=gpu:1", name)


def test_each_of_slurms_variables_that_a_script_will_lack_is_named(gpuce):
    body = "SLURM_MINE=1; echo $SLURM_MINE $SLURM_JOB_NAME $SLURM_NNODES ${SLURM_TMPDIR}/data"
    said = gpuce("submit", "--dry-run", script(gpuce, "-G1", body)).stderr
    assert "uses SLURM_NNODES and SLURM_TMPDIR, which local does not have" in said


def test_what_has_no_effect_is_warned_of(gpuce):
    name = script(gpuce, "-N1 -n1 -p gpu -A x --mail-type=END\n#PBS -l walltime=1", "srun echo $SLURM_JOB_ID")
    said = gpuce("submit", "--dry-run", name).stderr
    for words in "--partition, --account, --mail-type", "#PBS", "SLURM_JOB_ID and srun", "gets the usual 1":
        assert words in said
    for before in "bash", "bash -o pipefail", "env A=1 /bin/sh":
        said = gpuce("submit", "--dry-run", "--", *before.split(), name).stderr
        assert "#SBATCH lines of job.sbatch are not read" in said
    gpuce.write("count.sh", "wc $1")
    assert gpuce("submit", "--dry-run", "--", "bash", "count.sh", name).stderr == ""
    assert gpuce("submit", "--dry-run", "--no-directives", "--", "bash", name).stderr == ""


@pytest.mark.parametrize("line", ["#PBS -l walltime=1", "#$ -cwd", "#BSUB -n 2"])
def test_another_systems_directives_are_warned_of(gpuce, line):
    gpuce.write("job", f"#!/bin/sh\n{line}\n", 0o755)
    for words in ["job"], ["--", "./job"], ["--", "sh", "job"]:
        assert f"its {line.split()[0]} lines are not read" in gpuce("submit", "--dry-run", *words).stderr


def test_a_script_without_gpus_gets_the_usual_ones_and_no_sign_of_slurm(gpuce):
    gpuce.configure("[defaults]\ngpus = 2\n")
    gpuce.environ |= {"SLURM_JOB_ID": "9", "SLURM_NTASKS": "4"}
    name = script(gpuce, "-c 2", "echo $GPUCE_GPU_COUNT $SLURM_CPUS_PER_TASK $SLURM_JOB_ID $SLURM_NTASKS")
    submitted = gpuce("submit", name)
    assert "gets the usual 2" in submitted.stderr and "uses SLURM_JOB_ID and SLURM_NTASKS" in submitted.stderr
    assert gpuce.output(int(submitted.stdout)) == "2 2\n"
    assert Path(gpuce.show(int(submitted.stdout))["stdout_path"]).is_relative_to(gpuce.home)
    assert "asks for no GPU" not in gpuce("submit", "--dry-run", "--gpus", 0, name).stderr


def test_memory_for_each_cpu_follows_the_jobs_own_cpus(gpuce):
    name = script(gpuce, "--mem-per-cpu=100")
    assert request(gpuce, "--cpus", 2, name)["mem"] == 200 << 20
    gpuce.configure("[defaults]\ncpus_per_gpu = 2\n")
    assert request(gpuce, name)["mem"] == 200 << 20


def test_a_script_that_asks_for_all_memory_keeps_the_default(gpuce):
    gpuce.configure('[defaults]\nmem_per_gpu = "50M"\n')
    assert request(gpuce, script(gpuce, "-G2 --mem=0"))["mem"] == 100 << 20


def test_a_logins_profile_adds_variables_and_overrides_none_of_the_jobs(gpuce):
    gpuce.write(".profile", "export GPUCE_GPU_COUNT=9 A=profile B=profile PATH=/profile:$PATH; cd /")
    body = 'echo $GPUCE_GPU_COUNT "$A" $B ${PATH%%:*} $PWD "$@"'
    for exported, first in ("", "/profile"), (",PATH=/mine:/bin", "/mine"):
        name = script(gpuce, f"-G2 --export='A=a $b{exported}'", body)
        job = gpuce.submit(name, "x  y", env={"HOME": str(gpuce.folder)})
        assert gpuce.output(job) == f"2 a $b profile {first} {gpuce.folder} x  y\n"


def test_only_one_task_on_a_node_suits_this_machine(gpuce):
    assert "cannot honour --tasks-per-node" in gpuce.refusal("submit", "--tasks-per-node", 2, "--", "true")
    assert "multiple of 2" in gpuce.refusal("submit", "--tasks-per-node", 2, "--cpus", 3, "--", "true")
    assert request(gpuce, "--tasks-per-node", 1, script(gpuce, "-n 4 -c 1"))["cpus"] == 1


def test_a_key_belongs_to_the_scripts_text(gpuce):
    first = gpuce.submit("--key", "k", script(gpuce, "-G1"))
    assert gpuce.submit("--key", "k", "job.sbatch") == first
    assert "is different" in gpuce.refusal("submit", "--key", "k", script(gpuce, "-G1", "false"))


@pytest.mark.parametrize("interpreter", [["/bin/cat"], ["/usr/bin/env", "cat"]])
def test_a_script_comes_out_of_a_variable_as_it_went_in(interpreter, tmp_path):
    text = "#!x\n\\c %s {id} $HOME `x` '\"\tü\udcff\x017\n\n"
    environ = {on_node.VARIABLE: on_node.as_variable(text), "TMPDIR": str(tmp_path), "PATH": "/usr/bin:/bin"}
    printed = subprocess.check_output(on_node.from_variable(interpreter, ["-"]), env=environ, input=b"end")
    assert printed.decode(errors="surrogateescape") == text + "end"


def test_python_reads_directives_as_the_command_does(gpuce, monkeypatch):
    for name, value in gpuce.environ.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(gpuce.folder)
    client = Client()
    assert client.submit(["./" + script(gpuce, "-G2", mode=0o755)]).request["gpus"] == 2
    name = script(gpuce, "-a 3,4", "echo $SLURM_ARRAY_TASK_ID $1", "array.sbatch", 0o755)
    assert [client.logs(job).stdout for job in client.wait(client.submit_script(name, 1))] == [
        "3 1\n",
        "4 1\n",
    ]
    with pytest.raises(Refused, match="submit_script"):
        client.submit([f"./{name}"])


def test_a_remote_script_may_ask_for_no_more_than_could_be_typed(gpuce, folder):
    (folder / "far").mkdir()
    with serving(gpuce) as url:
        far = type(gpuce)(
            folder / "far", {"GPUCE_SERVER": url, "BEARER_TOKEN": gpuce("token", "create").stdout}
        )
        name = script(
            far, "-G2 -o out/%j", 'echo $GPUCE_GPU_COUNT; [ "$SLURM_SUBMIT_DIR" = "$(pwd)" ]', mode=0o755
        )
        for words in [name], ["--input", name, "--", f"./{name}"]:
            (job,) = json.loads(far("submit", "--wait", "--json", *words).stdout)
            assert far("logs", job["id"]).stdout == "2\n"
        for directives, message in {
            "-D /": "--chdir=/ (job.sbatch, line 2) is only for jobs from this machine",
            "-o /tmp/log": "not a file in the job's folder",
            "-J ../up -o %x": "not a file in the job's folder",
            "--export=ALL,PATH": "PATH needs a value",
        }.items():
            assert message in far.refusal("submit", script(far, directives))


def test_a_retry_runs_the_same_copy(gpuce):
    job = gpuce.submit(script(gpuce, "-G1", "echo first; [ -e mended ]"))
    gpuce.reach(job, "failed")
    script(gpuce, "-G1", "echo second")
    gpuce.write("mended", "")
    gpuce("retry", job)
    assert gpuce.output(job) == "first\nfirst\n"


def test_a_long_script_is_taken_up_to_the_limit(gpuce):
    name = script(gpuce, "-G2", "# äöüäöü\n" * 270_000 + "echo $GPUCE_GPU_COUNT", mode=0o755)
    for words in [name], ["--", f"./{name}"]:
        assert gpuce.output(gpuce.submit(*words)) == "2\n"
    assert "limit of 4 MiB" in gpuce.refusal("submit", script(gpuce, "-G1", "#" * (5 << 20)))
