"""`gpuce users`."""

from __future__ import annotations

from gpuce.api import calls
from gpuce.api.types import UserView
from gpuce.cli.output import note, print_json, print_table
from gpuce.cli.parsing import Parser, command
from gpuce.connections.opening import open_connection
from gpuce.model.units import format_size

_HEADER = "USER", "RUNNING", "WAITING", "GPUS", "OUTSIDE", "WANTED", "RECENT", "SHARE", "WEIGHT", "DISK"


@command("site", "show each user's jobs, GPUs, fair share and disk use", remote=True)
def main(parser: Parser, arguments: list[str]) -> int:
    parser.description = (
        "GPUS are those of a user's running jobs, over their limit. OUTSIDE are cards that they hold without\n"
        "the queue, and WANTED those of their waiting jobs. RECENT is their GPU-hours as fair share counts them:\n"
        "whoever has the fewest for their WEIGHT goes first. Only an administrator sees others' DISK."
    )
    parser.examples("gpuce users", "gpuce users --json")
    parser.add_json()
    parsed = parser.parse(arguments)
    users = open_connection().call(calls.USERS, {"disk": True})
    if parsed.json:
        print_json(users)
    elif users:
        print_table(_HEADER, [_row(user) for user in users])
        for reason in filter(None, (user["held_up"] for user in users)):
            note(reason)
    else:
        print("nobody has used this queue lately")
    return 0


def _row(user: UserView) -> list[object]:
    limit, disk = user["gpu_limit"], user["disk_bytes"]
    return [
        user["user"],
        user["running"],
        user["waiting"] + user["held"],
        user["gpus"] if limit is None else f"{user['gpus']}/{limit}",
        user["gpus_outside"],
        user["gpus_wanted"],
        f"{user['recent_gpu_hours']:.1f}h",
        f"{user['share']:.0%}",
        f"{user['weight']:g}",
        disk and format_size(disk),
    ]
