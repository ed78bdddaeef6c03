import io
import json

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuce.formats.blah import parse_submit_ad
from gpuce.formats.classad import format_ad
from gpuce.formats.gahp import MAX_LINE_BYTES, format_line, read_lines
from gpuce.formats.options import parse_options
from gpuce.model.errors import Refused
from gpuce.model.sandbox import Sandbox
from tests.support.blah import escape, fields
from tests.support.fuzz import damaged, examples

# As HTCondor's gridmanager sent it.
CAPTURED = """[ In = "/dev/null"; Cmd = "/srv/lrms/hc/home/job.sh"; Err = "grid-ok.err"; Iwd = "/srv/lrms/hc/home";
    Out = "grid-ok.out"; Args = "12"; Queue = "gpu"; gridtype = "slurm"; GPUNumber = 2; Environment = "A=1 B=x' 'y";
    BatchRuntime = 600; GridResource = "batch slurm"; JobDirectory = "home_bl_127.0.0.1"; RequestMemory = 200 ]"""
FILES = r"""Cmd = "run.sh"; GridType = "SGE"; Iwd = "w"; In = "in"; x509UserProxy = "/p"; Env = "A=1; B=x y;";
    TransferInput = "run.sh, file:///d/a,https://example.org/b"; TransferOutput = "x,d/y,z";
    BatchExtraSubmitArgs = "-l a";
    TransferOutputRemaps = "x = new\\;x; y=https://example.org/y"; CERequirements = "GPUMemory == \"8G\" && X > 1"
"""
WORDS = st.text(st.characters(codec="utf-8", exclude_characters="\0") | st.sampled_from("\\ '\"\r\n"))


def read(attributes, start='Cmd = "/bin/x"; GridType = "local";'):
    return parse_submit_ad(start + attributes, "/here", lambda path: not path.endswith("unrunnable"))


def test_the_gridmanagers_ad():
    parts = read(CAPTURED, "")
    home = "/srv/lrms/hc/home"
    assert (parts["command"], parts["warnings"]) == ([f"{home}/job.sh", "12"], [])
    assert parts["options"] == {
        "target": "slurm",
        "queue": "gpu",
        "gpus": 2,
        "mem": "200M",
        "time": "600s",
        "name": "job.sh",
        "cwd": home,
        "stdout": f"{home}/grid-ok.out",
        "stderr": f"{home}/grid-ok.err",
        "clean_env": True,
        "env": ["A=1", "B=x y"],
    }


def test_files_are_found_from_the_initial_folder():
    parts = read(FILES, "")
    assert msgspec.convert(parts["sandbox"], Sandbox) == Sandbox(
        inputs=(
            *(("run.sh", "/here/w/run.sh"), ("a", "/d/a"), ("b", "https://example.org/b")),
            *((".stdin", "/here/w/in"), (".x509_proxy", "/p")),
        ),
        outputs=(("x", "/here/w/new;x"), ("d/y", "https://example.org/y"), ("z", "/here/w/z")),
        programs=("run.sh",),
        stdin=".stdin",
        proxy=".x509_proxy",
    )
    assert parts["warnings"] == ["CERequirements: no site script reads X"]


