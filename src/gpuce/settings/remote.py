"""`[serve]`: what the REST service takes, and from whom."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING

from msgspec import Struct

from gpuce.api.options import OPTIONS
from gpuce.settings.values import Duration, Size

if TYPE_CHECKING:
    from gpuce.settings import Settings


# A name, a range such as `dteam[001-050]`, or a list of either.
Accounts = str | tuple[str, ...]
_LARGEST_RANGE = 10_000


class Issuer(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """An issuer of WLCG tokens, whose users are of one VO. The first rule that matches gives their pool."""

    url: str
    audience: tuple[str, ...]
    vo: str
    subjects: dict[str, Accounts] = {}
    groups: dict[str, Accounts] = {}
    account: Accounts | None = None
    # Where its keys are, as a URL or a file, if not where its OpenID configuration says.
    jwks: str | None = None
    # The longest that the token profile recommends.
    max_life: Duration = Duration(6 * 3600)

    @property
    def rules(self) -> list[Accounts]:
        return [*self.subjects.values(), *self.groups.values(), *filter(None, [self.account])]

    def rule_for(self, sub: str, groups: list[str]) -> Accounts | None:
        by_group = (accounts for group, accounts in self.groups.items() if group in groups)
        return self.subjects.get(sub) or next(by_group, self.account) or None


class ServeSettings(Struct, frozen=True, kw_only=True, dict=True):
    issuers: tuple[Issuer, ...] = ()
    # Accounts that all the subjects of a rule use together. Any other is leased to one.
    shared_accounts: tuple[str, ...] = ()
    # Of gpuce's own tokens. It is the token profile's longest for those that can be revoked.
    max_token_life: Duration = Duration(400 * 86400)
    # In place of those that `offered_targets` would choose.
    allow_targets: tuple[str, ...] = ()
    # Options that remote users may not give unless they are listed.
    allow_options: tuple[str, ...] = ()
    # Where remote jobs' files may come from and go, each as `scheme://host[:port]`, with `*` for any part.
    allow_transfers: tuple[str, ...] = ()
    # Where their notifications may go, likewise.
    allow_notify: tuple[str, ...] = ()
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
        for name in set(self.shared_accounts) - self.accounts:
            raise ValueError(f"shared_accounts has {name[:60]!r}, which no issuer maps to")

    @cached_property
    def pools(self) -> dict[Accounts, dict[str, None]]:
        """For each of the issuers' rules, its accounts in their order."""
        return {rule: dict.fromkeys(_names(rule)) for issuer in self.issuers for rule in issuer.rules}

    @cached_property
    def accounts(self) -> frozenset[str]:
        """All that an issuer maps to."""
        return frozenset(name for pool in self.pools.values() for name in pool)

    @cached_property
    def reserved(self) -> frozenset[str]:
        """Those that are for a named subject, even if they are in a pool too."""
        rules = [rule for issuer in self.issuers for rule in issuer.subjects.values()]
        return frozenset(name for rule in rules if len(self.pools[rule]) == 1 for name in self.pools[rule])

    def maps_to(self, uid: int, name: str) -> bool:
        return name in self.accounts or str(uid) in self.accounts


def _names(accounts: Accounts) -> Iterator[str]:
    for word in [accounts] if isinstance(accounts, str) else accounts:
        if (
            not (match := re.fullmatch(r"([^][\s]*)(?:\[([0-9]{1,10})-([0-9]{1,10})\]([^][\s]*))?", word))
            or not word
        ):
            raise ValueError(f"{word[:60]!r} is neither an account nor a range such as dteam[001-050]")
        before, first, last, after = match.groups()
        if first is None:
            yield word
        elif 0 < len(numbers := range(int(first), int(last) + 1)) <= _LARGEST_RANGE:
            yield from (f"{before}{number:0{len(first)}}{after}" for number in numbers)
        else:
            raise ValueError(f"the range {word[:60]} must have from 1 to {_LARGEST_RANGE:,} accounts")


def offered_targets(settings: Settings) -> list[str]:
    """The targets that remote users get, with their default first.

    A host that names a batch system is a head node, and runs their jobs itself only if the site allows that by name.
    Likewise, an issuer's users get no target that runs under the owner's login on another machine.
    """
    usual = settings.default_target.split(",")
    named = [name for name in (*settings.targets, *usual) if name != "local"]
    batch = [name for name in named if not settings.is_host(name)]
    hosts = [] if settings.serve.issuers else list(filter(settings.is_host, named))
    offered = dict.fromkeys(settings.serve.allow_targets or [*(batch or ["local"]), *hosts])
    return sorted(offered, key=lambda name: name not in usual)
