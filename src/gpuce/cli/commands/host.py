"""`gpuce host`."""

from __future__ import annotations

from gpuce.cli.parsing import Parser, command
from gpuce.home import Home
from gpuce.model.errors import Refused

_DESCRIPTION = """\
Make targets of the machines that you can reach with ssh.

add     installs gpuce there, checks it, and writes the target into your settings. The host needs
        only Python 3.11 or later. It is safe to run again.
ls      shows each host, and whether it answers.
login   logs in, for a host that asks for a password or a code, and keeps that connection.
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
    add("name", nargs="?", metavar="NAME", help="the target's name, for --on")
    add(
        "destination",
        nargs="?",
        metavar="DESTINATION",
        help="as for ssh, or an https:// address (default: NAME)",
    )
    add("--on", metavar="TARGET", help="the target to use there, such as slurm (default: its own default)")
    add("--python", metavar="P", help="the Python to use there, if gpuce finds none or the wrong one")
    add("--migrate", action="store_true", help="convert the store there, though an older gpuce uses it")
    add("--force", action="store_true", help="remove it though it has unfinished jobs, and give those up")
    parser.add_json()
    parsed = parser.parse(arguments)
    for option, action in _ACTION_OF.items():
        if getattr(parsed, option) not in (None, False) and parsed.action != action:
            raise Refused(f"--{option} is for `gpuce host {action}`")
    if parsed.action != "ls" and parsed.name is None:
        raise Refused(f"which host? Give its name, as in `gpuce host {parsed.action} box2`")
    if parsed.action != "add" and parsed.destination is not None:
        raise Refused(f"`gpuce host {parsed.action}` takes one name")
    if parsed.action == "add" and Home().system:
        raise Refused(
            "this machine's queue is shared by its users, and cannot log in to hosts as you. Use a host's queue "
            "directly, with `gpuce --server ssh://DESTINATION ...`, or set GPUCE_HOME for a private queue"
        )
    from gpuce.cli.hosts import adding, listing, login, removing

    if parsed.action == "add":
        adding.add(parsed.name, parsed.destination, parsed.on, parsed.python, parsed.migrate, parsed.json)
    elif parsed.action == "login":
        login.log_in(parsed.name, parsed.json)
    elif parsed.action == "remove":
        removing.remove(parsed.name, parsed.force, parsed.json)
    else:
        listing.show(parsed.name, parsed.json)
    return 0
