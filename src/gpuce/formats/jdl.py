"""CREAM's Job Description Language, and the plain single jobs of its relatives from the WMS and DIRAC."""

from __future__ import annotations

import re
import shlex
from collections.abc import Callable
from posixpath import basename

from gpuce.api.requests import GridJob
from gpuce.formats import jdlfiles
from gpuce.formats.attributes import Translation
from gpuce.formats.classad import MAX_CHARACTERS, parse_ad
from gpuce.formats.expressions import Record
from gpuce.model import parsers
from gpuce.model.errors import Refused

_SWEEP = "submit one plain job with --param"
_KINDS = {
    "dag": "a DAG is not one job; submit each node with --after",
    "collection": f"a collection is not one job; submit each node, or {_SWEEP}",
    "parametric": f"a parametric job is not one job; {_SWEEP}",
    "interactive": "an interactive job cannot be queued; use `gpuce run`",
}
_REFUSED = {
    "Parameters": _KINDS["parametric"],
    "CERequirements": "no site script reads it; use GPUModel and GPUMemory, or --mem, --time and --constraint",
    "OutputData": "gpuce registers nothing in a file catalogue; use OutputSandbox and OutputSandboxDestURI",
    "MyProxyServer": "gpuce does not renew proxies; leave it out, and use one that outlasts the job",
    "HLRLocation": "gpuce does not report to DGAS; leave it out",
}
# They steer a broker's choice of a site, or its bookkeeping.
_FOR_BROKERS = (
    *("Requirements", "Rank", "FuzzyRank", "RetryCount", "ShallowRetryCount", "UserTags", "ExpiryTime"),
    *("DataRequirements", "DataAccessProtocol", "InputData", "OutputSE", "AllowZippedISB", "LBAddress"),
    *("Site", "BannedSites", "Platform", "CPUTime", "Priority", "JobGroup", "LogLevel"),
)
_SANDBOX_SPELLING = {
    "inputs": "InputSandbox",
    "outputs": "OutputSandbox",
    "stdin": "StdInput",
    "prologue": "Prologue",
    "epilogue": "Epilogue",
    "evaluated": "a shell's syntax in Environment",
}
_DIRAC = re.compile(
    r"(?:^|[;\[])[ \t]*(?:JobName|JobGroup|OwnerGroup|Site|Tags|CPUTime|NumberOfProcessors|Parameters\.\w+)\s*=",
    re.IGNORECASE | re.MULTILINE,
)
_SHELL_SYNTAX = re.compile(r"[$`\\*?\[~#&|<>;()\n\r]")


def parse_jdl(text: str, source: str, find: Callable[[str], list[str]] = lambda path: [path]) -> GridJob:
    """The parts of a submission that the file gives. `find` expands a local path's variables and wildcards."""
    dirac = bool(_DIRAC.search(text, endpos=MAX_CHARACTERS))
    try:
        return _translate(Translation(Record(parse_ad(text)), _SANDBOX_SPELLING), find, dirac)
    except Refused as error:
        dialect = "\nThis file is in DIRAC's dialect, of which only plain single jobs with quoted text run."
        raise Refused(f"{source}: {error}{dialect if dirac else ''}") from None


def _translate(job: Translation, find: Callable[[str], list[str]], dirac: bool) -> GridJob:
    _refuse_the_impossible(job, dirac)
    job.read_devices(least=1)
    job.read_cores("CpuNumber", "NodeNumber", "NumberOfProcessors")
    job.copy({"QueueName": "queue", "JobName": "name"})
    job.set("target", "BatchSystem", job.get("BatchSystem", lambda name: parsers.word(name).lower()))
    for tag in job.each("Tags", parsers.text):
        if tag.lower() == "gpu":
            job.options["gpus"] = job.options["gpus"] or 1
        else:
            job.warnings.append(f"Tags: {tag!r} is for a broker, and has no effect")
    job.warnings += [f"{name} is for a broker, and has no effect" for name in _FOR_BROKERS if job.has(name)]

    sandbox = jdlfiles.read_sandbox(job, find)
    supplied = [name for name, _ in sandbox["inputs"]]
    command = _command(job, "Executable", "Arguments", supplied, in_image="image" in job.options)
    if not command and "image" not in job.options:
        raise Refused('Executable is missing; add a line such as Executable = "/bin/hostname";')
    job.options.setdefault("name", basename(job.text("Executable") or job.options["image"]))
    sandbox["prologue"] = _command(job, "Prologue", "PrologueArguments", supplied)
    sandbox["epilogue"] = _command(job, "Epilogue", "EpilogueArguments", supplied)
    programs = [
        _located(job, name, supplied, in_image=True) for name in ("Executable", "Prologue", "Epilogue")
    ]
    sandbox["programs"] = [name for name in supplied if f"./{name}" in programs]
    sandbox["stdin"] = _located(job, "StdInput", supplied)
    sandbox["evaluated"] = _read_environment(job)
    return job.parts(command, sandbox, {"subject": None, "vo": job.get("VirtualOrganisation", parsers.word)})