@pytest.mark.parametrize(
    ("attributes", "wanted"),
    [
        (
            "Arguments = \"a 'b c' 'it''s' '' $x\"; Args = \"no\"",
            {"command": ["/bin/x", "a", "b c", "it's", "", "$x"]},
        ),
        ('Arguments = ""; Args = " a  \'b"', {"command": ["/bin/x", "a", "'b"]}),
        ("StageCmd = true", {"command": ["./x"]}),
        ('Cmd = "/bin/unrunnable"', {"command": ["./unrunnable"]}),
        ('Cmd = "bin/x"; StageCmd = false', {"command": ["/here/bin/x"]}),
        ('TransferInput = "http://[/x"', {"gpus": 0}),
        ('Env = "A=1; B=x y;"', {"env": ["A=1", "B=x y"]}),
        ('Env = "A=1;2|B="; EnvDelim = "|"', {"env": ["A=1;2", "B="]}),
        ("GPUNumber = 0; RequestMemory = 0", {"gpus": 0, "mem": None}),
        ('GPUModel = "Tesla K20m"; MICNumber = 1', {"gpus": 1, "gpu_model": "Tesla K20m", "mics": 1}),
        ("NodeNumber = 8; SMPGranularity = 2; HostSMPSize = 16", {"cpus": 2, "nodes": 4}),
        (
            'CERequirements = other.GPUMemory == "8G" && ContainerImage == "i"',
            {"gpu_mem": "8G", "image": "i"},
        ),
        (
            r'BatchExtraSubmitArgs = "#SBATCH --comment=\"a b\" -x n\nrank = 1"',
            {"native": ["--comment=a b", "-x", "n", "rank = 1"]},
        ),
        ('GPUModel = ""; CERequirements = GPUModel == "a" && GPUModel == "a"', {"gpu_model": "a"}),
        ("CERequirements = GPUNumber == 2", {"gpus": 2}),
        pytest.param(f"CERequirements = {'!' * 5000}a", {"gpus": 0}, id="deep"),
        ('BatchProject = "p"; uniquejobid = "CREAM1"; ClientJobId = "c"', {"account": "p", "name": "CREAM1"}),
        (
            'x509UserProxySubject = "/CN=A B"; x509UserProxyFQAN = "/cms/Role=NULL"',
            {"subject": "/CN=A B", "vo": "cms"},
        ),
        ('x509UserProxyFQAN = "/DC=org/CN=A,/atlas/Role=pilot,/x"', {"vo": "atlas"}),
        ('x509UserProxyFQAN = "/cms"; VirtualOrganisation = "dteam"', {"vo": "dteam"}),
    ],
)
def test_attributes(attributes, wanted):
    parts = read(attributes)
    facts = {**parts["options"], **parts["identity"], "command": parts["command"]}
    assert {name: facts.get(name) for name in wanted} == wanted


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ('GridType = ""', "GridType is missing"),
        ('Arguments = "\'a"', "Arguments: a single quote is not closed"),
        ('Environment = "HOME"', "Environment: 'HOME' is not of the form NAME=value"),
        ('TransferInput = "a/x, b/x"', "two files are named 'x'"),
        ('TransferOutput = "../x"', "TransferOutput: '../x' is not a file in the job's folder"),
        ('TransferOutputRemaps = "x"', "TransferOutputRemaps: 'x' is not of the form"),
        ('CERequirements = "a >"', "CERequirements: line 1, column 4"),
        pytest.param(f'TransferOutputRemaps = "a={"x" * 200_000}\\nb"', "is not of the form", id="long"),
        ('CERequirements = other.GPUMemory >= "8G"', "only in the form GPUMemory == value"),
        ('GPUModel = "a"; CERequirements = GPUModel == "b"', "GPUModel has another value"),
        ("WholeNodes = true", "WholeNodes: "),
    ],
)
def test_refusals(attributes, message):
    with pytest.raises(Refused) as refusal:
        read(attributes)
    assert message in str(refusal.value)


@examples(100)
@given(st.lists(WORDS, max_size=5))
def test_arguments_arrive_as_htcondor_splits_them(words):
    pytest.importorskip("htcondor2")  # It defines listToArgs.
    oracle = pytest.importorskip("classad2")
    ad = oracle.ClassAd({"words": words, "Arguments": oracle.ExprTree("listToArgs(words)")})
    sent = format_ad({"Cmd": "/bin/x", "GridType": "local", "Arguments": ad.eval("Arguments")})
    assert read(sent, "")["command"][1:] == words


@examples(400)
@given(damaged(CAPTURED, FILES))
def test_a_damaged_ad_is_a_sound_job_or_is_refused(text):
    try:
        parts = json.loads(json.dumps(read(text, "")))
    except Refused:
        return
    assert parse_options(parts["options"])["clean_env"]
    for path, _ in msgspec.convert(parts["sandbox"], Sandbox).outputs:
        assert not path.startswith("/") and ".." not in path.split("/")


@examples(200)
@given(st.lists(st.lists(WORDS.filter(bool), max_size=4), max_size=3), st.sampled_from(["\n", "\r\n"]))
def test_any_words_survive_the_wire(lines, ending):
    wire = "".join(" ".join(map(escape, words)) + ending for words in lines)
    assert list(read_lines(io.BytesIO(wire.encode()))) == lines


@examples(200)
@given(st.lists(WORDS | st.sampled_from(["\udc80", "\0"]), min_size=1))
def test_a_reply_keeps_its_number_of_fields(words):
    assert len(fields(format_line(words))) == len(words)


def test_a_huge_line_is_skipped_whole():
    huge = b"a" + b"\\" * (2 * MAX_LINE_BYTES + 1) + b"\nstill the same line\n"
    assert list(read_lines(io.BytesIO(huge + b"QUIT"))) == [None, ["QUIT"]]
