"""LSF's `lsb.acct`. Fields have no names, and several lists among them start with their length."""

from __future__ import annotations

import csv
import re

from gpuce.accounting.logs.format import (
    CUT_OFF,
    LONGEST_RECORD,
    RUN_TOGETHER,
    Damaged,
    Format,
    ImportOptions,
    Skipped,
    held,
)
from gpuce.model.usage import RunUsage

_START = re.compile(r'"[A-Z_0-9]+" "\d+\.\d+\w*" \d+ ')
_USUAL = "ngpus_physical|ngpus_excl_p|ngpus_excl_t|ngpus_shared|ngpus"
_AMOUNT = r"rusage\[(?:[^\]]*?[\s,:])??(?:{})=([\d.]+)(?:/(\w+))?"
_MICS = re.compile(_AMOUNT.format("nmics"))
# Places from the record's start.
_END, _JOB, _SLOTS, _STARTED, _USER, _QUEUE, _REQUEST, _ASKED_HOSTS = 2, 3, 6, 10, 11, 12, 13, 22
# Places after the list of hosts.
_USER_TIME, _SYSTEM_TIME, _INDEX, _MEMORY, _PAIRS = 4, 5, 29, 30, 53


class LsfLog(Format):
    name = system = "lsf"

    def __init__(self, options: ImportOptions) -> None:
        super().__init__(options)
        self._gpus = re.compile(_AMOUNT.format(re.escape(options.resource) if options.resource else _USUAL))
        # A whole job script may be one field.
        csv.field_size_limit(LONGEST_RECORD)

    @staticmethod
    def recognises(head: str) -> bool:
        return bool(re.search(rf"^ *{_START.pattern}", head, re.M))

    def parse(self, record: str) -> RunUsage | Skipped | None:
        if not _START.match(record):
            raise Damaged("it does not start with a type, a version and a time")
        if record.find('"JOB_FINISH" "', 1) > 0:
            raise Damaged(RUN_TOGETHER)
        if not record.startswith('"JOB_FINISH"'):
            return None
        try:
            fields = next(csv.reader([record.rstrip()], delimiter=" ", strict=True))
            at = _ASKED_HOSTS + 1 + int(fields[_ASKED_HOSTS])
            after = at + 1 + int(fields[at])
            hosts, rest = {host.rpartition("*")[2] for host in fields[at + 1 : after]}, fields[after:]
            index, kilobytes = int(rest[_INDEX]), int(rest[_MEMORY])
            request = _effective_request(fields[1], rest) or fields[_REQUEST]
        except (csv.Error, IndexError):
            raise Damaged(CUT_OFF) from None
        if not (start := int(fields[_STARTED])) or not hosts:
            return Skipped.NOT_RUN
        slots = int(fields[_SLOTS])
        gpus = self._amount(self._gpus.search(request), slots, len(hosts))
        mics = self._amount(_MICS.search(request), slots, len(hosts)) if "nmics" in request else 0
        if not (gpus or mics):
            return Skipped.NO_GPUS
        job = f"{fields[_JOB]}[{index}]" if index > 0 else fields[_JOB]
        used = float(rest[_USER_TIME]) + float(rest[_SYSTEM_TIME])
        return RunUsage(
            *(self.system, job, self.target, fields[_USER], start, int(fields[_END]), fields[_QUEUE]),
            cpus=slots,
            nodes=len(hosts),
            cpu_seconds=used if used >= 0 else None,
            host_memory_bytes=kilobytes << 10 if kilobytes > 0 else None,
            holdings=held(gpus, None, mics),
        )

    def _amount(self, found: re.Match[str] | None, slots: int, hosts: int) -> float:
        if not found:
            return 0
        if not (found[2] or self.options.gpus_per or "ngpus_physical" in found[0]) and slots > hosts:
            self.assumed[
                "counted GPUs once on each host; if LSF reserves them by slot, use --gpus-per slot"
            ] += 1
        per = found[2] or ("task" if self.options.gpus_per == "slot" else "host")
        return round(float(found[1]) * {"task": slots, "host": hosts, "job": 1}[per], 2)


def _effective_request(version: str, rest: list[str]) -> str | None:
    """With what the queue and `bsub -gpu` added. Since release 9, it follows two lists and three numbers."""
    if int(version.partition(".")[0]) < 9:
        return None
    at = _PAIRS + 1 + 2 * int(rest[_PAIRS])
    at += 1 + 6 * int(rest[at]) + 3
    # A release may give more than six figures for each host.
    for field in rest[at:]:
        if "rusage[" in field:
            return field
    return rest[at]
