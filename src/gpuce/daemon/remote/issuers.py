"""WLCG tokens: JWTs from the issuers that the site names. Needs the `serve` extra."""

from __future__ import annotations

import asyncio
import ipaddress
import json
import logging
import ssl
import time
from collections import defaultdict
from contextlib import suppress
from math import inf
from typing import Any

import httpx
import jwt

from gpuce.daemon.remote.tokens import uid_of
from gpuce.model.errors import Forbidden, Unauthorized
from gpuce.model.job import Principal
from gpuce.settings.remote import Issuer
from gpuce.textfile import read_text

log = logging.getLogger(__name__)

_ALGORITHMS = ["RS256", "RS384", "RS512", "PS256", "ES256", "ES384"]
_CLOCK_SKEW = 60
# Keys are fetched again when they are old, and for an unknown key, but not for every forged one.
_KEYS_SECONDS, _LEAST_SECONDS = 3600, 5
# While an issuer does not answer, its last keys hold for this long.
_OUTAGE_SECONDS = 2 * 86400
_MAX_REPLY_BYTES = 1 << 20


class Issuers:
    def __init__(self) -> None:
        self._keys: dict[tuple[str, str | None], tuple[float, dict[str | None, jwt.PyJWK]]] = {}
        self._tried_at: dict[tuple[str, str | None], float] = {}
        self._fetching: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def verify(self, token: str, issuers: tuple[Issuer, ...]) -> tuple[Principal, frozenset[str]]:
        try:
            # Until the signature is checked, this only chooses among the site's own issuers.
            named = jwt.decode(token, options={"verify_signature": False}).get("iss")
            issuer = next((issuer for issuer in issuers if issuer.url == named), None)
            if issuer is None:
                raise Unauthorized("the token's issuer is not one that this site trusts")
            key = await self._key(issuer, jwt.get_unverified_header(token).get("kid"))
            claims = jwt.decode(
                token,
                key.key,
                _ALGORITHMS,
                {"require": ["exp", "sub", "aud", "iss"]},
                audience=issuer.audience,
                issuer=issuer.url,
                leeway=_CLOCK_SKEW,
            )
        except (jwt.PyJWTError, TypeError, ValueError) as error:
            raise Unauthorized(f"the token is not valid: {error}") from None
        scopes = frozenset(scope.removesuffix(":/") for scope in str(claims.get("scope", "")).split())
        return Principal(_account(issuer, claims), f"{issuer.url},{claims['sub']}", issuer.vo), scopes

    async def _key(self, issuer: Issuer, key_id: str | None) -> jwt.PyJWK:
        source = issuer.url, issuer.jwks
        fetched_at, keys = self._keys.get(source, (-inf, {}))
        if key_id not in keys or time.monotonic() - fetched_at > _KEYS_SECONDS:
            async with self._fetching[issuer.url]:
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


def _account(issuer: Issuer, claims: dict[str, Any]) -> int:
    groups = claims.get("wlcg.groups")
    mapped = [name for group, name in issuer.groups.items() if isinstance(groups, list) and group in groups]
    name = issuer.subjects.get(claims["sub"]) or next(iter(mapped), issuer.account)
    if name is None:
        raise Forbidden("this site has no account for the token's subject or groups")
    if (uid := uid_of(name)) == 0:
        raise Forbidden("the site's settings map this token to root, which is never allowed")
    return uid


def _fetch_keys(issuer: Issuer) -> dict[str | None, jwt.PyJWK]:
    if issuer.jwks and issuer.jwks.startswith("/"):
        document = json.loads(read_text(issuer.jwks))
    else:
        configuration = f"{issuer.url.rstrip('/')}/.well-known/openid-configuration"
        document = _get(issuer.jwks or _get(configuration)["jwks_uri"])
    return {key.key_id: key for key in jwt.PyJWKSet.from_dict(document).keys}


def _get(url: str) -> Any:
    # The system's authorities, since httpx would otherwise trust only its own list. The hook sees redirects too.
    client = httpx.Client(
        verify=ssl.create_default_context(),
        timeout=10,
        follow_redirects=True,
        event_hooks={"request": [_require_tls]},
    )
    body = b""
    with client, client.stream("GET", url, headers={"Accept-Encoding": "identity"}) as response:
        for piece in response.raise_for_status().iter_raw():
            if len(body := body + piece) > _MAX_REPLY_BYTES:
                raise ValueError(f"the reply of {url} is too large")
    return json.loads(body)


def _require_tls(request: httpx.Request) -> None:
    with suppress(ValueError):  # Its host is a name, not an address.
        if request.url.scheme == "http" and ipaddress.ip_address(request.url.host).is_loopback:
            return
    if request.url.scheme != "https":
        raise ValueError(f"{request.url} is not https")
