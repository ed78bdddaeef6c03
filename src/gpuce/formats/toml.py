"""TOML, for job files and settings."""

from __future__ import annotations

import re
import tomllib
from typing import Any

from gpuce.model.errors import Refused


def parse_toml(text: str, source: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise Refused(f"{source} is nested too deeply") from None
    except ValueError as error:
        raise Refused(f"{source}: {error}{_hint(text, str(error))}") from None


def _hint(text: str, complaint: str) -> str:
    match = re.search(r"at line (\d+)", complaint)
    line = text.split("\n")[int(match[1]) - 1] if match else text.rpartition("\n")[2]
    if re.search("[\u2018\u2019\u201c\u201d]", line):
        return '; that line has typographic quotes, where TOML needs plain ones (")'
    if "\u00a0" in line:
        return "; that line has a no-break space, where TOML needs a plain one"
    if line.startswith("```"):
        return "; that line is Markdown's fence around code, and no part of the file"
    if bare := re.fullmatch(r"\s*([\w-]+)\s*=\s*([\w./:@-]+)\s*(#.*)?", line):
        return f'; text needs quotes: {bare[1]} = "{bare[2]}"' if "overwrite" not in complaint else ""
    return ""
