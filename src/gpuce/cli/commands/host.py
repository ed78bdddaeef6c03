"""`gpuce host`."""

from __future__ import annotations

from gpuce.cli.parsing import Parser, command
from gpuce.home import Home
from gpuce.model.errors import Refused

_DESCRIPTION = """\
Make targets of the machines that you can reach with ssh.

add     installs gpuce there, checks it, and writes the target into your settings. The host needs
        only Python 3.11 or later. The destination is as for ssh, or a site's https:// address,
        and is NAME by default. It is safe to run again.
ls      shows each host, and whether it answers.
login   logs in, for a host that asks for a password or a code, and keeps that connection.
        For a site's service, it keeps the token that BEARER_TOKEN or the usual places have.
remove  takes the target out of your settings."""
# The options that only one action takes.
_ACTION_OF = {"on": "add", "python": "add", "migrate": "add", "force": "remove"}


@command("machine", "add, list or remove the machines that you reach with ssh")
def main(parser: Parser, arguments: list[str]) -> int:
    parser.description = _DESCRIPTION
    parser.examples(
        "gpuce host add box2",
        "gpuce host add big me@login.example.org --on slurm",
        "gpuce host add site https://ce.example.org:8443",
        "gpuce host login big",
    )
    add = parser.add_argument
    add("action", choices=["add", "ls", "login", "remove"], nargs="?", default="ls")
    # Under this name, the parser takes them after an option too.
    add("ids", nargs="*", metavar="NAME", help="the target's name; for `add`, its DESTINATION may follow")
    add("--on", metavar="TARGET", help="the target to use there, such as slurm (default: its own default)")
    add("--python", metavar="P", help="the Python to use there, if gpuce finds none or the wrong one")
    add("--migrate", action="store_true", help="convert the store there, though an older gpuce uses it")
    add("--force", action="store_true", help="remove it though it has unfinished jobs, and give those up")
    parser.add_json()
    parsed = parser.parse(arguments)
    name, destination = [*parsed.ids, None, None][:2]
    for option, action in _ACTION_OF.items():
        if getattr(parsed, option) not in (None, False) and parsed.action != action:
            raise Refused(f"--{option} is for `gpuce host {action}`")
    if len(parsed.ids) > (most := 2 if parsed.action == "add" else 1):
        raise Refused(f"unknown argument {parsed.ids[most]}; see `gpuce host --help`")
    if parsed.action == "add" and Home().system:
        raise Refused(
            "this machine's queue is shared by its users, and cannot log in to hosts as you. Use a host's queue "
            "directly, with `gpuce --server ssh://DESTINATION ...`, or set GPUCE_HOME for a private queue"
        )
    from gpuce.cli.hosts import adding, listing, login, removing

    if parsed.action == "ls":
        listing.show(name, parsed.json)
    elif name is None:
        raise Refused(f"which host? Give its name, as in `gpuce host {parsed.action} box2`")
    elif parsed.action == "add":
        adding.add(name, destination, parsed.on, parsed.python, parsed.migrate, parsed.json)
    elif parsed.action == "login":
        login.log_in(name, parsed.json)
    else:
        removing.remove(name, parsed.force, parsed.json)
    return 0
