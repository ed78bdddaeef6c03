"""The `gpuce` command. Each command's module is loaded only when it is used, and imports what it needs."""

from __future__ import annotations

import gc
import os
import sys
from importlib import import_module
from typing import TYPE_CHECKING

from gpuce import __version__
from gpuce.cli import commands
from gpuce.model.errors import GpuceError, NotRunnable, Refused, Unauthorized
from gpuce.system.interpreter import prefer_own_packages, restore_locale
from gpuce.system.portability import require_linux

if TYPE_CHECKING:
    from gpuce.cli.parsing import CliCommand, Section

_SECTIONS: dict[Section, str] = {
    "jobs": "running jobs",
    "controls": "controlling them",
    "machine": "the machine",
    "site": "serving a site",
}
# It sets up SSH and the settings, which any system can do.
_NEEDS_NO_QUEUE = "host"
_HELP = """\
usage: gpuce [--pretend N | --server URL] COMMAND ...

Run jobs on GPUs that are really idle.

{commands}

options:
  --pretend N   use N pretend GPUs, apart from real jobs (or set GPUCE_PRETEND)
  --server URL  use the queue at ssh://HOST or https://SITE (or GPUCE_SERVER)
  --version     print the version

examples:
  gpuce run -g 2 python train.py
  gpuce submit --param lr=0.1,0.01 -- python train.py --lr {{lr}}
  gpuce --pretend 2 run -- printenv CUDA_VISIBLE_DEVICES

`gpuce COMMAND --help` says more."""


def main(arguments: list[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else list(arguments)
    name = ""
    prefer_own_packages()
    restore_locale()
    for stream in sys.stdout, sys.stderr:
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    try:
        while arguments and arguments[0].partition("=")[0] in _GLOBAL_FLAGS:
            flag, equals, value = arguments.pop(0).partition("=")
            _GLOBAL_FLAGS[flag](value if equals or not arguments else arguments.pop(0))
        _pretend(os.environ.get("GPUCE_PRETEND") or "0")
        name, *rest = arguments or ["--help"]
        if name == "help" and rest:
            name, rest = rest[0], ["--help"]
        status = _dispatch(name, rest)
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        # The reader has what it wanted, as with `| head`. Python must not try to flush again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 141
    except (GpuceError, OSError) as error:
        print(f"gpuce: {error}", file=sys.stderr)
        server = os.environ.get("GPUCE_SERVER", "")
        if isinstance(error, Unauthorized) and server and ":" not in server:
            print(f"A bare name means HTTPS. To use SSH, write ssh://{server}", file=sys.stderr)
        if name == "run":
            return error.status if isinstance(error, NotRunnable) else 125
        return 2 if isinstance(error, Refused) else 1
    except KeyboardInterrupt:
        return 130


def _pretend(count: str) -> None:
    if not count.isdecimal() or int(count) > 64:
        raise Refused(f"--pretend takes a number of GPUs up to 64, not {count!r}")
    if int(count) or "GPUCE_PRETEND" in os.environ:
        os.environ["GPUCE_PRETEND"] = str(int(count))


def _server(url: str) -> None:
    if not url.strip() or url in command_names():
        raise Refused("--server takes an address, such as ssh://me@box2 or https://ce.example.org:8443")
    os.environ["GPUCE_SERVER"] = url


_GLOBAL_FLAGS = {"--pretend": _pretend, "--server": _server}


def _dispatch(name: str, arguments: list[str]) -> int:
    if name in ("-h", "--help", "help"):
        print(_help())
        return 0
    if name == "--version":
        print(f"gpuce {__version__}")
        return 0
    if name not in (names := command_names()):
        from gpuce.cli.foreignwords import instead_of_command

        raise Refused(f"unknown command {name!r}{instead_of_command(name, names) or '; see `gpuce --help`'}")
    command = load_command(name)
    if not command.remote and name != _NEEDS_NO_QUEUE and "--help" not in arguments:
        if os.environ.get("GPUCE_SERVER"):
            raise Refused(f"`{name}` works only on this machine; leave out --server, and unset GPUCE_SERVER")
        require_linux()
    return command.run(name, arguments)


def command_names() -> list[str]:
    files = os.listdir(commands.__path__[0])
    return sorted(file.removesuffix(".py") for file in files if file.endswith(".py") and file[0].isalpha())


def load_command(name: str) -> CliCommand:
    # Modules are never garbage. Searching them, while they load and again at exit, is a tenth of a quick command.
    gc.disable()
    try:
        command: CliCommand = import_module(f"{commands.__name__}.{name}").main
    finally:
        gc.freeze()
        gc.enable()
    return command


def _help() -> str:
    loaded = {name: load_command(name) for name in command_names()}
    sections = [
        [
            f"{title}:",
            *(f"  {name:12}{one.summary}" for name, one in loaded.items() if one.section == section),
        ]
        for section, title in _SECTIONS.items()
    ]
    return _HELP.format(commands="\n\n".join(map("\n".join, sections)))
