"""The accounting files of Torque, OpenPBS and PBS Pro, which differ in how they ask for GPUs."""

from __future__ import annotations

import re
from itertools import repeat

from gpuce.accounting.logs.format import CUT_OFF, RUN_TOGETHER, Damaged, Format, Skipped, clock_seconds, held
from gpuce.model.usage import RunUsage

_START = re.compile(r"\d\d/\d\d/\d{4} \d\d:\d\d:\d\d(?:\.\d+)?;(\w);([^;]*);")
_ANOTHER = re.compile(r":\d\d;\w;")
_QUOTED = re.compile(r"""=(["']).*?\1(?=\s|$)""")
_LAST_FIGURE = re.compile(r"resources_used\.walltime=\d+:\d\d:\d\d")
_SIZE = re.compile(r"(\d+)([kmgt]?)b")
_MODEL = re.compile(r":gpu_(?:model|type)=([^:+]+)")


class PbsLog(Format):
    name = system = "pbs"

    @staticmethod
    def recognises(head: str) -> bool:
        return bool(re.search(rf"^ *{_START.pattern}", head, re.M))

    def parse(self, record: str) -> RunUsage | Skipped | None:
        if not (start := _START.match(record)):
            raise Damaged("it does not start with a time, a type and a job")
        event, job, text = start[1], start[2], record[start.end() :]
        if _ANOTHER.search(text):
            raise Damaged(RUN_TOGETHER)
        # A run that is requeued ends with R. An array's own record only sums up its tasks.
        if not (event == "E" or (event == "R" and " end=" in text)) or "[]" in job:
            return None
        if "end=" not in text or (text[-1] != "\n" and not _LAST_FIGURE.search(text)):
            raise Damaged(CUT_OFF)
        # Only users' own text is quoted.
        words = (_QUOTED.sub("=", text) if '"' in text or "'" in text else text).split()
        fields = {name: value for name, sign, value in map(str.partition, words, repeat("=")) if sign}
        if not int(fields.get("start", 0)):
            return Skipped.NOT_RUN
        # Torque accepts and logs `select` too, but gives nothing for it.
        if "exec_vnode" in fields:
            gpus, mics, cpus = self._chunks(fields)
        else:
            gpus, mics, cpus = self._nodes(fields)
        if not (gpus or mics):
            return Skipped.NO_GPUS
        models = set(_MODEL.findall(fields.get("Resource_List.select", "")))
        used = fields.get("resources_used.cput")
        size = _SIZE.fullmatch(fields.get("resources_used.mem", ""))
        return RunUsage(
            *(self.system, job, self.target, fields["user"], int(fields["start"]), int(fields["end"])),
            queue=fields.get("queue"),
            cpus=cpus or None,
            nodes=int(fields.get("unique_node_count") or fields.get("Resource_List.nodect") or 1),
            cpu_seconds=clock_seconds(used) if used else None,
            host_memory_bytes=int(size[1]) << 10 * " kmgt".index(size[2] or " ") if size else None,
            holdings=held(gpus, models.pop() if len(models) == 1 else None, mics),
        )

    def _chunks(self, fields: dict[str, str]) -> list[int]:
        """OpenPBS gives the job's totals, unless the site's resource is one that it does not sum."""
        return [
            int(fields.get(f"Resource_List.{name}", 0))
            or _total(fields.get("Resource_List.select", ""), name)
            for name in (self.options.resource or "ngpus", "nmics", "ncpus")
        ]

    def _nodes(self, fields: dict[str, str]) -> list[int]:
        nodes, name = fields.get("Resource_List.nodes", ""), self.options.resource or "gpus"
        if given := fields.get("exec_gpus"):
            gpus = given.count("+") + 1
        else:
            gpus = _total(nodes, name) or int(fields.get(f"Resource_List.{name}", 0))
        return [
            gpus,
            _total(nodes, "mics"),
            int(fields.get("total_execution_slots", 0)) or _total(nodes, "ppn"),
        ]


def _total(request: str, name: str) -> int:
    """From parts such as `2:ppn=4:gpus=1+node07:gpus=2`."""
    total = 0
    for part in request.split("+") if f"{name}=" in request else ():
        words = part.partition("#")[0].split(":")
        each = sum(int(word.partition("=")[2]) for word in words if word.startswith(f"{name}="))
        total += each * (int(words[0]) if words[0].isdecimal() else 1)
    return total