def _refuse_the_impossible(job: Translation, dirac: bool) -> None:
    for attribute, plain in ("Type", ["job"]), ("JobType", ["normal", "user"] if dirac else ["normal"]):
        for kind in job.each(attribute, parsers.text):
            if (name := kind.strip().lower()) not in plain:
                raise Refused(f"{attribute}: {_KINDS.get(name, f'{kind!r} is not {plain[0].title()}')}")
    for attribute, why in _REFUSED.items():
        if job.has(attribute):
            raise Refused(f"{attribute}: {why}")
    job.accept(["PerusalTimeInterval", "PerusalFilesDestURI", "PerusalListFileURI"])
    if job.get("PerusalFileEnable", parsers.switch):
        raise Refused(
            "PerusalFileEnable: files are not sent while a job runs; follow it with `gpuce logs -f`"
        )
    # The WMS writes -1 for no limit.
    if job.get("MaxOutputSandboxSize", lambda size: size != -1):
        raise Refused("MaxOutputSandboxSize: gpuce never cuts an output file short; leave it out")
    for attribute in ("Arguments", "StdOutput", "StdError", "OutputSandbox") if dirac else ():
        for text in job.each(attribute, parsers.text):
            if found := re.search(r"(?<!\+)%[jn]\b|%\(\w+\)s", text):
                raise Refused(f"{attribute}: gpuce does not fill in {found[0]}; {_SWEEP}")


def _located(job: Translation, attribute: str, supplied: list[str], in_image: bool = False) -> str | None:
    """A file that is on the node already, or that the input sandbox brings."""
    if (path := job.text(attribute)) is None:
        return None
    if (name := path.strip().removeprefix("./")) in supplied:
        return f"./{name}"
    if path.endswith("/") or re.search(r"[*?]", path):
        raise Refused(f"{attribute}: {path!r} must name one file, with no wildcard")
    if not (path.startswith(("/", "$")) or in_image):
        raise Refused(
            f"{attribute}: {path!r} is not the name of a file in InputSandbox; "
            "list it there and give its bare name, or give its full path on the node"
        )
    return path


def _command(
    job: Translation, attribute: str, arguments: str, supplied: list[str], in_image: bool = False
) -> list[str]:
    """Arguments are a shell's command line. A shell comes between only if it would have work to do."""
    program, line = _located(job, attribute, supplied, in_image), job.text(arguments) or ""
    try:
        words = shlex.split(line)
    except ValueError as error:
        raise Refused(f"{arguments}: a shell could not read this ({str(error).lower()})") from None
    if program is None:
        if line and not in_image:
            raise Refused(f"{attribute} is missing, and {arguments} needs it")
        return words
    if program.startswith("$") or _SHELL_SYNTAX.search(line):
        word = f'"{program}"' if program.startswith("$") else shlex.quote(program)
        return ["/bin/sh", "-c", f"{word} {line}".rstrip()]
    return [program, *words]


def _read_environment(job: Translation) -> list[str]:
    """Returns the names of the variables whose values need a shell."""
    variables = job.each("Environment", _variable)
    if version := job.text("MWVersion"):
        variables.append(("EDG_MW_VERSION", version))
    values: dict[str, str] = {}
    for name, value in variables:
        if values.setdefault(name, value) != value:
            raise Refused(f"Environment: {name} is given twice; give its whole value once")
    job.set("env", "Environment", [f"{name}={value}" for name, value in values.items()])
    return [name for name, value in values.items() if re.search(r"""[$`\\'"]""", value)]


def _variable(entry: object) -> tuple[str, str]:
    name, equals, value = parsers.text(entry).partition("=")
    if not equals or not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name.strip()):
        raise ValueError(f"{name[:60]!r} does not start an entry of the form NAME=value")
    try:
        words = shlex.split(value)
    except ValueError as error:
        raise ValueError(f"a shell could not read {name.strip()}'s value ({str(error).lower()})") from None
    if len(words) > 1 and re.search(r"""['"\\]""", value) and not re.search(r"`|\$[({]", value):
        raise ValueError(f"a shell would run part of {name.strip()}'s value; put the whole value in quotes")
    return name.strip(), value.strip()
