"""`gpuce run`."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from math import inf

from gpuce.api import calls
from gpuce.cli.foreground import RELAYED, ForegroundJob
from gpuce.cli.jobflags import parse_job
from gpuce.cli.lifeline import Lifeline
from gpuce.cli.output import note, warn
from gpuce.cli.owninput import run_input
from gpuce.cli.parsing import Parser, command, duration
from gpuce.connections.opening import open_connection
from gpuce.connections.ssh.destination import SCHEME
from gpuce.model.errors import Refused
from gpuce.model.runinput import no_input_on
from gpuce.submitting import submission
from gpuce.system.interpreter import python_command
from gpuce.system.signals import HeldSignals


@command("jobs", "wait for idle GPUs and run a command on this terminal", remote=True)
def main(parser: Parser, arguments: list[str]) -> int:
    if arguments and sys.getfilesystemencoding() != "utf-8":
        # Our shepherd is a fork of us, and an order's text stands for its bytes only in UTF-8.
        os.execv(sys.executable, [*python_command("gpuce.cli"), "run", *arguments])
    parser.usage = "%(prog)s [options] ([--] COMMAND... | SCRIPT [ARG...])"
    parser.description = (
        "Wait for idle GPUs, and run a command on this terminal. Exits with the command's status, 128 plus\n"
        "a signal's number, 126 or 127 if it cannot be started, and 125 if gpuce itself fails."
    )
    parser.examples(
        "gpuce run -g 2 python train.py",
        "gpuce run --gpu-mem 24G --wait-limit 30m -- bash",
        "gpuce run --on box2 -- python train.py",
        "gpuce run --on slurm --time 1h -- bash",
    )
    parser.add_argument("--wait-limit", metavar="TIME", help="give up if it has not started by then")
    parsed, program, options = parse_job(parser, arguments)
    if parsed.file:
        raise Refused(f"`run` takes no job file; use `gpuce submit --wait {parsed.file}`")
    limit = inf if parsed.wait_limit is None else duration("--wait-limit", parsed.wait_limit)

    offer = run_input(program)
    connection = open_connection()
    if offer == "needed" and connection.url and not connection.url.startswith(SCHEME):
        raise no_input_on("a site's service")
    request = submission(
        connection.environ,
        command=program,
        options=options,
        foreground=True,
        script="copy" if parsed.script else "program",
    )
    if offer:
        request["context"]["run_input"] = offer
    connection.send_inputs(request)
    with _holding_signals() as signals, ExitStack() as guard:
        accepted = connection.call(calls.SUBMIT, request)
        warn(accepted["warnings"])
        job = ForegroundJob(connection, accepted["id"], limit, signals)
        if accepted["target"] == "local" and not connection.url:
            job.run_here()
            return job.exit_status(accepted["warnings"])
        if offer == "needed":
            guard.enter_context(closing(Lifeline(accepted["id"])))
        from gpuce.cli import elsewhere

        status = elsewhere.Elsewhere(connection, job, accepted, offer, guard.close).run()
    if request["sandbox"] is None and not elsewhere.bring_back(connection, accepted):
        return status or 125
    return status


@contextmanager
def _holding_signals() -> Iterator[HeldSignals]:
    """A signal must not leave a job behind. But a host may keep us waiting, and whoever insists is let go."""
    try:
        with HeldSignals(RELAYED, gives_way=True) as signals:
            yield signals
    except KeyboardInterrupt:
        note("stopped waiting for an answer, so the job may be left in the queue; `gpuce ls` shows it")
        raise
