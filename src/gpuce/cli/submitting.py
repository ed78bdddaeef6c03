"""`gpuce submit`."""

from __future__ import annotations

import sys
from typing import Any

from gpuce.cli.jobflags import is_job_file, needs_dashes, parse_job
from gpuce.cli.output import note, print_json
from gpuce.cli.parsing import Parser
from gpuce.connections import Connection, connection
from gpuce.submitting import read_jdl, submission


def submit(parser: Parser, arguments: list[str]) -> int:
    parser.usage = "%(prog)s [options] (-- COMMAND... | FILE | --commands FILE)"
    parser.examples(
        "gpuce submit --gpus 2 --time 12h -- python train.py",
        "gpuce submit --param lr=0.1,0.01 --param seed=1..5 -- python train.py --lr {lr} --seed {seed}",
        "gpuce submit --after 12 --gpus 0 -- python plot.py",
        "gpuce submit --gpus 4 job.toml",
        "gpuce submit --on slurm job.jdl",
    )
    parser.add_argument(
        "--param", action="append", metavar="K=VALUES", help="sweep over a,b,c or 1..5 as {K}"
    )
    parser.add_argument(
        "--commands", metavar="FILE", help="a job for each line, run by bash; - is standard input"
    )
    parser.add_argument("--dry-run", action="store_true", help="check it, and show what would be run")
    parser.add_argument("--wait", action="store_true", help="then wait for the jobs, as `gpuce wait` does")
    parser.add_json()
    parsed, command, options = parse_job(parser, arguments)
    if parsed.words and (len(parsed.words) > 1 or not is_job_file(parsed.words[0])):
        raise needs_dashes(parser, parsed.words)

    parts: dict[str, Any] = {"command": command, "options": options, "params": parsed.param}
    if parsed.words:
        parts = _over_file(parsed.words[0], parts)
    if parsed.commands is not None:
        from gpuce.formats.commands import parse_commands
        from gpuce.formats.text import MAX_COMMANDS_BYTES
        from gpuce.textfile import read_text

        parts["lines"] = parse_commands(read_text(parsed.commands, MAX_COMMANDS_BYTES))

    daemon = connection()
    answer = daemon.call("preview" if parsed.dry_run else "submit", sent=submission(daemon.environ, **parts))
    for warning in answer["warnings"]:
        note(f"warning: {warning}")
    if parsed.dry_run:
        print_json(answer["jobs"]) if parsed.json else print(answer["text"].rstrip("\n"))
        return 0
    return _report(daemon, answer, parsed.wait, parsed.json)


def _over_file(path: str, typed: dict[str, Any]) -> dict[str, Any]:
    """What was typed overrides the file. Variables and parameters do so one by one."""
    from gpuce.formats.sweep import by_name

    parts = read_jdl(path, typed["options"]) if path.lower().endswith(".jdl") else _read_toml(path)
    options = {**parts["options"], **typed["options"]}
    for name in "env", "env_file":
        if name in options:
            options[name] = parts["options"].get(name, []) + typed["options"].get(name, [])
    params = {**by_name(parts.get("params") or {}), **by_name(typed["params"] or {})}
    return {**parts, "command": typed["command"] or parts["command"], "options": options, "params": params}


def _read_toml(path: str) -> dict[str, Any]:
    from gpuce.formats.jobfile import parse_job_file
    from gpuce.textfile import read_text

    return parse_job_file(read_text(path), path)


def _report(daemon: Connection, accepted: dict[str, Any], wait: bool, as_json: bool) -> int:
    first, count = accepted["first"], accepted["count"]
    everything = [f"sweep:{first}"]
    if not as_json:
        print("\n".join(map(str, range(first, first + count))), flush=True)
    if accepted["sweep"] and sys.stderr.isatty() and not wait:
        note(f"queued as sweep:{first}; `gpuce wait sweep:{first}` shows its progress")
    status = 0
    if wait:
        from gpuce.cli.following import wait_for

        status = wait_for(daemon, everything)
    if as_json:
        from gpuce.cli.listing import print_all_json

        print_all_json(daemon, {"ids": everything})
    return status
