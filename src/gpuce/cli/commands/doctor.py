"""`gpuce doctor`."""

from __future__ import annotations

import json
import os

from gpuce.api import calls
from gpuce.api.types import FindingView
from gpuce.cli import probing
from gpuce.cli.output import note, print_json, print_table
from gpuce.cli.parsing import Parser, command
from gpuce.connections.local import SocketConnection
from gpuce.connections.opening import open_connection
from gpuce.connections.ssh.destination import SCHEME
from gpuce.model.errors import GpuceError, Refused
from gpuce.system.context import outside_job


@command("machine", "check drivers, targets and settings", remote=True)
def main(parser: Parser, arguments: list[str]) -> int:
    parser.description = (
        "Check drivers, targets and settings, and say how to mend each fault. Exits 1 if there is one.\n"
        "For root at a site, it also checks what `gpuce site init` set up."
    )
    parser.examples(
        "gpuce doctor", "gpuce doctor --on slurm --probe --queue gpu", "gpuce doctor --record machine.json"
    )
    parser.add_target()
    parser.add_argument(
        "--record",
        metavar="FILE",
        help="also write down what this machine's drivers answer, for a bug report",
    )
    parser.add_argument(
        "--probe",
        action="store_true",
        help="also send one short job, and check its node's Python, folders and devices",
    )
    parser.add_json()
    probing.add_options(parser)
    parsed = parser.parse(arguments)
    request = probing.request_from(parsed)
    connection = open_connection()
    if connection.url and (parsed.record is not None or not connection.url.startswith(SCHEME)):
        what = "doctor" if parsed.record is None else "doctor --record"
        raise Refused(f"`{what}` works only on this machine; leave out --server, and unset GPUCE_SERVER")
    if parsed.record is not None:
        _record(parsed.record, connection.environ)
    environ = outside_job(connection.environ)
    target = parsed.on or environ.get("GPUCE_TARGET")
    findings: list[FindingView] = []
    try:
        findings = connection.call(calls.DOCTOR, {"target": target, "environ": environ})
        if request is not None:
            findings = probing.probe(connection, request, findings)
    except Refused:
        raise
    except GpuceError as error:
        findings.append({"check": "daemon", "status": "fault", "detail": str(error)})
    # They are made here, and not by the daemon, since they matter most when that is down.
    is_a_site = isinstance(connection, SocketConnection) and connection.home.system
    if is_a_site and os.geteuid() == 0 and not environ.get("GPUCE_SYSTEM"):
        from gpuce.daemon.setup.checks import check_site

        findings += check_site()
    if parsed.json:
        print_json(findings)
    else:
        print_table(
            None, [[one["status"], one["check"], one["detail"].replace("\n", " ")] for one in findings], 0
        )
        for finding in findings:
            if "toml" in finding:
                print(f"\n{finding['toml']}", end="")
    return 1 if any(finding["status"] == "fault" for finding in findings) else 0


def _record(path: str, environ: dict[str, str]) -> None:
    from gpuce.devices.recording import record

    text = json.dumps(record(environ), indent=1) + "\n"
    try:
        with open(path, "w") as file:
            file.write(text)
    except OSError as error:
        raise Refused(f"cannot write {path}: {error.strerror}") from None
    note(f"wrote {path}, which names no user, host or program")
