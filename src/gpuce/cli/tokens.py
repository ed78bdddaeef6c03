"""`gpuce token` and `gpuce serve`."""

from __future__ import annotations

import secrets

from gpuce.api import calls
from gpuce.cli.output import local_time, print_json, print_table
from gpuce.cli.parsing import Parser, duration
from gpuce.connections.local import SocketConnection
from gpuce.model.errors import GpuceError, Refused
from gpuce.model.tokens import PREFIX, SCOPES, digest


def token(parser: Parser, arguments: list[str]) -> int:
    parser.examples(
        "gpuce token create --expires 7d --scope compute.read", "gpuce token list", "gpuce token revoke ID"
    )
    parser.add_argument("action", choices=["create", "list", "revoke"])
    parser.add_argument("ids", nargs="*", metavar="ID", help="the tokens to revoke")
    parser.add_argument(
        "--scope", action="append", metavar="S", help=f"of {', '.join(SCOPES)} (default: all)"
    )
    parser.add_argument("--expires", default="90d", metavar="TIME", help="how long it holds (default 90d)")
    parser.add_argument("--name", default="", help="a reminder of what it is for")
    parser.add_argument("--user", help="whom it stands for, if not you; for administrators")
    parser.add_json()
    parsed = parser.parse(arguments)
    if bool(parsed.ids) != (parsed.action == "revoke"):
        raise Refused("`revoke`, and only that, takes ids; `gpuce token list` shows them")
    connection = SocketConnection()
    if parsed.action == "create":
        seconds = duration("--expires", parsed.expires)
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


def serve(parser: Parser, arguments: list[str]) -> int:
    parser.examples("gpuce serve", "gpuce serve --host 0.0.0.0 --certificate host.pem --key host.key")
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default 127.0.0.1)")
    parser.add_argument("--port", type=int, default=8443, help="default 8443; 0 takes a free one")
    parser.add_argument("--certificate", metavar="FILE", help="for TLS, which any address but loopback needs")
    parser.add_argument("--key", metavar="FILE", help="the certificate's key, if it is in another file")
    parser.add_argument(
        "--behind-proxy", metavar="ADDRESS", help="a proxy at this address does the TLS instead"
    )
    parsed = parser.parse(arguments)
    try:
        from gpuce.web.listening import listen
    except ImportError as error:
        raise GpuceError(
            f"the service needs gpuce's extra `serve` ({error}); pip install '.[serve]'"
        ) from None
    listen(parsed.host, parsed.port, parsed.certificate, parsed.key, parsed.behind_proxy)
    return 0
