"""`gpuce usage import`."""

from __future__ import annotations

import argparse
import gc
import os
from itertools import chain

from gpuce.accounting.logs.format import ImportOptions, Skipped
from gpuce.accounting.logs.importer import Importer
from gpuce.accounting.logs.sacct import COMMAND
from gpuce.accounting.periods import parse_zone
from gpuce.cli.output import note, print_json
from gpuce.cli.parsing import Parser
from gpuce.home import Home
from gpuce.model.errors import Refused
from gpuce.model.units import counted
from gpuce.store.accounts.imported import add_records

_WORDS = {
    "known": "imported before",
    Skipped.NO_GPUS: "without GPUs",
    Skipped.NOT_RUN: "never started or not ended",
    "damaged": "damaged",
}


def import_logs(parser: Parser, arguments: list[str]) -> int:
    parsed = _parse(parser, arguments)
    if not parsed.ids:
        raise Refused("which logs? Name files or folders, or - for standard input")
    paths = [path for word in parsed.ids for path in _files(word)]
    options = ImportOptions(parsed.on, parse_zone(parsed.timezone), parsed.gpu_resource, parsed.gpus_per)
    # Each batch of records would otherwise be searched for cycles many times over.
    gc.set_threshold(100_000)
    importer = Importer(options, note)
    runs = chain.from_iterable(map(importer.read, paths))
    if parsed.dry_run:
        counts = {"found": sum(1 for _ in runs)}
        said = f"found {counted(counts['found'], 'GPU job')}"
    else:
        counts = add_records(Home(), runs)._asdict()
        said = f"imported {counted(counts['new'], 'GPU job')}"
        if counts["corrected"]:
            said += f" and corrected {counts['corrected']:,}"
    counts |= {why: importer.skipped[why] for why in Skipped}
    counts["damaged"] = importer.damaged
    if parsed.json:
        files = [{"path": path, "format": name} for path, name in importer.files.items()]
        print_json({**counts, "files": files})
    elif any(counts.values()) or not importer.refused:
        counts["known"] = counts.get("known", 0) - counts.get("corrected", 0)
        others = ", ".join(f"{counts[key]:,} {words}" for key, words in _WORDS.items() if counts.get(key))
        print(f"{said}; left out {others}" if others else said)
    return 2 if importer.refused else 1 if importer.damaged else 0


def _parse(parser: Parser, arguments: list[str]) -> argparse.Namespace:
    parser.description = (
        "Read the GPU jobs in a batch system's own accounting: Slurm, Torque, OpenPBS, LSF, Grid Engine or\n"
        "HTCondor. The format is recognised, and a job is counted once however often it is imported."
    )
    parser.examples(
        "gpuce usage import /var/log/slurm/jobcomp.txt*",
        "gpuce usage import /var/spool/pbs/server_priv/accounting",
        f"{COMMAND} |\n    gpuce usage import -",
    )
    # Under this name, `Parser` takes them on both sides of the options.
    parser.add_argument(
        "ids", nargs="*", metavar="FILE", help="a log, a folder of logs, or - for standard input"
    )
    parser.add_argument("--on", metavar="TARGET", help="their target in reports (default: the system's name)")
    parser.add_argument("--timezone", metavar="ZONE", help="of Slurm's times (default: this machine's)")
    parser.add_argument("--gpu-resource", metavar="NAME", help="the site's name for GPUs, if it is unusual")
    parser.add_argument(
        "--gpus-per", choices=("job", "slot"), help="slot, if Grid Engine's or LSF's count is for each slot"
    )
    parser.add_argument("--dry-run", action="store_true", help="read and count, but store nothing")
    parser.add_json()
    return parser.parse(arguments)


def _files(path: str) -> list[str]:
    if path != "-" and not os.path.exists(path):
        raise Refused(f"there is no file {path}; nothing was imported")
    if path == "-" or not os.path.isdir(path):
        return [path]
    files = sorted(entry.path for entry in os.scandir(path) if entry.is_file() and entry.name[0] != ".")
    if not files:
        note(f"warning: {path} has no files, and folders within it are not read")
    return files
