"""TOML job files: `command`, `param`, `params`, and the options' names."""

from __future__ import annotations

from gpuce.api.requests import JobFile
from gpuce.formats.options import parse_options, split_options
from gpuce.formats.sweep import as_text, by_name, parse_parameters
from gpuce.formats.toml import parse_toml
from gpuce.model.errors import Refused


def parse_job_file(text: str, source: str) -> JobFile:
    options, others = split_options(parse_toml(text, source), source, also=("command", "param", "params"))
    command = others.get("command", [])
    if not isinstance(command, list):
        raise Refused(f'{source}: command is a list of words, such as ["python", "train.py"]')
    params = by_name(others.get("param", []))
    parse_parameters(params)
    parse_options(options, f"{source}: ")
    file: JobFile = {"command": [as_text(word) for word in command], "options": options, "params": params}
    if (table := others.get("params")) is not None:
        if not isinstance(table, str | list):
            raise Refused(
                f"{source}: params is a table's file or a list of rows; for lists of values, write param"
            )
        file["table"] = table
    return file
