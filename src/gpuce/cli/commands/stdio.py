"""`gpuce stdio`."""

from __future__ import annotations

import os
import sys

from gpuce.cli.parsing import Parser, command
from gpuce.model.errors import Refused


@command("site", "serve another machine's gpuce, which starts this through ssh")
def main(parser: Parser, arguments: list[str]) -> int:
    parser.examples("gpuce stdio < /dev/null")
    parser.parse(arguments)
    if os.isatty(0):
        raise Refused("`stdio` is for gpuce itself; `gpuce host add` sets up another machine")
    if sys.getfilesystemencoding() != "utf-8":
        # The laptop spells names in UTF-8, whatever the locale is here.
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])
    from gpuce.agent.main import serve

    serve()
    # Python would wait for some threads, and a call may hang for ever.
    os._exit(0)
