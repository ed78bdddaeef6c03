"""WLCG tokens: JWTs from the issuers that the site names. Needs the `serve` extra."""

from __future__ import annotations

import asyncio
import ipaddress
import json
import logging
import os
import ssl
import time
from collections import defaultdict
from contextlib import suppress
from functools import partial
from math import inf
from typing import Any

import httpx
import jwt

from gpuce.daemon.remote.claims import ANY_AUDIENCE, CLOCK_SKEW, REQUIRED, Bearer, bearer_of
from gpuce.model.errors import Unauthorized
from gpuce.settings.remote import Issuer
from gpuce.textfile import read_text

log = logging.getLogger(__name__)

_ALGORITHMS = ["RS256", "RS384", "RS512", "PS256", "ES256", "ES384"]
# Keys are fetched again when they are old, and for an unknown key, but not for every forged one.
_KEYS_SECONDS, _LEAST_SECONDS = 3600, 5
# While an issuer does not answer, its last keys hold for this long.
_OUTAGE_SECONDS = 2 * 86400
_MAX_REPLY_BYTES = 1 << 20
_WELL_KNOWN = "/.well-known/openid-configuration"
_GRID_AUTHORITIES = "/etc/grid-security/certificates"


class Issuers:
    def __init__(self) -> None:
        self._keys: dict[tuple[str, str | None], tuple[float, dict[str | None, jwt.PyJWK]]] = {}
        self._tried_at: dict[tuple[str, str | None], float] = {}
        self._fetching: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def verify(self, token: str, issuers: tuple[Issuer, ...]) -> Bearer:
        try:
            # Until the signature is checked, this only chooses among the site's own issuers.
            named = jwt.decode(token, options={"verify_signature": False}).get("iss")
            issuer = next((issuer for issuer in issuers if issuer.url == named), None)
            if issuer is None:
                raise Unauthorized("the token's issuer is not one that this site trusts")
            if (key_id := jwt.get_unverified_header(token).get("kid")) is None:
                raise Unauthorized("the token is not valid: its header has no kid")
            key = await self._key(issuer, key_id)
            claims = jwt.decode(
                token,
                key.key,
                _ALGORITHMS,
                {"require": REQUIRED},
                audience=[*issuer.audience, ANY_AUDIENCE],
                issuer=issuer.url,
                leeway=CLOCK_SKEW,
            )
        except (jwt.PyJWTError, TypeError, ValueError, OverflowError, RecursionError) as error:
            raise Unauthorized(f"the token is not valid: {error}") from None
        return bearer_of(claims, issuer)

    async def _key(self, issuer: Issuer, key_id: str) -> jwt.PyJWK:
        source = issuer.url, issuer.jwks
        fetched_at, keys = self._keys.get(source, (-inf, {}))
        fetching = self._fetching[issuer.url]
        # An issuer that does not answer holds up one request at a time, and not all that have a known key.
        if key_id not in keys or (time.monotonic() - fetched_at > _KEYS_SECONDS and not fetching.locked()):
            async with fetching:
                if time.monotonic() - self._tried_at.get(source, -inf) > _LEAST_SECONDS:
                    try:
                        self._keys[source] = time.monotonic(), await asyncio.to_thread(_fetch_keys, issuer)
                    except Exception as error:
                        log.warning("cannot fetch the keys of %s: %r", issuer.url, error)
                    self._tried_at[source] = time.monotonic()
            fetched_at, keys = self._keys.get(source, (-inf, {}))
        if key_id not in keys or time.monotonic() - fetched_at > _OUTAGE_SECONDS:
            raise Unauthorized("the token's key is not among its issuer's, or those cannot be fetched")
        return keys[key_id]


def _fetch_keys(issuer: Issuer) -> dict[str | None, jwt.PyJWK]:
    if issuer.jwks and issuer.jwks.startswith("/"):
        document = json.loads(read_text(issuer.jwks))
    else:
        document = _get(issuer.jwks or _configuration(issuer)["jwks_uri"], issuer)
    return {key.key_id: key for key in jwt.PyJWKSet.from_dict(document).keys}


def _configuration(issuer: Issuer) -> Any:
    """An issuer whose URL has a path may have it in either of two places."""
    url = httpx.URL(issuer.url)
    path = url.path.rstrip("/")
    try:
        document = _get(str(url.copy_with(path=path + _WELL_KNOWN)), issuer)
    except httpx.HTTPStatusError:
        if not path:
            raise
        document = _get(str(url.copy_with(path=_WELL_KNOWN + path)), issuer)
    if document.get("issuer", issuer.url) != issuer.url:
        raise ValueError(f"its configuration is that of {document['issuer']}")
    return document


def _authorities() -> ssl.SSLContext:
    """The system's, since httpx would otherwise trust only its own list, and the grid's."""
    context = ssl.create_default_context()
    context.load_verify_locations(capath=os.environ.get("X509_CERT_DIR") or _GRID_AUTHORITIES)
    return context


def _get(url: str, issuer: Issuer) -> Any:
    # The hook sees redirects too.
    client = httpx.Client(
        verify=_authorities(),
        timeout=10,
        follow_redirects=True,
        event_hooks={"request": [partial(_require_tls, issuer)]},
    )
    body = b""
    with client, client.stream("GET", url, headers={"Accept-Encoding": "identity"}) as response:
        for piece in response.raise_for_status().iter_raw():
            if len(body := body + piece) > _MAX_REPLY_BYTES:
                raise ValueError(f"the reply of {url} is too large")
    return json.loads(body)


def _require_tls(issuer: Issuer, request: httpx.Request) -> None:
    """Plain HTTP is for trying things out on loopback, and only if the site's own settings begin with it."""
    with suppress(ValueError):  # Its host is a name, not an address.
        if (issuer.jwks or issuer.url).startswith("http:") and ipaddress.ip_address(
            request.url.host
        ).is_loopback:
            return
    if request.url.scheme != "https":
        raise ValueError(f"{request.url} is not https")
