"""TOML job files: `command`, `param`, and the options' names."""

from __future__ import annotations

from typing import Any

from gpuce.formats.options import canonical, parse_options
from gpuce.formats.sweep import as_text, parse_parameters
from gpuce.formats.toml import parse_toml
from gpuce.model.errors import Refused


def parse_job_file(text: str, source: str) -> dict[str, Any]:
    """The parts of a submission that the file gives: `command`, `options` and `params`."""
    options = canonical(parse_toml(text, source), source, also=("command", "param"))
    command = options.pop("command", [])
    if not isinstance(command, list):
        raise Refused(f'{source}: command is a list of words, such as ["python", "train.py"]')
    params = options.pop("param", [])
    parse_parameters(params)
    parse_options(options, f"{source}: ")
    return {"command": [as_text(word) for word in command], "options": options, "params": params}
