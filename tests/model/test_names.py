import shlex

import pytest

from gpuce.model.job import JobSpec
from gpuce.model.names import name_of

COMMANDS = {
    "train.py": [
        "python train.py --lr 1",
        "/opt/env/bin/python3.11 -u -W ignore -X faulthandler src/train.py -m x",
        "python -m torch.distributed.run --nproc_per_node 2 train.py",
        "python -m cProfile -o out.prof train.py",
        "torchrun --standalone --nnodes=1 --nproc-per-node gpu train.py --config a.py",
        "accelerate launch --config_file c.yaml --multi_gpu --some_new_switch train.py",
        "deepspeed --num_gpus 2 --hostfile hosts train.py",
        "uv run train.py",
        "uv run --frozen --with torch --python 3.12 python train.py",
        "conda run --no-capture-output -n ml python train.py",
        "poetry run python train.py",
        "mpirun -np 4 --mca btl self -x NCCL_DEBUG python train.py",
        "srun -n4 -p gpu --gres=gpu:1 python train.py",
        "env -u A B=1 nice -n 5 timeout -s INT 1h python train.py",
        "apptainer exec --nv -B /data ml.sif python train.py",
        "sh -c 'python3 train.py --lr 1'",
        "bash -lc 'source env/bin/activate && cd x; A=\"b c\" python train.py >log 2>&1'",
        "python {script}",
        "./train.py",
    ],
    "pkg.train": [
        "python -m pkg.train a.py",
        "python -um pkg.train",
        "python -mpkg.train",
        "torchrun -m pkg.train",
    ],
    "go.sh": ["bash go.sh", "bash -euo pipefail ./go.sh x", "sh -- go.sh"],
    "md": ["mpirun -n 2 ./md in.py", "srun --exclusive md -v", "taskset -c 0-3 md", "md python a.py"],
    "fit.R": ["Rscript --vanilla fit.R"],
    "sim.jl": ["julia --project=. -t 4 sim.jl"],
    "python": [
        "python",
        "python -c 'print(1)' a.py",
        "python -uc pass",
        "python - a",
        "python -m",
        "python .",
    ],
    "sh": ["sh -c 'echo hello; exit 3' a.sh", "sh -c", "sh -c ''"],
    "uv": ["uv sync", "uv run"],
    "env": ["env A=1"],
}


@pytest.mark.parametrize(("command", "name"), [(one, name) for name in COMMANDS for one in COMMANDS[name]])
def test_a_job_is_named_for_its_script(command, name):
    assert name_of(JobSpec(command=tuple(shlex.split(command))), {"script": "a/train.py"}, None) == name


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("python train.py --lr 1", "train.py"),
        ("cd exp && conda activate ml && SEED=1 python 'my run.py' | tee log", "my run.py"),
        ("echo start; (cd a; ./go.sh) &", "go.sh"),
        ("cd exp; 2>log ./md # python a.py", "md"),
        ("echo 'unclosed", "echo"),
        ("A=1", "A=1"),
    ],
)
def test_a_line_is_named_for_its_script(line, name):
    assert name_of(JobSpec(), {}, line) == name


def test_a_given_name_stands_and_an_image_names_a_job_with_no_command():
    assert name_of(JobSpec(command=("python", "a.py"), name="a/{n}"), {"n": "1"}, None) == "a/1"
    assert name_of(JobSpec(image="nvcr.io/nvidia/pytorch:24.01"), {}, None) == "pytorch:24.01"
