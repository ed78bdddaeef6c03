"""`gpuce submit`."""

from __future__ import annotations

import os
import sys

from gpuce.api import calls
from gpuce.api.calls import job_filter
from gpuce.api.options import Options
from gpuce.api.requests import JobFile
from gpuce.api.types import Accepted
from gpuce.cli.following import wait_for
from gpuce.cli.jobflags import parse_job
from gpuce.cli.jobtext import print_all_json
from gpuce.cli.output import note, print_json, printable, warn
from gpuce.cli.parsing import Parser, command
from gpuce.connections.base import Connection
from gpuce.connections.opening import open_connection
from gpuce.formats.sweep import by_name
from gpuce.model.errors import Refused
from gpuce.submitting import read_jdl, submission


@command("jobs", "queue a command, a script, a job file or a sweep", remote=True)
def main(parser: Parser, arguments: list[str]) -> int:
    parser.usage = (
        "%(prog)s [options] [--] COMMAND...\n"
        "       %(prog)s [options] (SCRIPT [ARG...] | FILE | --commands FILE)"
    )
    parser.examples(
        "gpuce submit -g 2 -t 12h python train.py",
        "gpuce submit --param lr=0.1,0.01 --param seed=1..5 python train.py {lr} {seed}",
        "gpuce submit --params runs.csv -- python train.py --model {model} --lr {lr}",
        "gpuce submit --after 12 --gpus 0 -- python plot.py",
        "gpuce submit --time 2h job.sbatch data.csv",
        "gpuce submit --gpus 4 job.toml",
        "gpuce submit --on slurm job.jdl",
    )
    parser.add_argument(
        "--param", action="append", metavar="K=VALUES", help="sweep over a,b,c or 1..5 as {K}"
    )
    parser.add_argument(
        "--params", action="append", metavar="FILE", help="a job for each row of a CSV table, with {COLUMN}"
    )
    parser.add_argument(
        "--commands", metavar="FILE", help="a job for each line, run by bash; - is standard input"
    )
    parser.add_argument("--dry-run", action="store_true", help="check it, and show what would be run")
    parser.add_argument("--wait", action="store_true", help="then wait for the jobs, as `gpuce wait` does")
    parser.add_json()
    parsed, program, options = parse_job(parser, arguments)

    params = by_name(parsed.param or [])
    table = _table_file(parsed.params or [], parsed.commands)
    lines = None if parsed.commands is None else _read_commands(parsed.commands)
    connection = open_connection()
    if not parsed.file:
        request = submission(
            connection.environ,
            lines=lines,
            command=program,
            options=options,
            params=params,
            table=table,
            script="copy" if parsed.script else "program",
        )
    elif parsed.file.lower().endswith(".jdl"):
        jdl = read_jdl(parsed.file, options)
        jdl["command"], jdl["options"] = program or jdl["command"], _overridden(jdl["options"], options)
        request = submission(connection.environ, lines=lines, params=params, table=table, **jdl)
    else:
        file = _read_job_file(parsed.file)
        request = submission(
            connection.environ,
            command=program or file["command"],
            options=_overridden(file["options"], options),
            params={**file["params"], **params},
            table=file.get("table") if table is None else table,
            lines=lines,
            script="program",
        )

    if parsed.dry_run:
        preview = connection.call(calls.PREVIEW, request)
        warn(preview["warnings"])
        print_json(preview["jobs"]) if parsed.json else _print_preview(preview["text"])
        return 0
    accepted = connection.call(calls.SUBMIT, request)
    warn(accepted["warnings"])
    return _report(connection, accepted, parsed.wait, parsed.json)


def _overridden(from_file: Options, typed: Options) -> Options:
    """What was typed overrides the file. Variables do so one by one."""
    options = {**from_file, **typed}
    for name in options:
        if name in ("env", "env_file"):
            options[name] = from_file.get(name, []) + typed.get(name, [])
    return options


def _table_file(given: list[str], commands: str | None) -> str | None:
    for word in given:
        if "=" in word and not os.path.exists(word):
            raise Refused(f"--params takes a table's file, and there is no {word}; did you mean --param?")
    if len(given) > 1:
        raise Refused("a sweep has one table, so give --params once")
    if given == [commands] == ["-"]:
        raise Refused("only one of --params and --commands can read standard input")
    return given[0] if given else None


def _read_commands(path: str) -> list[str]:
    from gpuce.formats.commands import parse_commands
    from gpuce.formats.text import MAX_COMMANDS_BYTES
    from gpuce.textfile import read_text

    return parse_commands(read_text(path, MAX_COMMANDS_BYTES))


def _read_job_file(path: str) -> JobFile:
    from gpuce.formats.jobfile import parse_job_file
    from gpuce.textfile import read_text

    return parse_job_file(read_text(path), path)


def _print_preview(text: str) -> None:
    """A pipe gets a script just as it is."""
    for line in text.rstrip("\n").split("\n"):
        print(printable(line) if sys.stdout.isatty() else line)


def _report(connection: Connection, accepted: Accepted, wait: bool, as_json: bool) -> int:
    first, count = accepted["id"], accepted["count"]
    everything = [f"sweep:{first}"]
    if not as_json:
        ids = range(first, first + count)
        # A sweep's ids would push its warnings off the screen.
        as_range = count > 1 and sys.stdout.isatty()
        print(f"{first}-{ids[-1]}" if as_range else "\n".join(map(str, ids)), flush=True)
    if accepted["sweep"] and sys.stderr.isatty() and not wait:
        note(f"queued as sweep:{first}; `gpuce wait sweep:{first}` shows its progress")
    status = 0
    if wait:
        status = wait_for(connection, everything)
    if as_json:
        print_all_json(connection, job_filter(everything))
    return status
