"""What becomes of 34 real JDL files. They are only read: the hosts that they name are not ours."""

import shlex

import pytest

from gpuce.formats.jdl import parse_jdl
from gpuce.model.errors import Refused
from tests.support import needs

# The command, the inputs' names, the outputs, and anything else that sets the file apart.
MEANINGS = {
    "cream-environment": ("./job.sh", "job.sh", "job.out job.err", {"vo": "dteam", "evaluated": []}),
    "cream-gpu-amber": (
        "./test_gpu.sh",
        "test_gpu.sh",
        "out.out err.err min.out heat.out",
        {"gpus": 2, "gpu_mode": "exclusive_process", "sent_to": {None}},
    ),
    "cream-guide-baseuri": (
        "/sw/command 60",
        "file1 file2 file3 file4",
        "sim.err sim.out",
        {
            "file4": "gsiftp://se2.example.org:5678/tmp/file4",
            "sent_to": {"gsiftp://se1.example.org:5432/tmp/"},
        },
    ),
    "cream-guide-desturi": (
        "./script.sh 60",
        "file1 file2 file3 file4 script.sh sim.inp",
        "sim.err sim.out",
        {"stdin": "./sim.inp", "file1": "/home/user/file1"},
    ),
    "cream-isb-baseuri": (
        "./job.sh",
        "job.sh",
        "job.out job.err",
        {"job.sh": "gsiftp://se.example.org/data/out/job.sh"},
    ),
    "cream-minimal": ("/bin/sleep 180", "", "", {}),
    "cream-nagios-csh": ("./WN-csh.sh", "WN-csh.sh", "std.out std.err", {}),
    "cream-nagios-hostname": ("/bin/hostname -s", "", "std.out std.err", {"stdout": "std.out"}),
    "cream-prologue": (
        "./job.sh",
        "job.sh prologue.sh",
        "job.out job.err prologue.txt",
        {"prologue": ["./prologue.sh"]},
    ),
    "cream-surf-wrapper": ("./wrapper.sh", "wrapper.sh", "stdout stderror", {"warned": 2}),
    "cream-ui-test": ("/bin/hostname", "test-cream.jdl", "err.log out.log", {}),
    "cream-wildcard-epilogue": (
        "/bin/sh -c '/bin/cp input.dat out-`date +%s%N`-`whoami`.txt'",
        "input.dat",
        "out*.txt",
        {"epilogue": ["/bin/sleep", "60"], "sent_to": {"gsiftp://ce.example.org/tmp/"}},
    ),
    "dirac-gpu": ("./gpu_job.sh", "gpu_job.sh", "StdOut StdErr", {"gpus": 1, "warned": 2}),
    "dirac-simple": ("/bin/ls -ltr", "", "StdOut StdErr", {"name": "Simple_Job"}),
    "wms-datarequirements": (
        "/bin/sh scriptInputData.sh lfn:/grid/lsgrid/user/test.txt",
        "scriptInputData.sh",
        "std.out std.err",
        {"warned": 3},
    ),
    "wms-env-brackets": (
        "/bin/env",
        "",
        "env.out env.err",
        {"evaluated": ["ATHENA_RUN_EVENTS"], "warned": 2},
    ),
    "wms-env-scalar": ("/bin/env", "", "env.out env.err", {"env": ["FOO=bar"], "warned": 1}),
    "wms-fqan-expression": ("/bin/echo Hello", "", "out.log err.log", {"warned": 4}),
    "wms-mpi-comment": ("./tester.sh -sl5 4", "tester.sh", "std.out std.err", {"cpus": 4}),
    "wms-rank": ("/bin/true", "input1.txt", "", {"warned": 4}),
    "wms-surf-comment": (
        "/bin/sh scriptWhichDoesSomething.sh",
        "scriptWhichDoesSomething.sh registeringfile-script.sh",
        "std.out std.err",
        {},
    ),
    "wms-ui-test": ("/bin/hostname", "test-wms.jdl", "out.log err.log", {}),
    "wms-usertags": ("./27215_exe.sh 70", "27215_exe.sh", "test.err test.out out2 out1", {"warned": 1}),
}
REFUSALS = {
    "cream-wholenodes": "WholeNodes: ",
    "dirac-bulk": "line 4, column 17.*\n.*DIRAC",
    "dirac-parametric": "Parameters: .*--param\n.*DIRAC",
    "dirac-unquoted": "JobType: .*\n.*DIRAC",
    "wms-collection": "Type: a collection .*--param",
    "wms-dag": "Type: a DAG .*--after",
    "wms-dag-unbracketed": "Type: a DAG .*--after",
    "wms-interactive": "JobType: an interactive job",
    "wms-mpi-invalid": "line 10, column 1: unexpected 'Rank'; expected `;`",
    "wms-parametric": "JobType: a parametric job .*--param",
    "wms-perusal": "PerusalFileEnable: ",
}


def read(name):
    return parse_jdl(needs.public(f"jdl/{name}.jdl").read_text(), name)


def test_no_file_is_left_out():
    assert {path.stem for path in needs.public("jdl").glob("*.jdl")} == {*MEANINGS, *REFUSALS}


@pytest.mark.parametrize("name", MEANINGS)
def test_its_meaning(name):
    command, inputs, outputs, others = MEANINGS[name]
    parts = read(name)
    sandbox = parts["sandbox"]
    assert shlex.join(parts["command"]) == command
    assert [name for name, _ in sandbox["inputs"]] == inputs.split()
    assert [path for path, _ in sandbox["outputs"]] == outputs.split()
    facts = {
        **parts["options"],
        **parts["identity"],
        **sandbox,
        **dict(sandbox["inputs"]),
        "sent_to": {place for _, place in sandbox["outputs"]},
        "warned": len(parts["warnings"]),
    }
    wanted = {"gpus": 0, "warned": 0, **others}
    assert {key: facts[key] for key in wanted} == wanted


@pytest.mark.parametrize("name", REFUSALS)
def test_its_refusal(name):
    with pytest.raises(Refused, match=REFUSALS[name]):
        read(name)
