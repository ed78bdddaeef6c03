"""Slurm's job completion file, `jobcomp/filetxt`. It has what was asked for, so a model only if one was."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from gpuce.accounting.logs.format import CUT_OFF, RUN_TOGETHER, Damaged, Skipped
from gpuce.accounting.logs.slurm import NO_TIME, SlurmFormat
from gpuce.model.usage import RunUsage

# Between these parts stand the job's name and its folder, which may hold anything and are not escaped.
_JOB = re.compile(r"JobId=(\d+) UserId=([^(]*)\((\d+)\) ")
_RUN = re.compile(
    r" JobState=\S+ Partition=(\S*) TimeLimit=\S+ StartTime=(\S+) EndTime=(\S+)"
    r" NodeList=\S* NodeCnt=(\d+) ProcCnt=(\d+) WorkDir="
)
_REST = re.compile(
    r"\S* [TG]res=(\S*) Account=.* EligibleTime=\S+"
    r"(?: ArrayJobId=(\d+) ArrayTaskId=(\d+))?(?: (?:Het|Pack)JobId=(\d+) (?:Het|Pack)JobOffset=(\d+))?"
    r" DerivedExitCode=\S+ ExitCode=\d"
)
# More than a name and a folder can take.
_LONGEST_START = 1 << 16


class JobCompletions(SlurmFormat):
    name = "jobcomp"
    # A line of a job's name may start with `#`.
    comment_marks = "\x1a"

    @staticmethod
    def recognises(head: str) -> bool:
        return bool(re.search(rf"^ *{_JOB.pattern}", head, re.M))

    def records(self, blocks: Iterator[str]) -> Iterator[tuple[int, Any]]:
        """A line break in a job's name or folder carries its record over to the next line."""
        start, unfinished = 0, ""
        for number, line in super().records(blocks):
            if unfinished:
                if isinstance(line, Damaged) or line.startswith("JobId=") or len(unfinished) > _LONGEST_START:
                    yield start, unfinished
                else:
                    number, line = start, f"{unfinished.rstrip()} {line}"
                unfinished = ""
            if isinstance(line, Damaged) or (" DerivedExitCode=" in line and line[0] != "#"):
                yield number, line
            elif line.startswith("JobId="):
                start, unfinished = number, line
            elif line[0] != "#":
                yield number, line
        if unfinished:
            yield start, unfinished

    def parse(self, record: str) -> RunUsage | Skipped:
        if not (first := _JOB.match(record)):
            raise Damaged("it does not start with JobId and UserId")
        runs = _RUN.findall(record)
        if len(runs) > 1 or _JOB.search(record, 1):
            raise Damaged(RUN_TOGETHER)
        if not runs or not (rest := _REST.match(record.rpartition(" ReservationName=")[2])):
            raise Damaged(CUT_OFF)
        queue, start, end, nodes, cpus = runs[0]
        if nodes == "0" or start in NO_TIME:
            return Skipped.NOT_RUN
        resources, array, task, whole, part = rest.groups()
        if not (holdings := self.allocation(resources).holdings):
            return Skipped.NO_GPUS
        if "=" not in resources:
            # The old form counts for each node.
            holdings = tuple(one._replace(devices=one.devices * int(nodes)) for one in holdings)
        job = f"{array}_{task}" if array else f"{whole}+{part}" if whole else first[1]
        span = self.span(start, end)
        return RunUsage(
            *(self.system, job, self.target, first[2] or first[3], *span, queue),
            cpus=int(cpus),
            nodes=int(nodes),
            holdings=holdings,
            utc_offset=self.utc_offset(end, span[1]),
        )
