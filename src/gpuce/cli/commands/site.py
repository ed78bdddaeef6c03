"""`gpuce site`."""

from __future__ import annotations

import argparse
import os
from typing import TYPE_CHECKING, Any

from gpuce.cli.output import print_json, printable, warn
from gpuce.cli.parsing import Parser, command
from gpuce.model.errors import Refused

if TYPE_CHECKING:
    from gpuce.daemon.setup.plan import SitePlan

_DESCRIPTION = """\
As root, set up one queue for all the machine's users, and start it. With --certificate, start the
REST service too. This writes the units, the settings, the links in /usr/local/bin and APEL's timer.

Run it again after an upgrade, or to change an option; it remembers the others. It ends no job, and
never replaces a file that you have edited."""


@command("site", "set up a queue for all users, and start it")
def main(parser: Parser, arguments: list[str]) -> int:
    parser.description = _DESCRIPTION
    parser.examples(
        "gpuce site init",
        "gpuce site init --on slurm --path /opt/slurm/bin --shared-folder /shared/gpuce",
        "gpuce site init --name EXAMPLE-LCG2 --certificate hostcert.pem --key hostkey.pem",
    )
    add = parser.add_argument
    add("action", choices=["init"])
    add("--name", help="the site's name on the grid, which turns on APEL's daily records")
    add("--on", dest="target", metavar="TARGET", help="the batch system that jobs go to by default")
    add("--path", metavar="DIR[:DIR]", help="where its commands are, if not in the usual folders")
    add("--env", action="append", metavar="NAME=VALUE", help="a variable that they need; may be repeated")
    add("--shared-folder", metavar="DIR", help="a folder that its nodes see, for the jobs' files")
    add("--state", metavar="DIR", help="the state folder (default /var/lib/gpuce)")
    add("--certificate", metavar="FILE", help="the host's certificate, which turns on the REST service")
    add("--key", metavar="FILE", help="its key, if that is in another file")
    add("--port", type=int, help="the service's port (default 8443)")
    add("--dry-run", action="store_true", help="say what would be done, and change nothing")
    parser.add_json()
    parsed = parser.parse(arguments)
    if os.geteuid() != 0:
        raise Refused("only root can set up a site; try sudo")
    if os.environ.get("GPUCE_PRETEND", "0") not in ("", "0"):
        raise Refused("a site has no pretend GPUs; leave out --pretend and GPUCE_PRETEND")
    from gpuce.daemon.setup import checks, init, systemd

    os.umask(0o022)
    init.refuse_unsafe(plan := _plan(parsed))
    steps, changed, warnings = [], False, []
    for step in init.steps(plan):
        if step.work and not parsed.dry_run:
            step.work()
        changed |= step.work is not None
        steps.append({"action": step.action, "what": step.what})
        if not parsed.json and (step.work or step.action == "kept"):
            why = ", which has been edited" if step.action == "kept" else ""
            print(f"{'would have ' * parsed.dry_run}{step.action} {printable(step.what)}{why}", flush=True)
    if not parsed.dry_run:
        init.await_queue()
        warnings = [one["detail"] for one in checks.check_plan(plan) if one["status"] != "ok"]
    warn(warnings)
    if parsed.json:
        outcome = {"changed": changed, "dry_run": parsed.dry_run, "systemd": systemd.is_booted()}
        print_json({**outcome, "steps": steps, "warnings": warnings})
    elif not changed:
        print("the site is up, and there was nothing to change")
    elif not parsed.dry_run:
        print("the site is up; `gpuce doctor` and `gpuce certify` check it")
    return 0


def _plan(parsed: argparse.Namespace) -> SitePlan:
    from msgspec.structs import asdict

    from gpuce.daemon.setup.choices import SiteChoices, current_choices
    from gpuce.daemon.setup.installation import find_installation
    from gpuce.daemon.setup.plan import SERVICE, SitePlan

    installation = find_installation()
    given: dict[str, Any] = {"commands": installation.folder}
    for name in "name", "target", "port":
        if (value := getattr(parsed, name)) is not None:
            given[name] = value
    for name in "state", "shared_folder", "certificate", "key":
        if (value := getattr(parsed, name)) is not None:
            given[name] = value and os.path.abspath(value)
    if "certificate" in given:
        given.setdefault("key", given["certificate"])
    if parsed.path is not None:
        given["path"] = tuple(os.path.abspath(folder) for folder in parsed.path.split(":") if folder)
    if parsed.env is not None:
        if bare := [word for word in parsed.env if word and "=" not in word]:
            raise Refused(f"--env takes NAME=VALUE, not {bare[0][:60]!r}")
        given["variables"] = dict(word.split("=", 1) for word in parsed.env if word)
    plan = SitePlan(installation, SiteChoices(**asdict(current_choices()) | given), "certificate" in given)
    if SERVICE not in plan.enabled and given.keys() & {"key", "port"}:
        raise Refused("--key and --port are for the REST service; give --certificate too")
    if lacking := plan.lacking(given):
        raise Refused(
            f"{plan.settings_file.path} has been edited, so `site init` leaves it alone. Add this to it, under "
            f"the tables that it has where they are the same, and run the command again:\n{lacking.rstrip()}"
        )
    return plan
