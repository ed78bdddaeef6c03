"""Which commands need a person at the keyboard."""

import pytest

from gpuce.model.prompts import is_prompt


@pytest.mark.parametrize(
    "line",
    [
        *(
            "bash",
            "/bin/zsh -l",
            "bash --norc -i",
            "python",
            "python3.12 -u",
            "python -",
            "ipython",
            "R --no-save",
        ),
        *(
            "python -i train.py",
            "python -m pdb train.py",
            "python -m IPython",
            "cuda-gdb ./a.out",
            "vim notes",
        ),
        *(
            "env A=1 bash",
            "uv run python",
            "uv run --with torch ipython",
            "conda run -n torch --live-stream python",
        ),
    ],
)
def test_a_prompt_is_known(line):
    assert is_prompt(line.split())


@pytest.mark.parametrize(
    "line",
    [
        *(
            "",
            "env",
            "python train.py",
            "python -u train.py -i",
            "python -m train",
            "python --version",
            "python -c 1",
        ),
        *(
            "bash job.sh",
            "bash -ic train",
            "bash -l -c train",
            "ssh",
            "./finish",
            "uv run train.py",
            "uv sync",
        ),
        *("gdb -batch -ex run ./a.out", "python -m pdb -c continue train.py", "top -bn1", "python -m top"),
    ],
)
def test_a_command_with_work_to_do_is_no_prompt(line):
    assert not is_prompt(line.split())
