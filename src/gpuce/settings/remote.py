"""`[serve]`: what the REST service takes, and from whom."""

from __future__ import annotations

from typing import TYPE_CHECKING

from msgspec import Struct

from gpuce.api.options import OPTIONS
from gpuce.settings.values import Duration, Size

if TYPE_CHECKING:
    from gpuce.settings import Settings


class Issuer(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """An issuer of WLCG tokens, whose users are of one VO. The first rule that matches gives the account."""

    url: str
    audience: tuple[str, ...]
    vo: str
    subjects: dict[str, str] = {}
    groups: dict[str, str] = {}
    account: str | None = None
    # Where its keys are, as a URL or a file, if not where its OpenID configuration says.
    jwks: str | None = None


class ServeSettings(Struct, frozen=True, kw_only=True):
    issuers: tuple[Issuer, ...] = ()
    # In place of those that `offered_targets` would choose.
    allow_targets: tuple[str, ...] = ()
    # Options that remote users may not give unless they are listed.
    allow_options: tuple[str, ...] = ()
    # Where remote jobs' files may come from and go, each as `scheme://host[:port]`, with `*` for any part.
    allow_transfers: tuple[str, ...] = ()
    max_body: Size = Size(4 << 20)
    # For all of one user's uploads that no job has taken yet.
    max_sandbox: Size = Size(10 << 30)
    max_sandbox_files: int = 1000
    max_connections: int = 512
    # How long a client may take over a request's head or its body, and pause within an upload.
    max_delay: Duration = Duration(60)
    # Requests a second for each token, after a burst of twice as many.
    max_rate: int = 500

    def __post_init__(self) -> None:
        choices = [name for name, option in OPTIONS.items() if option.remote == "if_allowed"]
        for name in set(self.allow_options) - set(choices):
            raise ValueError(f"allow_options has {name[:60]!r}, and takes only {', '.join(choices)}")


def offered_targets(settings: Settings) -> list[str]:
    """The targets that remote users get, with their default first.

    A host that names a batch system is a head node, and runs their jobs itself only if the site allows that by name.
    """
    usual = settings.default_target
    batch = [name for name in (*settings.targets, usual) if name != "local"]
    offered = dict.fromkeys(settings.serve.allow_targets or batch or ["local"])
    return sorted(offered, key=lambda name: name != usual)
