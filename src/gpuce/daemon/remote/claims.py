"""What a token's claims must be, and what they allow, by version 1.3 of the WLCG Common JWT Profiles."""

from __future__ import annotations

import re
import time
from typing import Any, NamedTuple

from gpuce.model.errors import Unauthorized
from gpuce.model.tokens import SCOPES
from gpuce.model.units import format_duration
from gpuce.settings.remote import Issuer

REQUIRED = ["sub", "exp", "iss", "wlcg.ver", "aud", "iat", "jti"]
ANY_AUDIENCE = "https://wlcg.cern.ch/jwt/v1/any"
CLOCK_SKEW = 60
_STORAGE = {f"storage.{verb}" for verb in ("read", "create", "modify", "stage", "poll")}


class Bearer(NamedTuple):
    """The holder of a valid token."""

    issuer: Issuer
    sub: str
    groups: list[str]
    scopes: frozenset[str]
    token_id: str

    @property
    def subject(self) -> str:
        return f"{self.issuer.url},{self.sub}"


def bearer_of(claims: dict[str, Any], issuer: Issuer) -> Bearer:
    """For claims whose signature, issuer and audience have been checked."""
    sub, groups, scope = claims["sub"], claims.get("wlcg.groups", []), claims.get("scope", "")
    if not _matches(r"0*1\.[0-9]+", claims["wlcg.ver"]):
        raise _invalid("its wlcg.ver is not 1.0 or a later 1.x")
    if not _matches(r"[ -~]{1,255}", sub):
        raise _invalid("its sub is not 1 to 255 characters of ASCII")
    if not (isinstance(groups, list) and all(isinstance(one, str) for one in (*groups, scope))):
        raise _invalid("its wlcg.groups is not a list of strings, or its scope is not a string")
    _check_life(claims, issuer.max_life)
    return Bearer(issuer, sub, groups, _scopes(scope.split(), groups, issuer), str(claims["jti"]))


def _check_life(claims: dict[str, Any], longest: float) -> None:
    issued_at, expires_at = claims["iat"], claims["exp"]
    if not (isinstance(issued_at, int | float) and isinstance(expires_at, int | float)):
        raise _invalid("its iat or exp is not a number")
    # The profile allows for a slow clock only at the start of a token's life.
    if expires_at <= time.time():
        raise _invalid("it has expired")
    if expires_at - issued_at > longest + CLOCK_SKEW:
        raise _invalid(f"this site takes tokens that hold for {format_duration(longest)} at most")


def _scopes(words: list[str], groups: list[str], issuer: Issuer) -> frozenset[str]:
    """Groups count only in a token that has no capability at all, not even one for storage."""
    if _STORAGE.intersection(words):
        raise _invalid("it has a storage scope with no path")
    if any(word.partition(":")[0] in (*SCOPES, *_STORAGE) for word in words):
        return frozenset(word.removesuffix(":/") for word in words)
    is_member = any(group == f"/{issuer.vo}" or group in issuer.groups for group in groups)
    return frozenset(SCOPES if is_member else ())


def _matches(pattern: str, value: object) -> bool:
    return isinstance(value, str) and re.fullmatch(pattern, value) is not None


def _invalid(why: str) -> Unauthorized:
    return Unauthorized(f"the token is not valid: {why}")
