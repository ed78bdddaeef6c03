"""The caller's bearer token, found as WLCG's tools find it, and the authorities that it trusts."""

from __future__ import annotations

import os
import re
import ssl
from collections.abc import Iterator, Mapping
from contextlib import suppress

from gpuce.formats.text import decode
from gpuce.model.errors import Refused, Unauthorized

_MAX_TOKEN_BYTES = 1 << 16
_GRID_AUTHORITIES = "/etc/grid-security/certificates"


def find_token(environ: Mapping[str, str], given: str | None = None) -> str:
    for source, content in [("the token", given)] if given is not None else _candidates(environ):
        if token := content.strip():
            return _checked(token, source)
    raise Unauthorized(
        "found no token; set BEARER_TOKEN or BEARER_TOKEN_FILE. `gpuce token create` on the server makes one"
    )


def token_in(path: str) -> str:
    return _checked(_read(path).strip(), path)


def _checked(token: str, source: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9._~+/-]+=*", token):
        raise Unauthorized(f"{source} is not a bearer token; it must be one word and nothing else")
    return token


def _candidates(environ: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    yield "BEARER_TOKEN", environ.get("BEARER_TOKEN", "")
    if named := environ.get("BEARER_TOKEN_FILE"):
        yield named, _read(named)
    for folder in filter(None, [environ.get("XDG_RUNTIME_DIR"), "/tmp"]):
        path = f"{folder}/bt_u{os.geteuid()}"
        # Anyone can make a name in /tmp, and their token would hand them our jobs.
        if os.path.lexists(path) and os.lstat(path).st_uid == os.geteuid():
            yield path, _read(path)


def _read(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return decode(file.read(_MAX_TOKEN_BYTES), path)
    except OSError as error:
        raise Unauthorized(f"cannot read the token in {path}: {error.strerror}") from None
    except Refused as error:
        raise Unauthorized(f"cannot read the token in {error}") from None


def trusted_authorities(environ: Mapping[str, str]) -> ssl.SSLContext:
    """The system's, or those of SSL_CERT_FILE, and the grid's."""
    context = ssl.create_default_context()
    add_authorities(context, environ)
    return context


def add_authorities(context: ssl.SSLContext, environ: Mapping[str, str]) -> None:
    """`environ` may be a command's, which names one that the daemon's own variables do not."""
    if (file := environ.get("SSL_CERT_FILE")) and file != os.environ.get("SSL_CERT_FILE"):
        with suppress(OSError):
            context.load_verify_locations(cafile=file)
    if os.path.isdir(folder := environ.get("X509_CERT_DIR") or _GRID_AUTHORITIES):
        context.load_verify_locations(capath=folder)
