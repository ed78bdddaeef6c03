"""Slurm's `sacct --parsable2`, with its header and whichever columns were asked for."""

from __future__ import annotations

import re

from gpuce.accounting.logs.format import CUT_OFF, Damaged, Options, Skipped, clock_seconds
from gpuce.accounting.logs.slurm import NO_TIME, SlurmFormat
from gpuce.model.errors import Refused
from gpuce.model.usage import Usage

COMMAND = "sacct -a -D -P -S 2027-01-01 -o JobID,User,Partition,AllocTRES,TotalCPU,ElapsedRaw,Start,End"
_HEADER = re.compile(r"^ *(?:\w+\|)*JobID(?:Raw)?(?:\|\w*)+ *$|^ *JobID +\w[\w ]*\n *-{4,} -", re.M)
_NEEDED = "JobID", "End", "Start or ElapsedRaw or Elapsed", "AllocTRES or AllocGRES"
# sacct does not escape a `|` in these.
_FREE_TEXT = {"JobName", "Comment", "AdminComment", "SystemComment", "Constraints", "WorkDir", "SubmitLine"}


class Sacct(SlurmFormat):
    name = "sacct"

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._columns: list[str] = []

    @staticmethod
    def recognises(head: str) -> bool:
        return bool(_HEADER.search(head))

    def parse(self, record: str) -> Usage | Skipped | None:
        cells = record.rstrip().split("|")
        if "JobID" in record and _HEADER.match(record):
            self._columns = cells
            if missing := [need for need in _NEEDED if not set(need.split(" or ")) & set(cells)]:
                raise Refused(f"sacct's output lacks the column {missing[0]}; make it with `{COMMAND}`")
            return None
        if not self._columns and record.startswith("JobID "):
            raise Refused(f"sacct cuts values short unless it is given -P; make the file with `{COMMAND}`")
        if not self._columns:
            raise Damaged("it comes before sacct's header")
        row = self._row(cells)
        resources = row.get("AllocTRES") or row.get("AllocGRES", "")
        if record[-1] != "\n" and self._columns[-1] == "AllocTRES" and "node=" not in resources:
            raise Damaged(CUT_OFF)
        if "." in row["JobID"]:
            return None  # A step, within its job's allocation.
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
        user = row.get("User") or row.get("UID") or "unknown"
        return Usage(
            *(self.system, row["JobID"], self.target, user, start, end, row.get("Partition")),
            cpus=cpus,
            nodes=nodes,
            # With -X, sacct gives 0 for every job.
            cpu_seconds=clock_seconds(row.get("TotalCPU") or "0") or None,
            holdings=holdings,
        )

    def _row(self, cells: list[str]) -> dict[str, str]:
        columns = self._columns
        if len(cells) == len(columns):
            return dict(zip(columns, cells, strict=True))
        free = [place for place, name in enumerate(columns) if name in _FREE_TEXT]
        if len(cells) < len(columns) or not free or len(free) <= free[-1] - free[0]:
            raise Damaged(f"it has {len(cells)} columns, and the header has {len(columns)}")
        # With the free text side by side, the other columns can be counted from the two ends.
        self.assumed["took a surplus `|` to be part of a name or a comment"] += 1
        del cells[free[0] : free[0] + len(cells) - len(columns)]
        return self._row(cells)
