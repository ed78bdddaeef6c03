import json

import msgspec
import pytest
from hypothesis import given

from gpuce.formats.jdl import parse_jdl
from gpuce.formats.options import parse_options
from gpuce.formats.text import decode
from gpuce.model.errors import Refused
from gpuce.model.sandbox import Sandbox
from tests.support.fuzz import damaged, examples

EVERYTHING = """[
  Executable = "run.sh"; Arguments = "-n 'a b'"; StdInput = "in"; StdOutput = "logs/out"; StdError = "err";
  InputSandbox = {"bin/run.sh", "file:///data/in", "https://example.org/a%20b?x=1"};
  OutputSandbox = {"logs/out", "*.dat"}; OutputSandboxBaseDestURI = "file:///results";
  Environment = {"A = 1", "B=$A:x"}; MWVersion = "3"; Prologue = "/bin/true"; Epilogue = "$HOME/end";
  GPUNumber = 2; GPUModel = "Tesla K20m"; GPUMemory = "4G"; GPUMode = "default"; GPUVendor = "nvidia";
  MICNumber = 1; CpuNumber = 8; SMPGranularity = 4; BatchSystem = "PBS"; QueueName = "gpu";
  ContainerImage = "cuda:12"; ContainerRuntime = "podman"; ContainerMounts = {"/data:ro"};
  VirtualOrganisation = "dteam";
]"""


def read(attributes, executable='Executable = "/bin/x";'):
    return parse_jdl(executable + attributes, "job.jdl")


def test_every_attribute_has_its_place():
    parts = parse_jdl(EVERYTHING, "job.jdl")
    assert parts["command"] == ["./run.sh", "-n", "a b"]
    assert parts["options"] == {
        "name": "run.sh",
        "stdout": "logs/out",
        "stderr": "err",
        "target": "pbs",
        "queue": "gpu",
        "gpus": 2,
        "gpu_model": "Tesla K20m",
        "gpu_mem": "4G",
        "gpu_mode": "default",
        "gpu_vendor": "nvidia",
        "mics": 1,
        "cpus": 4,
        "nodes": 2,
        "image": "cuda:12",
        "runtime": "podman",
        "mount": ["/data:ro"],
        "clean_env": True,
        "env": ["A=1", "B=$A:x", "EDG_MW_VERSION=3"],
    }
    assert msgspec.convert(parts["sandbox"], Sandbox) == Sandbox(
        inputs=(("run.sh", "bin/run.sh"), ("in", "/data/in"), ("a b", "https://example.org/a%20b?x=1")),
        outputs=(("logs/out", "/results/"), ("*.dat", "/results/")),
        programs=("run.sh",),
        stdin="./in",
        prologue=("/bin/true",),
        epilogue=("/bin/sh", "-c", '"$HOME/end"'),
        evaluated=("B",),
        keep_paths=False,
    )
    assert (parts["identity"], parts["warnings"]) == ({"subject": None, "vo": "dteam"}, [])


@pytest.mark.parametrize(
    "saved",
    [
        EVERYTHING.replace("GPU", "gpu").replace("Sandbox", "SANDBOX").encode(),
        EVERYTHING.strip("[]").encode(),
        ('# "a\n// b\n/* c\n] */' + EVERYTHING.replace(";\n", "; # it's\n") + ";").encode(),
        EVERYTHING.replace('"}', '",}').replace("2;", "(7 - 1) / 3;;").encode(),
        EVERYTHING.replace("-n ", "-n\n").replace("\n", "\r\n").encode("utf-8-sig"),
        EVERYTHING.replace(" = ", "\u00a0=\t").encode("utf-16"),
    ],
    ids=["case", "bare", "comments", "commas", "windows", "utf-16"],
)
def test_a_file_as_people_save_it_means_the_same(saved):
    assert parse_jdl(decode(saved, "job.jdl"), "job.jdl") == parse_jdl(EVERYTHING, "job.jdl")


@pytest.mark.parametrize(
    ("attributes", "wanted"),
    [
        ("", {"gpus": 0}),
        ('GPUModel = ""; GPUNumber = ""; QueueName = {}; OutputData = {}', {"gpus": 0, "queue": None}),
        ('GPUModel = "a100"', {"gpus": 1}),
        ('GPUMode = "Exclusive_Process"', {"gpus": 1}),
        ("MICNumber = 2", {"gpus": 0, "mics": 2}),
        ("each = 2; GPUNumber = each * 2.0", {"gpus": 4}),
        ("NodeNumber = 2", {"cpus": 2, "nodes": None}),
        ("NodeNumber = 2; CpuNumber = 3; WholeNodes = false", {"cpus": 3}),
        ("CpuNumber = 5; HostNumber = 2", {"cpus": 3, "nodes": 2}),
        ('Tags = {"GPU"}; NumberOfProcessors = 4; JobName = "n"', {"gpus": 1, "cpus": 4, "name": "n"}),
    ],
)
def test_resources(attributes, wanted):
    assert {name: read(attributes)["options"].get(name) for name in wanted} == wanted


@pytest.mark.parametrize("value", ["a b", "$B c", "'a b'", "$(echo 'a' b)", "`echo 'a' b`", "${B:-'a' b}"])
def test_a_variables_value_may_have_spaces(value):
    assert read(f'Environment = "A={value}"')["options"]["env"] == [f"A={value}"]


