"""Where a remote user's notifications may go."""

from __future__ import annotations

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

from gpuce.daemon.messenger import scheme_of
from gpuce.model.errors import Forbidden
from gpuce.settings.remote import ServeSettings

# Parsers disagree about the host of anything less plain. Apprise's other parameters can name a second server,
# a file of this machine's, or a way round the check of certificates.
_QUERY = r"(?:to|from|name|format|priority|tags|channel|topic|token)=[\w.~%@:+,-]*"
_PLAIN = re.compile(
    rf"(\w+)://(?:[\w.~%:+=-]*@)?([\w.:-]+)(?:/[\w./~%@:+=#-]*)?(?:\?{_QUERY}(?:&{_QUERY})*)?", re.ASCII
)


def is_allowed(url: str, settings: ServeSettings) -> bool:
    if not (plain := _PLAIN.fullmatch(url)):
        return False
    origin = f"{plain[1]}://{plain[2]}".lower()
    return any(fnmatchcase(origin, one.lower().rstrip("/")) for one in settings.allow_notify)


def check(urls: Iterable[str], settings: ServeSettings) -> None:
    """The refusal goes into the audit log, and for some services even the host is a secret."""
    for url in (url for url in urls if not is_allowed(url, settings)):
        allowed = (
            f"{', '.join(settings.allow_notify)}, with only plain parameters"
            if settings.allow_notify
            else "none"
        )
        raise Forbidden(f"this site does not let remote jobs notify {scheme_of(url)} (it allows {allowed})")
