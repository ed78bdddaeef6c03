"""Slurm's `sacct --parsable2`, with its header and whichever columns were asked for."""

from __future__ import annotations

import re
from collections.abc import Iterator

from gpuce.accounting.logs.format import CUT_OFF, Damaged, ImportOptions, Skipped, clock_seconds
from gpuce.accounting.logs.sacct_rows import SacctTable, Values
from gpuce.accounting.logs.slurm import NO_TIME, SlurmFormat
from gpuce.model.errors import Refused
from gpuce.model.usage import UNKNOWN_USER, RunUsage

COMMAND = "sacct -a -D -P -S 2027-01-01 -o JobID,User,Partition,AllocTRES,TotalCPU,ElapsedRaw,Start,End"
_HEADER = re.compile(r"^ *(?=\w+\|)(?:\w+\|)*JobID(?:Raw)?(?:\|\w*)* *$", re.M)
# Aligned with spaces, as without -P, or saved again as a table.
_OTHER_HEADER = re.compile(r'^(?=.*\bJobID(?:Raw)?\b)(?=.*\b(?:End|State)\b)[\w ",;\t|]+$', re.M)
_NEEDED = "End", "Start or ElapsedRaw or Elapsed", "AllocTRES or AllocGRES"
_WANTED = {
    *("JobID", "JobIDRaw", "User", "UID", "Partition", "AllocTRES", "AllocGRES"),
    *("Start", "End", "ElapsedRaw", "Elapsed", "Suspended", "TotalCPU"),
}
_STEP = re.compile(r"([\d_+]+)\.([A-Za-z]+|\d+(?:\+\d+)?)")
_ONLY_RAW = "took JobIDRaw for JobID, so an array's task counts twice if gpuce ran it or another log has it"
_RESAVED = "as if a spreadsheet had saved it as a number; import sacct's own output"


class Sacct(SlurmFormat):
    name = "sacct"
    # A line of a job's text may start with `#`.
    comment_marks = "\x1a"

    def __init__(self, options: ImportOptions) -> None:
        super().__init__(options)
        self._last_job = ""

    @staticmethod
    def recognises(head: str) -> bool:
        return "JobID" in head and bool(_HEADER.search(head) or _OTHER_HEADER.search(head))

    def records(self, blocks: Iterator[str]) -> Iterator[tuple[int, Values | Damaged]]:
        table: SacctTable | None = None
        for number, line in super().records(blocks):
            if isinstance(line, Damaged):
                yield from self._finish(table)
                yield number, line
                continue
            cells = line.rstrip().split("|")
            if "JobID" in line and _HEADER.match(line):
                yield from self._finish(table)
                table = _table(cells)
            elif table is None:
                if _OTHER_HEADER.match(line):
                    raise Refused(
                        "its columns are not divided by a bare `|`. sacct cuts values short unless it is given -P, "
                        f"and a spreadsheet changes them; make the file with `{COMMAND}`"
                    )
                if line[0] != "#":
                    yield number, Damaged("it comes before sacct's header")
            elif line[-1] != "\n" and table.columns[-1] == "AllocTRES" and "node=" not in cells[-1]:
                yield number, Damaged(CUT_OFF)
            elif line[0] != "#" and (row := table.plain(cells)):
                yield number, row
            else:
                yield from table.add(number, line, cells)
        yield from self._finish(table)

    def parse(self, row: Values) -> RunUsage | Skipped | None:
        job = row["JobID"] if "JobID" in row else row["JobIDRaw"]
        if "." in job and self._is_step(job, row):
            return None
        self._last_job = job
        resources = row.get("AllocTRES") or row.get("AllocGRES", "")
        if row["End"] in NO_TIME or row.get("Start") in NO_TIME or row.get("AllocTRES") == "":
            return Skipped.NOT_RUN
        holdings, cpus, nodes = self.allocation(resources)
        if not (holdings := holdings or self.allocation(row.get("AllocGRES", "")).holdings):
            return Skipped.NO_GPUS
        elapsed = row.get("ElapsedRaw") or row.get("Elapsed")
        # A suspended job keeps its GPUs.
        seconds = clock_seconds(elapsed) + clock_seconds(row.get("Suspended", "0")) if elapsed else None
        if "Start" in row or seconds is None:
            start, end = self.span(row["Start"], row["End"], seconds)
        else:
            end = self.moments(row["End"])[0]
            start = end - seconds
        if "JobID" not in row:
            self.assumed[_ONLY_RAW] += 1
        user = row.get("User") or row.get("UID") or UNKNOWN_USER
        return RunUsage(
            *(self.system, job.removesuffix(".0"), self.target, user, start, end, row.get("Partition")),
            cpus=cpus,
            nodes=nodes,
            # With -X, sacct gives 0 for every job.
            cpu_seconds=clock_seconds(row.get("TotalCPU") or "0") or None,
            holdings=holdings,
            utc_offset=self.utc_offset(row["End"], end),
        )

    def _is_step(self, job: str, row: Values) -> bool:
        """`101.0` is the first step of job 101, or that job itself after a program took its id for a number."""
        if not (step := _STEP.fullmatch(job)):
            raise Damaged(f"its id is {job:.40}, {_RESAVED}")
        if step[2] != "0" or step[1] == self._last_job or not step[1].isdecimal():
            return True
        # A step has none of these.
        if (
            row.get("User")
            or row.get("UID")
            or row.get("Partition")
            or "billing=" in row.get("AllocTRES", "")
        ):
            return False
        if job != self._last_job:
            raise Damaged(f"{job} is a step without its job, or is a job's id, {_RESAVED}")
        return True

    def _finish(self, table: SacctTable | None) -> Iterator[tuple[int, Values | Damaged]]:
        if table:
            yield from table.finish()
            if table.searched:
                self.assumed["took a surplus `|` or line break to be part of its text"] += table.searched
                table.searched = 0


def _table(columns: list[str]) -> SacctTable:
    if missing := [need for need in _NEEDED if not set(need.split(" or ")) & set(columns)]:
        raise Refused(f"sacct's output lacks the column {missing[0]}; make it with `{COMMAND}`")
    return SacctTable(columns, _WANTED)
