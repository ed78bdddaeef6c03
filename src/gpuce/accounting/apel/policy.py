"""Which runs a site publishes, and under whose name."""

from __future__ import annotations

import pwd
from functools import cache

from gpuce.model.usage import RunUsage
from gpuce.settings import Settings
from gpuce.settings.grid import served_vos
from gpuce.store.accounts.records import Origin


class Policy:
    """`shared` is for the accounts of a system daemon."""

    def __init__(self, settings: Settings, shared: bool) -> None:
        self.site = settings.site
        self._shared = shared
        self._trusts = cache(self._look_up_trust)
        # A private queue that serves no VO holds only what its owner ran or chose to import.
        by_default = served_vos(settings) or ([] if shared else ["*"])
        self._vos = frozenset(by_default if self.site.publish_vos is None else self.site.publish_vos)

    def publishes(self, vo: str | None) -> bool:
        return "*" in self._vos or (vo or self.site.fallback_vo) in self._vos

    def as_published(self, run: RunUsage, origin: Origin) -> RunUsage:
        """Without its subject, unless that is known to be true."""
        owners_word = not self._shared and origin != "imported"
        if not run.subject or run.verified or owners_word or self._trusts(run.user, run.vo):
            return run
        return run._replace(subject=None)

    def _look_up_trust(self, user: str, vo: str | None) -> bool:
        try:
            return self.site.trusts(pwd.getpwnam(user).pw_uid, vo)
        except (KeyError, ValueError):
            # An imported log may name accounts that this machine lacks.
            return user in self.site.front_ends.get(vo or "", ())
