"""The `gpuce` command. Each command's module is loaded only when it is used, and imports what it needs."""

from __future__ import annotations

import os
import sys

from gpuce import __version__
from gpuce.cli.parsing import Parser
from gpuce.model.errors import GpuceError, NotRunnable, Refused, suggestion
from gpuce.system.interpreter import prefer_own_packages, restore_locale

# For each command, its module and what it does. The module has a function of the command's name,
# which takes a parser and the arguments, and returns the exit status.
COMMANDS = {
    "gpus": ("devices", "show each device, and who or what is using it"),
    "run": ("foreground", "wait for idle GPUs and run a command on this terminal"),
    "submit": ("submitting", "queue a command, a job file or a sweep"),
    "ls": ("listing", "list jobs"),
    "show": ("showing", "show a job and its receipt"),
    "why": ("showing", "say why a job waits, or why it ended"),
    "logs": ("following", "print a job's output"),
    "wait": ("following", "wait until jobs have ended"),
    "cancel": ("controls", "stop jobs, or take them out of the queue"),
    "hold": ("controls", "keep waiting jobs from starting"),
    "release": ("controls", "let held jobs start"),
    "suspend": ("controls", "pause running jobs; they keep their GPUs"),
    "resume": ("controls", "let suspended jobs go on"),
    "retry": ("controls", "queue unsuccessful jobs again, under the same ids"),
    "purge": ("controls", "delete ended jobs and their logs"),
    "output": ("grid", "fetch the output files of a job's sandbox"),
    "usage": ("usage", "report GPU-hours held, used and wasted"),
    "drain": ("devices", "take a device or a target out of service"),
    "undrain": ("devices", "put it back"),
    "daemon": ("upkeep", "show or stop the daemon"),
    "doctor": ("upkeep", "check drivers, targets and settings"),
    "repair": ("repairing", "save what can be saved of a damaged store"),
    "blahp": ("grid", "serve the BLAH protocol on standard input and output"),
    "serve": ("tokens", "serve the REST API and the web page"),
    "token": ("tokens", "create, list or revoke tokens for that service"),
    "certify": ("certify", "run probe jobs against a deployment"),
    "apel": ("apel", "write accounting records for APEL"),
    "glue": ("glue", "print the site's GLUE 2 description"),
}
# The commands that work with --server.
_REMOTE = {
    *("gpus", "run", "submit", "ls", "show", "why", "logs", "wait", "output", "usage", "certify"),
    *("cancel", "hold", "release", "suspend", "resume", "retry", "purge"),
}

_HELP = """\
usage: gpuce [--pretend N | --server URL] COMMAND ...

Run jobs on GPUs that are really idle.

commands:
{commands}

options:
  --pretend N   use N pretend GPUs, kept apart from real jobs (or set GPUCE_PRETEND)
  --server URL  use the queue that `gpuce serve` offers there (or set GPUCE_SERVER)
  --version     print the version

examples:
  gpuce run --gpus 2 -- python train.py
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
    if not url.strip() or url in COMMANDS:
        raise Refused("--server takes an address, such as https://ce.example.org:8443")
    os.environ["GPUCE_SERVER"] = url


_GLOBAL_FLAGS = {"--pretend": _pretend, "--server": _server}


def _dispatch(name: str, arguments: list[str]) -> int:
    if name in ("-h", "--help", "help"):
        print(_HELP.format(commands="\n".join(f"  {name:9}{does}" for name, (_, does) in COMMANDS.items())))
        return 0
    if name == "--version":
        print(f"gpuce {__version__}")
        return 0
    if name not in COMMANDS:
        raise Refused(f"unknown command {name!r}{suggestion(name, COMMANDS) or '; see `gpuce --help`'}")
    if os.environ.get("GPUCE_SERVER") and name not in _REMOTE and "--help" not in arguments:
        raise Refused(f"`{name}` works only on this machine; leave out --server, and unset GPUCE_SERVER")
    module, does = COMMANDS[name]
    command = getattr(__import__(f"gpuce.cli.{module}", fromlist=[name]), name)
    return int(command(Parser(name, does), arguments))
