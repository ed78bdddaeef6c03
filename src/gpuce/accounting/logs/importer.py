"""From files of any known format to usage records."""

from __future__ import annotations

import json
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import nullcontext

from gpuce.accounting.logs import gridengine, htcondor, jobcomp, lsf, pbs, sacct, sacct_json
from gpuce.accounting.logs.files import LogFile
from gpuce.accounting.logs.format import Damaged, Format, ImportOptions, Skipped
from gpuce.model.errors import Refused
from gpuce.model.units import counted
from gpuce.model.usage import RunUsage

# The first that recognises a file reads it.
FORMATS: tuple[type[Format], ...] = (
    *(sacct_json.SacctJson, htcondor.JsonHistory, htcondor.JsonLinesHistory, htcondor.CondorHistory),
    *(jobcomp.JobCompletions, pbs.PbsLog, lsf.LsfLog, sacct.Sacct, gridengine.GridEngineLog),
)
# From 1990 to 2200.
_EARLIEST, _LATEST = 631152000, 7258118400
_MALFORMED = ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError


class Importer:
    """Tells `report` of each fault as it is found, and goes on."""

    def __init__(self, options: ImportOptions, report: Callable[[str], None]) -> None:
        self.options = options
        self._report = report
        # Each file's format, or None if it is empty or was refused.
        self.files: dict[str, str | None] = {}
        self.skipped: Counter[Skipped] = Counter()
        self.damaged = 0
        self.refused = 0

    def read(self, path: str) -> Iterator[RunUsage]:
        """The GPU jobs of a file. `-` is standard input."""
        name = "standard input" if path == "-" else path
        self.files[name] = None
        try:
            with nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as file:
                log = LogFile(file)
                if log.head.strip():
                    reader = _recognise(log.head)(self.options)
                    self.files[name] = reader.name
                    yield from self._runs(name, reader, log)
                if log.fault:
                    self.damaged += 1
                    self._report(f"{name}: only its start could be read: {log.fault}")
        except (Refused, OSError) as error:
            self.refused += 1
            self._report(f"{name}: {getattr(error, 'strerror', None) or error}")

    def _runs(self, name: str, reader: Format, log: LogFile) -> Iterator[RunUsage]:
        for line, record in reader.records(log.blocks):
            try:
                if isinstance(record, Damaged):
                    raise record
                if isinstance(run := reader.parse(record), RunUsage):
                    _check(run)
            except _MALFORMED as error:
                self.damaged += 1
                self._report(f"{name}:{line}: left out: {_complaint(error)}")
                continue
            if isinstance(run, RunUsage):
                yield run
            elif run:
                self.skipped[run] += 1
        for assumption, jobs in reader.assumed.items():
            self._report(f"warning: {name}: for {counted(jobs, 'job')}, {assumption}")


def _recognise(head: str) -> type[Format]:
    for kind in FORMATS:
        if kind.recognises(head):
            return kind
    raise Refused(
        "not a log that gpuce knows. It reads `sacct -P` with its header, `sacct --json`, Slurm's job completion "
        "file, the accounting files of PBS and Grid Engine, lsb.acct and HTCondor's history, plain or as gzip, "
        "bzip2 or xz"
    )


def _check(run: RunUsage) -> None:
    """Damage can leave a record well formed. Reports and APEL must be able to take whatever is stored."""
    if not _EARLIEST < run.started_at <= run.ended_at < _LATEST:
        raise Damaged("its start and end are impossible")
    for figure in run.cpus, run.nodes, run.cpu_seconds, run.host_memory_bytes:
        if figure is not None and not 0 <= figure < 1e18:
            raise Damaged(f"the figure {figure} is impossible")
    for holding in run.holdings:
        if not 0 < holding.devices < 1e6:
            raise Damaged("its count of GPUs is impossible")
    for text in run.queue, run.vo, run.subject, run.holdings[0].model:
        if text is not None and type(text) is not str:
            raise Damaged("a name is not text")
    if not (run.native_id and run.user.strip()):
        raise Damaged("it names no job or no user")


def _complaint(error: Exception) -> str:
    if isinstance(error, Damaged):
        return str(error)[:200]
    if isinstance(error, KeyError):
        return f"it has no {error.args[0]!s:.60}"
    if isinstance(error, json.JSONDecodeError):
        return "the record is cut off, or is not JSON"
    return f"a value is malformed ({error!s:.100})"
