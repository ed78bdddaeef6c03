"""`gpuce daemon` and `gpuce doctor`."""

from __future__ import annotations

import json
import time

from gpuce.api import calls
from gpuce.cli.output import local_time, note, print_json, print_table, tally
from gpuce.cli.parsing import Parser
from gpuce.connections.local import SocketConnection
from gpuce.model.errors import GpuceError, Refused
from gpuce.system import tree
from gpuce.system.context import outside_job


def daemon(parser: Parser, arguments: list[str]) -> int:
    parser.description = (
        "Show or stop the daemon. It starts when a command needs it, and exits when it has long been idle.\n"
        "After `stop`, running jobs go on, and waiting jobs start once any command has started it again.\n"
        "`system`, as root, runs one queue for all the machine's users, in the foreground."
    )
    parser.examples("gpuce daemon status --json", "gpuce daemon stop")
    parser.add_argument("action", choices=["status", "stop", "system"], nargs="?", default="status")
    parser.add_argument(
        "--state", metavar="DIR", help="with `system`: its state folder (default /var/lib/gpuce)"
    )
    parser.add_json()
    parsed = parser.parse(arguments)
    if parsed.action == "system":
        from gpuce.daemon.main import serve_system

        serve_system(parsed.state)
    connection = SocketConnection()
    status: dict[str, object] = {"pid": None, "home": connection.home.root, "log": connection.home.log}
    text = "no daemon is running"
    if parsed.action == "stop":
        if (pid := _stop(connection)) is not None:
            text = f"stopped the daemon (pid {pid})"
    elif (answer := connection.call_if_running(calls.STATUS)) is not None:
        status |= answer
        since, jobs = local_time(answer["started_at"]), tally(answer["jobs"]) or "none"
        text = f"running as pid {answer['pid']} since {since}\njobs: {jobs}\nlog: {status['log']}"
    print_json(status) if parsed.json else print(text)
    return 0


def _stop(connection: SocketConnection) -> int | None:
    """Returns the daemon's pid once it has gone."""
    connection.resume_daemon()
    pid = connection.call_if_running(calls.STOP)
    deadline = time.monotonic() + 10
    while pid is not None and tree.birth(pid) is not None and time.monotonic() < deadline:
        time.sleep(0.005)
    return pid


def _record(path: str, environ: dict[str, str]) -> None:
    from gpuce.devices.recording import record

    text = json.dumps(record(environ), indent=1) + "\n"
    try:
        with open(path, "w") as file:
            file.write(text)
    except OSError as error:
        raise Refused(f"cannot write {path}: {error.strerror}") from None
    note(f"wrote {path}, which names no user, host or program")


def doctor(parser: Parser, arguments: list[str]) -> int:
    parser.description = (
        "Check drivers, targets and settings, and say how to mend each fault. Exits 1 if there is one."
    )
    parser.examples("gpuce doctor", "gpuce doctor --record machine.json")
    parser.add_target()
    parser.add_argument(
        "--record",
        metavar="FILE",
        help="also write down what this machine's drivers answer, for a bug report",
    )
    parser.add_json()
    parsed = parser.parse(arguments)
    connection = SocketConnection()
    if parsed.record is not None:
        _record(parsed.record, connection.environ)
    environ = outside_job(connection.environ)
    try:
        findings = connection.call(
            calls.DOCTOR, {"target": parsed.on or environ.get("GPUCE_TARGET"), "environ": environ}
        )
    except Refused:
        raise
    except GpuceError as error:
        findings = [{"check": "daemon", "status": "fault", "detail": str(error)}]
    if parsed.json:
        print_json(findings)
    else:
        print_table(
            None, [[one["status"], one["check"], one["detail"].replace("\n", " ")] for one in findings], 0
        )
    return 1 if any(finding["status"] == "fault" for finding in findings) else 0
