"""benchmarks/host_campaign.py, and that its judge sees a broken promise."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.host_promises import Wish, Witness, broken_promises

# Number 0 succeeds at its second attempt, and number 1 waits for it.
TRACE = """\
start 0 1 7 box1 2 0 plain
end 0 1 3
start 0 2 7 box1 2 0 plain
end 0 2 0
start 1 1 8 head 0 1 plain
end 1 1 0
"""


@pytest.mark.lab
@pytest.mark.timeout(1200)
def test_no_promise_is_broken_over_ssh():
    if not os.environ.get("GPUCE_TEST_LAB"):
        pytest.skip("needs --all or GPUCE_TEST_LAB=1, which lets the tests install and start sshd and slurm")
    command = [sys.executable, "-m", "benchmarks.host_campaign", "--jobs", "500"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0 and "no promise was broken" in result.stdout, result.stdout + result.stderr
    assert "500 jobs: " in result.stdout and "links cut" in result.stdout


def judge(folder, trace=TRACE, usage=None, files=None, **told):
    """`told` changes what is reported of number 1."""
    wishes = {0: Wish(7, 0, 0, ["box1"], retries=1), 1: Wish(8, 1, 1, ["box1", "big"], after=[0])}
    true = {"0.out": "0 1 1\n0 1 2\n0 1 3\n0 2 1\n0 2 2\n0 2 3\n", "0.err": "0 1\n0 2\n", "made.0.2": "0 2\n"}
    true |= {"1.out": "1 1 1\n1 1 2\n1 1 3\n", "1.err": "1 1\n", "made.1.1": "1 1\n"}
    for name, text in (true | (files or {})).items():
        (folder / name).write_text(text)
    ending = {"state": "succeeded", "exit_code": 0, "reason": None, "reason_code": None, "stale": False}
    listed = [
        {"id": 7 + n, "target": target, "attempts": last, "result": {"made": f"{n}.{last}"}, **ending}
        | {"stdout_path": folder / f"{n}.out", "stderr_path": folder / f"{n}.err"}
        for n, target, last in ((0, "box1", 2), (1, "big", 1))
    ]
    listed[1] |= told
    return "\n".join(broken_promises(wishes, Witness(trace), listed, usage or {"box1": 2, "big": 1}, folder))


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"trace": TRACE + "start 1 1 8 box1 0 1 plain\n"}, "started as the attempts [1, 1]"),
        ({"trace": TRACE + "overlap 1\n"}, "shared a card"),
        ({"trace": "held 1\n" + TRACE + "releasing 1\n"}, "while it was held"),
        ({"trace": "updated 1\n" + TRACE}, "without its update"),
        ({"trace": TRACE.replace("end 0 2 0\n", "") + "end 0 2 0\n"}, "before number 0 had ended"),
        ({"trace": TRACE.replace(" 8 head", " 1 head")}, "and started as"),
        ({"id": 9}, "was forgotten"),
        ({"target": "box1"}, "ran on big"),
        ({"state": "lost", "exit_code": None}, "exited with 0"),
        ({"state": "cancelled", "attempt_history": []}, "cancelled unasked"),
        ({"files": {"1.out": "1 1 1\n1 1 1\n1 1 2\n1 1 3\n"}}, "has the log"),
        ({"files": {"1.out": "1 1 1\n"}}, "has the log"),
        ({"files": {"made.1.1": ""}}, "did not come back"),
        ({"usage": {"box1": 2, "big": 2}}, "usage counts"),
    ],
)
def test_the_judge_sees_a_broken_promise(tmp_path, change, complaint):
    assert judge(tmp_path) == ""
    assert complaint in judge(tmp_path, **change)
