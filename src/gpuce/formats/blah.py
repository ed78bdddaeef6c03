"""The submit ad of the BLAH protocol."""

from __future__ import annotations

import re
import shlex
from collections.abc import Callable, Iterator
from posixpath import basename, join, normpath
from typing import Any

from gpuce.api.options import OptionName
from gpuce.api.requests import GridIdentity, GridJob, SandboxRequest
from gpuce.formats.attributes import CONTAINER_OPTIONS, DEVICE_OPTIONS, Translation
from gpuce.formats.classad import Node, parse_ad, parse_expression
from gpuce.formats.expressions import Record
from gpuce.formats.jdlfiles import as_path, check_distinct, name_of
from gpuce.formats.text import split_lines
from gpuce.model import parsers
from gpuce.model.errors import Refused
from gpuce.model.sandbox import inner_path, scheme_of

# Their names in the job's folder.
PROXY, _STDIN = ".x509_proxy", ".stdin"
_SANDBOX_SPELLING = {
    "inputs": "files to copy (StageCmd, TransferInput or x509UserProxy)",
    "outputs": "TransferOutput",
    "stdin": "In",
}
_STREAMS: dict[str, OptionName] = {"Out": "stdout", "Err": "stderr"}
_AMOUNTS: dict[str, tuple[OptionName, str]] = {"RequestMemory": ("mem", "M"), "BatchRuntime": ("time", "s")}
# They describe the client or the site, and ask for nothing.
_DESCRIPTIVE = ("GridResource", "JobDirectory", "HostSMPSize", "ceid", "edg_jobid")


class NoCommand(Refused):
    """The protocol has an error code for this."""


def parse_submit_ad(text: str, folder: str, runnable: Callable[[str], bool]) -> GridJob:
    """The parts of a submission. `folder` is the server's, and `runnable` says whether a path is executable."""
    job = Translation(Record(parse_ad(text)), _SANDBOX_SPELLING)
    job.accept(_DESCRIPTIVE)
    if (target := job.get("GridType", parsers.word)) is None:
        raise Refused('GridType is missing; it names the target, as in GridType = "slurm"')
    if (program := job.text("Cmd")) is None:
        raise NoCommand("Cmd is missing; it names the program to run")
    job.set("target", "GridType", target.lower())
    _read_resources(job)
    names = [job.text(name) for name in ("uniquejobid", "ClientJobId")]
    job.options["name"] = next(filter(None, names), basename(program))
    job.set("env", "Environment", _either(job, "Environment", _new_variables, "Env", _old_variables(job)))

    job.options["cwd"] = folder = join(folder, job.text("Iwd") or "")
    for attribute, option in _STREAMS.items():
        job.set(option, attribute, job.get(attribute, lambda path: join(folder, parsers.text(path))))
    # By source, so that a file which is named twice is copied once.
    inputs = {_place(source, folder): name_of(source) for source in job.get("TransferInput", _listed) or []}
    sandbox: SandboxRequest = {"outputs": _read_outputs(job, folder)}
    if (staged := job.get("StageCmd", parsers.switch)) is None:
        # A program that can run where it is may need the files beside it.
        staged = "image" in job.options or not (program.startswith("/") and runnable(program))
    if staged:
        sandbox["programs"] = [name_of(program)]
        inputs[join(folder, program)] = name_of(program)
        program = f"./{name_of(program)}"
    elif "/" in program:
        program = join(folder, program)
    check_distinct("Cmd and TransferInput", list(inputs.values()))
    sandbox["inputs"] = [(name, source) for source, name in inputs.items()]
    if (stdin := job.text("In")) and stdin != "/dev/null":
        sandbox["stdin"] = _STDIN
        sandbox["inputs"].append((_STDIN, join(folder, stdin)))
    if (proxy := job.text("x509UserProxy")) and proxy != "/dev/null":
        sandbox["proxy"] = PROXY
        sandbox["inputs"].append((PROXY, join(folder, proxy)))
    arguments = _either(job, "Arguments", _new_words, "Args", lambda text: parsers.text(text).split())
    return job.parts([program, *arguments], sandbox, _read_identity(job))


def _read_resources(job: Translation) -> None:
    _adopt_requirements(job)
    # HTCondor passes on `request_gpus = 0`.
    job.read_devices(least=0)
    job.read_cores("NodeNumber")
    job.copy({"Queue": "queue", "BatchProject": "account"})
    for attribute, (option, unit) in _AMOUNTS.items():
        if amount := job.get(attribute, parsers.whole(0, 300_000_000)):
            job.set(option, attribute, f"{amount}{unit}")
    job.set("native", "BatchExtraSubmitArgs", job.get("BatchExtraSubmitArgs", _native_arguments) or None)


