"""HTCondor's `history` file, and `condor_history` with `-long`, `-json` or `-jsonl`."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

from gpuce.accounting.logs.format import CUT_OFF, LONGEST_RECORD, Damaged, Format, Skipped, held, json_line
from gpuce.accounting.logs.jsonlist import objects
from gpuce.model.usage import RunUsage

_NEEDED = "ClusterId", "ProcId", "Owner", "JobStatus", "RemoteWallClockTime"
_REMOVED, _COMPLETED = 3, 4
# Jobs of these universes run on the submit host or at another site: scheduler, grid and local.
_ELSEWHERE = 7, 9, 12
# The look ahead dismisses an ordinary line at once.
_BETWEEN_ADS = re.compile(r"\n(?=[* \t\n])(\*\*\*.*|[ \t]*)\n")
_STRAY_LINE = re.compile(r"\n(?![^ \n]+ = |\Z)")


class CondorHistory(Format):
    name = system = "htcondor"

    @staticmethod
    def recognises(head: str) -> bool:
        return bool(re.search(r"^ClusterId = \d", head, re.M))

    def records(self, blocks: Iterator[str]) -> Iterator[tuple[int, Any]]:
        """A banner ends each ad of the history file, and an empty line each of `-long`."""
        number, ad, banner = 0, "\n", "***"
        for block in blocks:
            *whole, ad = _BETWEEN_ADS.split(ad + block)
            for one, banner in zip(whole[::2], whole[1::2], strict=True):  # noqa: B007
                breaks = one.count("\n")
                yield from _numbered(number, one, breaks)
                number += breaks + 2
            if len(ad) > LONGEST_RECORD:
                yield number, Damaged(f"the record is longer than the limit of {LONGEST_RECORD >> 20} MiB")
                number, ad = number + ad.count("\n"), ""
        ad, last_banner, _ = ad.partition("\n*** ")
        for line, record in _numbered(number, ad, ad.count("\n")):
            yield line, Damaged(CUT_OFF) if "***" in banner and not last_banner else record

    def parse(self, record: Any) -> RunUsage | Skipped:
        return self._run(record.get)

    def _run(self, get: Callable[[str], Any]) -> RunUsage | Skipped:
        """Names are in lower case, since ClassAds ignore it."""
        cluster, process, user = get("clusterid"), get("procid"), get("owner")
        status, seconds = get("jobstatus"), get("remotewallclocktime")
        if None in (needed := (cluster, process, user, status, seconds)):
            raise KeyError(_NEEDED[needed.index(None)])
        if isinstance(status, str):
            raise Damaged("its JobStatus is text, where HTCondor writes a number")
        last_start = get("jobcurrentstartdate") or get("jobstartdate")
        if status not in (_REMOVED, _COMPLETED) or not last_start:
            return Skipped.NOT_RUN
        name = (self.options.resource or "gpus").lower()
        if (gpus := get(f"{name}provisioned")) is None:
            given = get(f"assigned{name}")
            gpus = given.count(",") + 1 if given else get(f"request{name}")
        if not gpus or get("jobuniverse") in _ELSEWHERE:
            return Skipped.NO_GPUS
        if isinstance(gpus, str):
            raise Damaged("its count of GPUs is an expression")
        # The ad has the time of all runs together, so they are taken as one that ends with the last.
        left_at = get("completiondate") or get("enteredcurrentstatus") or last_start + seconds
        end = min(last_start + (get("lastremotewallclocktime") or seconds), left_at)
        cpus, kilobytes = get("cpusprovisioned") or get("requestcpus"), get("residentsetsize_raw")
        return RunUsage(
            *(self.system, f"{int(cluster)}.{int(process)}", self.target, user, end - seconds, end),
            vo=get("x509userproxyvoname"),
            subject=get("x509userproxysubject"),
            cpus=int(cpus) if isinstance(cpus, int | float) else None,
            cpu_seconds=(get("remoteusercpu") or 0) + (get("remotesyscpu") or 0),
            host_memory_bytes=kilobytes and int(kilobytes) << 10,
            holdings=held(gpus, get("machineattrgpus_devicename0")),
        )


class JsonHistory(CondorHistory):
    name = "htcondor-json"

    @staticmethod
    def recognises(head: str) -> bool:
        return head.lstrip().startswith("[") and '"ClusterId"' in head

    def records(self, blocks: Iterator[str]) -> Iterator[tuple[int, Any]]:
        return objects(blocks, r"\[")

    def parse(self, record: Any) -> RunUsage | Skipped:
        spelt = _spellings(tuple(record))
        return self._run(lambda name: record.get(spelt.get(name)))


class JsonLinesHistory(JsonHistory):
    name = "htcondor-jsonl"

    @staticmethod
    def recognises(head: str) -> bool:
        return bool(re.search(r'^ *\{.*"ClusterId"', head, re.M))

    def records(self, blocks: Iterator[str]) -> Iterator[tuple[int, Any]]:
        return Format.records(self, blocks)

    def parse(self, record: Any) -> RunUsage | Skipped:
        return super().parse(json_line(record))


@lru_cache(64)
def _spellings(names: tuple[str, ...]) -> dict[str, str]:
    """Most ads have the same attributes as one not long before."""
    return dict(zip(map(str.lower, names), names, strict=True))


def _numbered(number: int, text: str, breaks: int) -> Iterator[tuple[int, Any]]:
    """The ad in a text that starts on that line and has so many line breaks, if there is one."""
    if ad := text.strip():
        start = text.index(ad[0])
        before, after = text.count("\n", 0, start), text.count("\n", start + len(ad))
        number += before
        ad = f"\n{ad}\n"
        # Counting spares nearly every ad the search.
        if ad.count(" = ") != breaks - before - after + 1 and (stray := _STRAY_LINE.search(ad)):
            yield number + ad.count("\n", 0, stray.start()), Damaged("the line is not `name = value`")
        else:
            yield number, _Ad(ad)


class _Ad:
    """Looks up only what is asked for, since an ad has over a hundred attributes."""

    def __init__(self, text: str) -> None:
        self._text = text
        # In ASCII, so that every character keeps its place.
        self._lower = text.encode("ascii", "replace").lower().decode()

    def get(self, name: str) -> Any:
        """A number, a string, or the text of an expression."""
        if (at := self._lower.find(f"\n{name} = ")) < 0:
            return None
        at += len(name) + 4
        value = self._text[at : self._text.find("\n", at)].strip()
        if value.isdecimal():
            return int(value)
        if value.startswith('"'):
            return value[1:-1].replace('\\"', '"')
        try:
            return float(value)
        except ValueError:
            return None if value == "undefined" else value