def test_a_container_needs_no_executable_of_ours():
    assert read('ContainerImage = "i"; Arguments = "-v"', "")["command"] == ["-v"]
    assert read('ContainerImage = "i"; Executable = "python"', "")["command"] == ["python"]


def test_what_has_no_effect_gets_a_warning():
    assert read("GPUNumer = 2; Rank = -other.Time; CpuNumber = 1; cpunumber = 2")["warnings"] == [
        "Rank is for a broker, and has no effect",
        "GPUNumer is not a known attribute, and has no effect; did you mean GPUNumber?",
        "cpunumber is given more than once, and the last counts",
    ]
    assert len(read("".join(f"x{n} = 1;" for n in range(500)))["warnings"]) == 21


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ("GPUNumber = 0", "GPUNumber: 0 is not between 1 and"),
        ("GPUNumber = 1.5", "GPUNumber: 1.5 is not a whole number"),
        ("GPUNumber = true", "GPUNumber: True is not a whole number"),
        ("GPUNumber = {1}", "GPUNumber: a list"),
        ('GPUMode = "fast"', "GPUMode: 'fast' is not one of default, exclusive_process"),
        ("GPUMemory = 16", "GPUMemory: 16 is not a size"),
        ("StdOutput = std.out", "StdOutput: std.out is not defined; if it is text, put it in double quotes"),
        ('Executable = ""', "Executable is missing"),
        ('Executable = "run.sh"', "Executable: 'run.sh' is not the name of a file in InputSandbox"),
        ('Executable = "/bin/*"', "no wildcard"),
        ('Arguments = "it\'s"', "Arguments: a shell could not read this"),
        ('PrologueArguments = "x"', "Prologue is missing"),
        ('Environment = {"A"}', "Environment: 'A' does not start an entry of the form NAME=value"),
        ('Environment = {"A=1", "A=$A:2"}', "Environment: A is given twice"),
        ("""Environment = "A=say 'hi'" """, "Environment: a shell would run part of A's value"),
        ('OutputSandbox = {"a", "a"}; OutputSandboxDestURI = {"file:///b", "file:///c"}', "named 'a'"),
        ('StdOutput = "/tmp/out"', "StdOutput: '/tmp/out' is not a file in the job's folder"),
        ('StdOutput = "a/log"; StdError = "b/log"', "two files are named 'log'"),
        ('OutputSandbox = {"a/../../b"}', "OutputSandbox: 'a/../../b' is not a file in the job's folder"),
        ('InputSandbox = {"a/x", "https://example.org/x"}', "InputSandbox: two files are named 'x'"),
        ('InputSandbox = "file://data/x"', "three slashes"),
        ('InputSandbox = "*"; InputSandboxBaseURI = "https://example.org"', "wildcard"),
        ('OutputSandbox = {"a", "b"}; OutputSandboxDestURI = "file:///a"', "one URI for each"),
        ('OutputSandbox = "*"; OutputSandboxDestURI = "file:///a"', "a wildcard needs"),
        ('OutputSandboxDestURI = "file:///a"; OutputSandboxBaseDestURI = "file:///"', "exclude each other"),
        ('OutputSandboxBaseDestURI = "results"', "OutputSandboxBaseDestURI: 'results' is not a URI"),
        ('OutputSandboxBaseDestURI = "https://example.org?DN=/CN=x"', "?DN="),
        ("SMPGranularity = 2; HostNumber = 2", "exclude each other"),
        ("CpuNumber = 1; HostNumber = 2", "HostNumber: 2 hosts cannot share"),
        pytest.param(
            f'a = "{"x" * 9999}"; Tags = {{{"a," * 99}}}', "Tags: its items come to more", id="large"
        ),
        ('JobType = "MPICH"', "JobType: 'MPICH' is not Normal"),
        ('CERequirements = "other.X > 5"', "CERequirements: "),
        ('OutputData = {[OutputFile = "a"]}', "OutputData: "),
        ('MyProxyServer = "example.org"', "MyProxyServer: "),
        ('HLRLocation = "example.org"', "HLRLocation: "),
        ("MaxOutputSandboxSize = 100", "MaxOutputSandboxSize: "),
        ('JobName = "n"; StdOutput = "out_%j"', "does not fill in %j"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(attributes, message):
    with pytest.raises(Refused, match=r"^job\.jdl: ") as refusal:
        read(attributes)
    assert message in str(refusal.value)


@examples(400)
@given(damaged(EVERYTHING))
def test_a_damaged_file_is_a_sound_job_or_is_refused(text):
    try:
        parts = json.loads(json.dumps(parse_jdl(text, "job.jdl")))
    except Refused:
        return
    options, sandbox = parse_options(parts["options"]), msgspec.convert(parts["sandbox"], Sandbox)
    for path in (
        options.get("stdout", "x"),
        options.get("stderr", "x"),
        *(path for path, _ in sandbox.outputs),
    ):
        assert not path.startswith("/") and ".." not in path.split("/")


def test_an_attribute_that_an_expression_uses_is_not_said_to_have_no_effect():
    text = 'Executable = "/bin/true"; Pairs = 2; spare = 1; GPUNumber = 2 * pairs;'
    parts = parse_jdl(text, "job.jdl", lambda pattern: [pattern])
    assert parts["options"]["gpus"] == 4
    assert parts["warnings"] == ["spare is not a known attribute, and has no effect"]
