"""`gpuce daemon`."""

from __future__ import annotations

import time

from gpuce.api import calls
from gpuce.cli.output import local_time, print_json, tally
from gpuce.cli.parsing import Parser, command
from gpuce.connections.local import SocketConnection
from gpuce.system import tree


@command("machine", "show or stop the daemon")
def main(parser: Parser, arguments: list[str]) -> int:
    parser.description = (
        "Show or stop the daemon. It starts when a command needs it, and exits when it has long been idle.\n"
        "After `stop`, running jobs go on, and waiting jobs start once any command has started it again.\n"
        "`system`, as root, runs one queue for all the machine's users, in the foreground.\n"
        "`jobs` holds that queue's running jobs for systemd. `gpuce site init` sets up both."
    )
    parser.examples("gpuce daemon status --json", "gpuce daemon stop")
    parser.add_argument("action", choices=["status", "stop", "system", "jobs"], nargs="?", default="status")
    parser.add_argument(
        "--state", metavar="DIR", help="with `system`: its state folder (default /var/lib/gpuce)"
    )
    parser.add_json()
    parsed = parser.parse(arguments)
    if parsed.action == "system":
        from gpuce.daemon.main import serve_system

        serve_system(parsed.state)
    if parsed.action == "jobs":
        from gpuce.daemon import jobsunit

        jobsunit.main()
        return 0
    connection = SocketConnection()
    status: dict[str, object] = {"pid": None, "home": connection.home.root, "log": connection.home.log}
    text = "this machine's queue is not running" if connection.home.system else "no daemon is running"
    if parsed.action == "stop":
        if (pid := _stop(connection)) is not None:
            text = f"stopped the daemon (pid {pid})"
    elif (answer := connection.call_if_running(calls.STATUS, {})) is not None:
        status |= answer
        since, jobs = local_time(answer["started_at"]), tally(answer["jobs"]) or "none"
        text = f"running as pid {answer['pid']} since {since}\njobs: {jobs}\nlog: {status['log']}"
    print_json(status) if parsed.json else print(text)
    return 0


def _stop(connection: SocketConnection) -> int | None:
    """Returns the daemon's pid once it has gone."""
    connection.resume_daemon()
    pid = connection.call_if_running(calls.STOP, {})
    deadline = time.monotonic() + 10
    while pid is not None and tree.birth(pid) is not None and time.monotonic() < deadline:
        time.sleep(0.005)
    return pid
