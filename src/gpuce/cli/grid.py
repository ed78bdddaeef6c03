"""`gpuce output` and `gpuce blahp`."""

from __future__ import annotations

import os
import shutil
import sys

from gpuce.cli import main
from gpuce.cli.output import note, print_json, printable
from gpuce.cli.parsing import Parser
from gpuce.model.errors import GpuceError, Refused
from gpuce.model.states import FINAL
from gpuce.shepherd.sandbox import OUTPUT, WORK
from gpuce.transport import Daemon


def output(parser: Parser, arguments: list[str]) -> int:
    parser.examples("gpuce output 12", "gpuce wait 12; gpuce output 12 --dir results")
    parser.add_argument("id", metavar="ID")
    parser.add_argument("--dir", metavar="D", help="the folder to put them in (default: job-ID)")
    parser.add_json()
    parsed = parser.parse(arguments)
    daemon = Daemon()
    job = daemon.call("show", job=parsed.id)
    number, own = job["id"], daemon.home.job_folder(job["id"])
    if job["cwd"] != f"{own}/{WORK}":
        raise Refused(f"job {number} has no sandbox; it wrote its files in {job['cwd']}")
    if job["state"] not in FINAL:
        raise Refused(f"job {number} is still {job['state']}; `gpuce wait {number}` waits for its end")
    if not os.path.isdir(kept := f"{own}/{OUTPUT}"):
        left = f"; whatever it made is in {job['cwd']}" if os.path.isdir(job["cwd"]) else ""
        raise GpuceError(f"job {number} gathered no output ({job['state']}: {job['reason']}){left}")

    folder = os.path.expanduser(parsed.dir or f"job-{number}")
    try:
        os.makedirs(folder, exist_ok=True)
        paths = [_fetch(f"{kept}/{name}", os.path.join(folder, name)) for name in sorted(os.listdir(kept))]
    except OSError as error:
        raise GpuceError(f"cannot write {error.filename or folder}: {error.strerror}") from None
    for warning in job["warnings"]:
        note(f"warning: {warning}")
    if parsed.json:
        print_json(paths)
    elif paths:
        print("\n".join(map(printable, paths)))
    else:
        note(f"job {number} has no output files; it ran in {job['cwd']}")
    return 0


def _fetch(source: str, path: str) -> str:
    if os.path.islink(path):
        os.unlink(path)
    if not (os.path.exists(path) and os.path.samefile(source, path)):
        shutil.copyfile(source, path)
        shutil.copymode(source, path)
    return path


def blahp(parser: Parser, arguments: list[str]) -> int:
    from gpuce.grid.requests import Requests
    from gpuce.grid.server import Server

    parser.examples("printf 'COMMANDS\\nQUIT\\n' | gpuce blahp")
    parser.parse(arguments)
    Server(Requests(os.environ), sys.stdout.buffer).serve(sys.stdin.buffer)
    return 0


def blahp_main() -> int:
    """`gpuce-blahp`, for clients that take a bare path."""
    return main(["blahp", *sys.argv[1:]])
