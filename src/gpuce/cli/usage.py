"""`gpuce usage`."""

from __future__ import annotations

from pkgutil import resolve_name

from gpuce.cli.parsing import Parser
from gpuce.model.errors import Refused


def usage(parser: Parser, arguments: list[str]) -> int:
    if arguments[:1] == ["import"]:
        importer = Parser("usage import", "read a batch system's own accounting logs")
        return int(resolve_name("gpuce.cli.importing:import_logs")(importer, arguments[1:]))
    raise Refused("only `gpuce usage import` is available")
