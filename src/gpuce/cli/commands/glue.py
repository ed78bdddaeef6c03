"""`gpuce glue`."""

from __future__ import annotations

import sys

from msgspec.structs import replace

from gpuce import settings
from gpuce.cli.output import note, print_json
from gpuce.cli.parsing import Parser, command
from gpuce.connections.local import SocketConnection
from gpuce.grid.glue.description import describe
from gpuce.grid.glue.ldif import SCHEMAS, render
from gpuce.system.context import outside_job


@command("site", "print the site's GLUE 2 description")
def main(parser: Parser, arguments: list[str]) -> int:
    parser.description = "Print the site's GLUE 2 description as LDIF, as a BDII information provider does."
    parser.examples(
        "gpuce glue --site MY-SITE", "gpuce glue --site MY-SITE --schema 2.1 --on slurm", "gpuce glue --json"
    )
    parser.add_argument("--site", metavar="NAME", help="default: name under [site] in the settings")
    parser.add_argument(
        "--schema",
        choices=SCHEMAS,
        default=SCHEMAS[0],
        help="2.0 (default) loads in a stock BDII; 2.1 is the LDAP draft with accelerators",
    )
    parser.add_argument(
        "--on",
        action="append",
        default=[],
        metavar="TARGET",
        help="only these targets (default: those that remote users get)",
    )
    parser.add_argument("--json", action="store_true", help="print the 2018 model of GLUE 2.1 as JSON")
    parsed = parser.parse(arguments)

    site = settings.read_site(parsed.site)
    connection = SocketConnection()
    if connection.home.pretend:
        site = replace(site, quality_level="development")
    targets = " ".join(parsed.on).replace(",", " ").split()
    description = describe(connection, site, outside_job(connection.environ), targets)
    for endpoint in description["ComputingEndpoint"]:
        if endpoint["HealthStateInfo"]:
            note(f"warning: {endpoint['Name']} is published as unreachable: {endpoint['HealthStateInfo']}")
    if parsed.json:
        print_json(description)
    else:
        sys.stdout.write(render(description, parsed.schema))
    return 0
