"""Accounting logs of any length in each format, made by numbering one GPU job's record."""

import json
import textwrap
from pathlib import Path
from typing import NamedTuple

RECORDED = Path(__file__).parents[1] / "accounting/recorded"


class Sample(NamedTuple):
    # `@ID@` stands for the job's number.
    template: str
    head: str = ""
    between: str = ""
    tail: str = ""

    def record(self, number):
        return self.template.replace("@ID@", str(number))

    def pieces(self, numbers):
        yield self.head
        for place, number in enumerate(numbers):
            yield self.between * bool(place) + self.record(number)
        yield self.tail

    def text(self, numbers):
        return "".join(self.pieces(numbers))


def _line(name, holding, numbered):
    line = next(line for line in (RECORDED / name).read_text().splitlines() if holding in line)
    return Sample(line.replace(holding, numbered) + "\n")


def _json(record, key, **options):
    return json.dumps({**record, key: "@ID@"}, **options).replace('"@ID@"', "@ID@")


(_AD,) = json.loads((RECORDED / "condor_history.json").read_text())
_SLURM_JOB = json.loads((RECORDED / "sacct.json").read_text())["jobs"][0]
_LONG_AD = "".join(f"{name} = {json.dumps(value)}\n" for name, value in _AD.items())
# These two follow the systems' manuals, since no record of a GPU job is at hand.
_LSF = (
    '"JOB_FINISH" "10.1" 1798181200 @ID@ 4242 33554434 2 1798177590 0 0 1798177600 "alice" "gpu" "" "" "" "head"'
    ' "/home/alice" "" "" "" "1798177590.1" 0 2 "n1" "n1" 64 60.0 "train" "echo ""a b""" 3000.5 12.0'
    + " 0"
    * 17
    + ' "" "default" 0 2 "" "" 0 2048 0 "" "" "" "" 0 "" 0 "" -1 "" "" "" "" -1 "" "" 16 "" 1798177600 "" ""'
    ' 1 1032 "0" 0 -1 0 1024 "select[ngpus>0] rusage[ngpus_physical=2.00/host] " "" -1 "" -1 0 "" 0 0 "" 3600\n'
)
_CLUSTER_SCHEDULER = {
    "start_time": 1798177600000000,
    "end_time": 1798181200000000,
    "owner": "alice",
    "qname": "gpu.q",
    "slots": 1,
    "category": "-l gpu=2",
    "usage": {"rusage": {"ru_maxrss": 2048}, "usage": {"cpu": 3012.5}},
}

SAMPLES = {
    "sacct": Sample(
        "@ID@|alice|gpu|billing=1,cpu=1,gres/gpu:a100=2,gres/gpu=2,mem=100M,node=1|50:12.500|3600"
        "|2026-12-25T05:00:00|2026-12-25T06:00:00\n",
        head="JobID|User|Partition|AllocTRES|TotalCPU|ElapsedRaw|Start|End\n",
    ),
    "sacct-json": Sample(
        textwrap.indent(_json(_SLURM_JOB, "job_id", indent=2), "    "),
        '{\n  "jobs": [\n',
        ",\n",
        "\n  ]\n}\n",
    ),
    "jobcomp": _line("jobcomp.txt", "JobId=2 ", "JobId=@ID@ "),
    "torque": _line("torque.txt", ";E;0.", ";E;@ID@."),
    "openpbs": _line("openpbs.txt", ";E;1.", ";E;@ID@."),
    "lsf": Sample(_LSF),
    "gridengine": _line("gridengine.txt", ":job.sh:1:", ":job.sh:@ID@:"),
    "gridengine-jsonl": Sample(_json(_CLUSTER_SCHEDULER, "job_number") + "\n"),
    "htcondor": Sample(
        _LONG_AD.replace("ClusterId = 4", "ClusterId = @ID@") + "*** ClusterId = @ID@ ProcId = 0\n"
    ),
    "htcondor-json": Sample(_json(_AD, "ClusterId", indent=2), "[\n", "\n,\n", "\n]\n"),
    "htcondor-jsonl": Sample(_json(_AD, "ClusterId") + "\n"),
}
