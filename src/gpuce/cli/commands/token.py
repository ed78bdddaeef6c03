"""`gpuce token`."""

from __future__ import annotations

import secrets

from gpuce.api import calls
from gpuce.cli.output import local_time, print_json, print_table
from gpuce.cli.parsing import Parser, command, duration
from gpuce.connections.local import SocketConnection
from gpuce.model.errors import Refused
from gpuce.model.tokens import PREFIX, SCOPES, digest


@command("site", "create, list or revoke tokens for the REST service")
def main(parser: Parser, arguments: list[str]) -> int:
    parser.examples(
        "gpuce token create --expires 7d --scope compute.read", "gpuce token list", "gpuce token revoke ID"
    )
    parser.add_argument("action", choices=["create", "list", "revoke"])
    parser.add_argument("ids", nargs="*", metavar="ID", help="the tokens to revoke")
    parser.add_argument(
        "--scope", action="append", metavar="S", help=f"of {', '.join(SCOPES)} (default: all)"
    )
    parser.add_argument("--expires", metavar="TIME", help="how long it holds (default 90d)")
    parser.add_argument("--name", default="", help="a reminder of what it is for")
    parser.add_argument("--user", help="whom it stands for, if not you; for administrators")
    parser.add_json()
    parsed = parser.parse(arguments)
    if bool(parsed.ids) != (parsed.action == "revoke"):
        raise Refused("`revoke`, and only that, takes ids; `gpuce token list` shows them")
    connection = SocketConnection()
    if parsed.action == "create":
        seconds = None if parsed.expires is None else duration("--expires", parsed.expires)
        words = ",".join(parsed.scope or SCOPES).replace(",", " ").split()
        scopes = [word if "." in word else f"compute.{word}" for word in words]
        secret = PREFIX + secrets.token_urlsafe(32)
        connection.call(
            calls.ADD_TOKEN,
            {
                "hashed": digest(secret),
                "user": parsed.user,
                "name": parsed.name,
                "scopes": scopes,
                "seconds": seconds,
            },
        )
        print_json({"token": secret}) if parsed.json else print(secret)
    elif parsed.action == "revoke":
        for token_id in parsed.ids:
            connection.call(calls.REVOKE_TOKEN, {"token_id": token_id})
    elif parsed.json:
        print_json(connection.call(calls.TOKENS, {}))
    else:
        rows = [
            [one["id"], one["user"], one["name"], local_time(one["expires_at"]), " ".join(one["scopes"])]
            for one in connection.call(calls.TOKENS, {})
        ]
        print_table(["ID", "USER", "NAME", "EXPIRES", "SCOPES"], rows) if rows else print("no tokens")
    return 0
