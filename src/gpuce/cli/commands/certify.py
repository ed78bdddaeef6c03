"""`gpuce certify`."""

from __future__ import annotations

import sys

from gpuce.api.options import JobOptions
from gpuce.cli.output import note, print_json, print_table
from gpuce.cli.parsing import Parser, command, duration
from gpuce.grid.probes import Failed, NotApplicable, Probes
from gpuce.model.errors import GpuceError


@command("site", "run probe jobs against a deployment", remote=True)
def main(parser: Parser, arguments: list[str]) -> int:
    parser.description = (
        "Run real probe jobs, each for a few seconds, and say what works. Exits 1 if a probe fails."
    )
    parser.examples(
        "gpuce certify", "gpuce --server https://ce.example.org:8443 certify --on slurm --image busybox"
    )
    parser.add_target()
    parser.add_argument("--queue", metavar="Q", help="the queue for the probes")
    parser.add_argument("--image", metavar="REF", help="an image with sh, for the container probe")
    parser.add_argument("--wait-limit", default="10m", metavar="TIME", help="for each probe (default 10m)")
    parser.add_json()
    parsed = parser.parse(arguments)
    wait_limit = duration("--wait-limit", parsed.wait_limit)
    options: JobOptions = {}
    if parsed.on:
        options["on"] = parsed.on
    if parsed.queue:
        options["queue"] = parsed.queue
    probes = Probes(options, parsed.image, wait_limit)
    results = []
    for name in Probes.NAMES:
        if sys.stderr.isatty():
            note(f"probing {name}")
        try:
            status, detail = "passed", probes.run(name)
        except NotApplicable as why:
            status, detail = "not applicable", str(why)
        except (Failed, GpuceError) as why:
            status, detail = "failed", str(why)
        results.append({"check": name, "status": status, "detail": detail})
    if parsed.json:
        print_json(results)
    else:
        print_table(None, [[one["check"], one["status"], one["detail"]] for one in results], 1)
    return int(any(one["status"] == "failed" for one in results))
