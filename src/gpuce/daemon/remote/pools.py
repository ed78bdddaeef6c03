"""Pool accounts, each leased to one subject.

A lease never ends by itself. An account's files may be anywhere on a site, so only an administrator can say that
the next holder would find none.
"""

from __future__ import annotations

import asyncio
import logging
import os
import time
from collections.abc import Callable, Collection

from gpuce.api import calls
from gpuce.api.calls import NoParams
from gpuce.api.identity import EndLeaseParams, LeaseView
from gpuce.daemon.access import Caller
from gpuce.daemon.binding import Binding, bind
from gpuce.daemon.remote import accounts
from gpuce.daemon.remote.claims import Bearer
from gpuce.daemon.remote.files import remove_uploads
from gpuce.daemon.views import timestamp
from gpuce.home import Home
from gpuce.model.errors import Forbidden, GpuceError, NotFound, Refused
from gpuce.model.states import UNFINISHED
from gpuce.queue.queue import Queue
from gpuce.store.identities import BanTable, Lease, LeaseTable
from gpuce.store.jobs import Criteria, Whose
from gpuce.store.selection import Selection
from gpuce.store.tallies import EVERY_ID
from gpuce.system import export, owners

log = logging.getLogger(__name__)

_FILES_NAMED = 10


class Pools:
    """`is_calling` says whether a uid has a call in progress."""

    def __init__(
        self, queue: Queue, leases: LeaseTable, bans: BanTable, is_calling: Callable[[int], bool]
    ) -> None:
        self._queue, self._site = queue, queue.site
        self._leases, self._bans, self._is_calling = leases, bans, is_calling
        # The uids whose leases are being ended.
        self._clearing: set[int] = set()

    def bindings(self) -> list[Binding]:
        return [bind(calls.LEASES, self.listed), bind(calls.END_LEASE, self.end)]

    def is_mapped(self, uid: int) -> bool:
        """Whether the settings have the account for issuers' users. The daemon's own never counts."""
        return uid != os.getuid() and self._site.settings.serve.maps_to(uid, owners.account(uid).name)

    def lease_on(self, uid: int) -> Lease | None:
        return None if uid == os.getuid() else self._leases.by_uid.get(uid)

    async def uid_for(self, bearer: Bearer) -> int:
        serve = self._site.settings.serve
        if (rule := bearer.issuer.rule_for(bearer.sub, bearer.groups)) is None:
            raise Forbidden("this site has no account for the token's subject or groups")
        pool = serve.pools[rule]
        if shared := next((name for name in serve.shared_accounts if name in pool), None):
            return self._usable(await asyncio.to_thread(accounts.uid_of, shared))
        if (lease := self._lease_of(bearer, pool)) is None:
            lease = await self._lease(bearer, pool)
        if await asyncio.to_thread(accounts.uid_of, lease.account) != lease.uid:
            raise Forbidden(f"the account {lease.account} has changed its uid; ask the site to end its lease")
        if self._leases.by_uid.get(lease.uid) != lease:
            raise GpuceError("the lease of your account has just been ended; try again")
        return self._usable(lease.uid)

    def _usable(self, uid: int) -> int:
        if uid == 0:
            raise Forbidden("the site's settings map this token to root, which is never allowed")
        if not self._site.home.system and uid != os.getuid():
            raise Forbidden("this is a private queue, which cannot run jobs as the token's account")
        if uid in self._clearing:
            raise GpuceError("the lease of your account is being ended; try again")
        return uid

    def _lease_of(self, bearer: Bearer, pool: Collection[str]) -> Lease | None:
        return next(
            (one for one in self._leases.by_subject.get(bearer.subject, ()) if one.account in pool), None
        )

    async def _lease(self, bearer: Bearer, pool: Collection[str]) -> Lease:
        by_name = bearer.sub in bearer.issuer.subjects
        taken = {lease.account for lease in self._leases.by_uid.values()}
        if not by_name:
            taken |= self._site.settings.serve.reserved
        uids = await asyncio.to_thread(_uids_of, [name for name in pool if name not in taken])
        # Another request of the same subject may have been quicker.
        if lease := self._lease_of(bearer, pool):
            return lease
        free = {
            name: uid
            for name, uid in uids.items()
            if uid is not None
            and not (uid in self._leases.by_uid or uid in self._bans.all or uid in self._clearing)
        }
        used = self._leases.uids_with_jobs()
        # An account that the site gave this subject by name may have been their login, with jobs from then.
        clean = [
            name
            for name, uid in free.items()
            if uid not in used or not self._leases.has_others_jobs(uid, bearer.subject, local_too=not by_name)
        ]
        if not clean:
            raise GpuceError(
                f"this site has no free account for the VO {bearer.issuer.vo}. Its administrator can add some, "
                "free one with `gpuce leases end`, or name one in shared_accounts"
            )
        # Where the subject has jobs already, they stay within its reach.
        name = max(clean, key=lambda name: free[name] in used)
        lease = Lease(name, self._usable(free[name]), bearer.subject, bearer.issuer.vo, time.time())
        self._leases.add(lease)
        log.info("the account %s is leased to %a", name, bearer.subject)
        return lease

    async def listed(self, caller: Caller, params: NoParams) -> list[LeaseView]:
        caller.must_be_admin("see the leases")
        serve = self._site.settings.serve
        leases = {lease.account: lease for lease in self._leases.by_uid.values()}
        uids = await asyncio.to_thread(_uids_of, sorted({*serve.accounts, *leases}))
        used = self._leases.uids_with_jobs()

        def view(name: str, uid: int | None) -> LeaseView:
            shown = LeaseView(account=name, state="free", subject=None, vo=None, leased_at=None)
            if lease := leases.get(name):
                shown["subject"], shown["vo"] = lease.subject, lease.vo
                shown["state"], shown["leased_at"] = "leased", timestamp(lease.leased_at)
            elif uid is None:
                shown["state"] = "missing"
            elif name in serve.shared_accounts:
                shown["state"] = "shared"
            elif uid in used:
                shown["state"] = "uncleared"
            return shown

        return [view(name, uid) for name, uid in uids.items()]

    async def end(self, caller: Caller, params: EndLeaseParams) -> None:
        caller.must_be_admin("end a lease")
        name = params["account"]
        uid = next((one.uid for one in self._leases.by_uid.values() if one.account == name), None)
        if uid is None and name not in self._site.settings.serve.accounts:
            raise NotFound(f"no issuer maps to an account {name[:60]!r}; `gpuce leases` lists them")
        uid = await asyncio.to_thread(accounts.uid_of, name) if uid is None else uid
        if uid in self._clearing:
            raise Refused(f"the lease of {name} is being ended already")
        self._clearing.add(uid)
        try:
            obstacle = self._use_of(uid)
            # An account that has left the pools has no next holder, and may be somebody's login.
            if not obstacle and (name in self._site.settings.serve.accounts or self.is_mapped(uid)):
                with owners.on_behalf_of(os.geteuid()):
                    obstacle = await self._remains_of(uid) or await self._clear(uid)
            if obstacle:
                raise Refused(f"cannot end the lease of {name}: {obstacle}")
            self._move_ban_to_holder(uid)
            self._leases.remove(uid)
        finally:
            self._clearing.remove(uid)

    def _move_ban_to_holder(self, uid: int) -> None:
        """Otherwise they would simply lease another account, and this one would stay out of the pool."""
        if (ban := self._bans.all.get(uid)) and (lease := self._leases.by_uid.get(uid)):
            if lease.subject not in self._bans.all:
                self._bans.add(ban._replace(who=lease.subject))
            if self.is_mapped(uid):
                self._bans.remove(uid)

    def _use_of(self, uid: int) -> str | None:
        if self._queue.store.tallies.total(Whose(uid), UNFINISHED):
            return "it has unfinished jobs; cancel them, or ban their owner"
        return (
            "its holder is using it at this moment; try again, or ban them" if self._is_calling(uid) else None
        )

    async def _remains_of(self, uid: int) -> str | None:
        if uid in (0, os.getuid()):
            return "the queue itself runs as that account, which can only be shared, with shared_accounts"
        if paths := await asyncio.to_thread(accounts.files_of, uid, _FILES_NAMED + 1):
            named = ", ".join(map(repr, paths[:_FILES_NAMED])) + " and more" * (len(paths) > _FILES_NAMED)
            return f"its next holder would get {named}; remove the account's files, here and on the nodes"
        if pid := await asyncio.to_thread(accounts.stray_process, uid):
            return f"its process {pid} is still running"
        return None

    async def _clear(self, uid: int) -> str | None:
        """Removes all that gpuce keeps of the account, except its usage. Returns what could not be."""
        store = self._queue.store
        for token in store.tokens.of(uid):
            store.tokens.delete(token)
        async for page in Selection(store, [EVERY_ID], Criteria(Whose(uid))).pages():
            await self._queue.cleaner.purge(page)
        await asyncio.to_thread(remove_uploads, self._site.home, uid)
        if not await asyncio.to_thread(_remove_exported, self._site.home, uid):
            return "its folder in the site's shared_folder could not be removed"
        return "some of its jobs could not be purged; try again" if store.tallies.total(Whose(uid)) else None


def _uids_of(names: list[str]) -> dict[str, int | None]:
    return {name: accounts.find_uid(name) for name in names}


def _remove_exported(home: Home, uid: int) -> bool:
    """Whether the account is now without a folder on the site's export."""
    if (folder := export.target_of(home.export_link(uid))) is None:
        return True
    with owners.acting_as(uid):
        if export.is_own(folder, uid):
            owners.remove_tree(folder, uid)
        return not export.is_own(folder, uid)