def _adopt_requirements(job: Translation) -> None:
    """HTCondor sends attributes that BLAH does not know as tests in CERequirements, such as `GPUMemory == "8G"`."""
    if not job.has("CERequirements"):
        return
    node = job.ad.nodes["cerequirements"]
    if node.data == "string":
        try:
            node = parse_expression(job.text("CERequirements") or "")
        except Refused as error:
            raise Refused(f"CERequirements: {error}") from None
    ours = {name.lower(): name for name in (*DEVICE_OPTIONS, *CONTAINER_OPTIONS, "GPUNumber", "MICNumber")}
    ignored = []
    for test in _conjuncts(node):
        trees = test.iter_subtrees_topdown()  # type: ignore[no-untyped-call]
        names = [tree.children[-1] for tree in trees if tree.data in ("name", "member")]
        subject = str(names[0]) if names else "a test"
        key = subject.lower()
        parts: list[Any] = test.children
        is_equality = test.data == "chain" and len(parts) == 3 and parts[1] == "=="
        if key not in ours:
            ignored.append(subject[:60])
        elif not (is_equality and parts[0].data in ("name", "member")):
            raise Refused(f"CERequirements: gpuce can honour {subject} only in the form {subject} == value")
        elif job.has(ours[key]) and not _same_literal(job.ad.nodes[key], parts[2]):
            raise Refused(f"CERequirements: {subject} has another value already; give it once")
        else:
            job.ad.nodes[key] = parts[2]
    if ignored:
        job.warnings.append(f"CERequirements: no site script reads {', '.join(ignored[:20])}")


def _same_literal(one: Node, other: Node) -> bool:
    return one.data in ("string", "number") and one == other


def _conjuncts(node: Node) -> Iterator[Node]:
    if node.data != "both":
        yield node
    else:
        parts: list[Any] = node.children
        for part in parts:
            yield from _conjuncts(part)


def _place(path: str, folder: str) -> str:
    return as_path(path) if scheme_of(path) else join(folder, path)


def _read_outputs(job: Translation, folder: str) -> list[tuple[str, str | None]]:
    paths = job.get("TransferOutput", lambda text: [inner_path(path) for path in _listed(text)]) or []
    check_distinct("TransferOutput", list(set(paths)))
    remaps = job.get("TransferOutputRemaps", _remaps) or {}
    return [(path, _place(remaps.get(path) or remaps.get(basename(path), path), folder)) for path in paths]


def _read_identity(job: Translation) -> GridIdentity:
    subject = job.get("x509UserProxySubject", parsers.word)
    named = [job.get(name, parsers.word) for name in ("VirtualOrganisation", "x509UserProxyVOName")]
    for attribute in "x509UserProxyFirstFQAN", "x509UserProxyFQAN":
        # HTCondor puts the subject before the FQANs, with commas between.
        for fqan in job.get(attribute, _listed) or ():
            named += re.findall(r"^/([^/=]+)(?:/|$)", fqan)
    return {"subject": subject, "vo": next(filter(None, named), None)}


def _either(
    job: Translation,
    new: str,
    read_new: Callable[[Any], list[str]],
    old: str,
    read_old: Callable[[Any], list[str]],
) -> list[str]:
    job.accept([old])
    return job.get(new, read_new) or job.get(old, read_old) or []


def _new_words(value: object) -> list[str]:
    """White space separates, single quotes group, and within them `''` is a quote."""
    if (text := parsers.text(value)).count("'") % 2:
        raise ValueError("a single quote is not closed; within quotes, write '' for one")
    words = re.findall(r"(?:'[^']*'|[^' \t\r\n])++", text)
    return [re.sub(r"'((?:[^']|'')*+)'", lambda quoted: quoted[1].replace("''", "'"), word) for word in words]


def _new_variables(value: object) -> list[str]:
    return _assignments(_new_words(value))


def _old_variables(job: Translation) -> Callable[[object], list[str]]:
    separator = job.text("EnvDelim") or ";"
    return lambda value: _assignments([entry.lstrip() for entry in parsers.text(value).split(separator)])


def _assignments(entries: list[str]) -> list[str]:
    for entry in filter(None, entries):
        if parsers.variable(entry)[1] is None:
            raise ValueError(f"{entry[:60]!r} is not of the form NAME=value")
    return list(filter(None, entries))


def _listed(value: object) -> list[str]:
    return [item.strip() for item in parsers.text(value).split(",") if item.strip()]


def _remaps(value: object) -> dict[str, str]:
    """`name=new;...`, where a backslash makes the next character plain."""
    remaps = {}
    for entry in re.findall(r"(?:\\.|[^\\;])++", parsers.text(value)):
        if pair := re.fullmatch(r"((?:\\.|[^\\=])++)=(.+)", entry.strip()):
            name, new = (re.sub(r"\\(.)", r"\1", side.strip()) for side in pair.groups())
            remaps[normpath(name)] = new
        elif entry.strip():
            raise ValueError(f"{entry[:60]!r} is not of the form name=new_name")
    return remaps


def _native_arguments(value: object) -> list[str]:
    """The stock server pastes these lines into its script, as in `#SBATCH --exclusive`."""
    arguments = []
    for line in split_lines(parsers.text(value).replace("\\n", "\n")):
        line = re.sub(r"^#\S+\s+(?=-)", "", line.strip())
        arguments += shlex.split(line) if line.startswith("-") else [line] * bool(line)
    return [parsers.word(argument) for argument in arguments]
