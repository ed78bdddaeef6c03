"""`gpuce apel`."""

from __future__ import annotations

import os
from collections import Counter
from datetime import UTC

from gpuce.accounting.apel.outbox import LAYOUTS
from gpuce.accounting.apel.policy import Policy
from gpuce.accounting.apel.publisher import publish
from gpuce.accounting.apel.records import KINDS
from gpuce.accounting.apel.request import ApelRequest
from gpuce.accounting.periods import ALWAYS, parse_period
from gpuce.cli.output import note, print_json
from gpuce.cli.parsing import Parser, command
from gpuce.home import Home
from gpuce.model.errors import GpuceError, Refused, suggestion
from gpuce.model.units import counted
from gpuce.settings.grid import read_for_site

_SSM_FOLDER = "/var/spool/apel/outgoing"


@command("site", "write accounting records for APEL")
def main(parser: Parser, arguments: list[str]) -> int:
    parser.description = (
        "Write the records that APEL has not had yet, where SSM picks them up. Dates are in UTC."
    )
    parser.examples(
        "gpuce apel --site MY-SITE --records jobs,sync",
        "gpuce apel --site MY-SITE --records jobs,accelerators --out outgoing",
        "gpuce apel --republish --month 2027-01",
    )
    parser.add_argument("--site", metavar="NAME", help="default: name under [site] in the settings")
    parser.add_argument(
        "--records", default="jobs", metavar="KINDS", help=f"{', '.join(KINDS)} (default: jobs)"
    )
    parser.add_argument("--out", default=_SSM_FOLDER, metavar="DIR", help=f"default: {_SSM_FOLDER}")
    parser.add_argument(
        "--layout", choices=LAYOUTS, default=LAYOUTS[0], help="SSM's path_type (default: dirq)"
    )
    parser.add_period()
    parser.add_argument(
        "--republish", action="store_true", help="also what was published before, in that period"
    )
    parser.add_json()
    parsed = parser.parse(arguments)

    home, period = Home(), parse_period(parsed.since, parsed.until, parsed.month, UTC)
    if home.pretend:
        raise Refused("pretend jobs are never published; leave out --pretend and GPUCE_PRETEND")
    if parsed.republish and period == ALWAYS:
        raise Refused("--republish needs a period; give --month, or --since and --until")
    if not parsed.out:
        raise Refused("--out is empty; name the folder that SSM sends from")
    policy = Policy(read_for_site(parsed.site), shared=home.system)
    site = policy.site
    folder = os.path.abspath(parsed.out)
    try:
        outcome = publish(
            home, ApelRequest(policy, _kinds(parsed.records), folder, parsed.layout, period, parsed.republish)
        )
    except OSError as error:
        raise GpuceError(
            f"cannot write {error.filename or folder}: {error.strerror}. Mend that and run it again; no record is lost."
        ) from None
    if site.benchmark is None and (outcome.records.get("jobs") or outcome.records.get("summaries")):
        outcome.warnings.append("APEL needs a benchmark, so it was given 1; set benchmark under [site]")
    for warning in outcome.warnings:
        note(f"warning: {warning}")
    if parsed.json:
        print_json({"folder": folder, **outcome._asdict()})
    elif outcome.messages:
        counts = ", ".join(f"{kind} {count:,}" for kind, count in outcome.records.items())
        print(f"wrote {counted(outcome.messages, 'message')} to {folder}; new records: {counts}")
    else:
        print("nothing new to publish" + (" but what is held back" if outcome.held_back else ""))
    if outcome.other_vos and not parsed.json:
        counts = ", ".join(f"{vo[:60]} {count:,}" for vo, count in Counter(outcome.other_vos).most_common(10))
        note(f"jobs of VOs that are not among publish_vos under [site] stay here: {counts}")
    return 0


def _kinds(text: str) -> list[str]:
    kinds = list(dict.fromkeys(text.lower().replace(",", " ").split()))
    for kind in kinds or [""]:
        if kind not in KINDS:
            close = suggestion(kind, KINDS) or f"; choose from {', '.join(KINDS)}"
            raise Refused(f"--records: unknown kind {kind[:60]!r}{close}")
    return kinds
