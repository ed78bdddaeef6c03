"""Which subject holds each pool account, and who is banned. Every call asks, so both are kept in memory too."""

from __future__ import annotations

import os
from typing import Any, NamedTuple

from gpuce.store.database import Database
from gpuce.store.journal import Identity, Journal

OF_KIND = "SELECT document FROM identities WHERE kind = ? ORDER BY rowid"


class Lease(NamedTuple):
    account: str
    uid: int
    subject: str
    vo: str
    leased_at: float


class LeaseTable:
    def __init__(self, database: Database, journal: Journal) -> None:
        self._database, self._journal = database, journal
        self._keep([Lease(*row) for row in _rows(database, "lease")])

    def add(self, lease: Lease) -> None:
        self._keep([*self.by_uid.values(), lease])
        self._journal.set_identity("lease", lease.uid, lease)

    def remove(self, uid: int) -> None:
        self._keep([lease for lease in self.by_uid.values() if lease.uid != uid])
        self._journal.set_identity("lease", uid, None)

    def uids_with_jobs(self) -> set[int]:
        return {uid for (uid,) in self._database.rows("SELECT DISTINCT uid FROM totals WHERE count > 0")}

    def has_others_jobs(self, uid: int, subject: str, local_too: bool) -> bool:
        query = "SELECT 1 FROM tallies WHERE uid = ? AND coalesce(subject != ?, ?) LIMIT 1"
        return bool(self._database.value(query, uid, os.fsencode(subject), local_too))

    def _keep(self, leases: list[Lease]) -> None:
        self.by_uid = {lease.uid: lease for lease in leases}
        self.by_subject: dict[str, list[Lease]] = {}
        for lease in leases:
            self.by_subject.setdefault(lease.subject, []).append(lease)


class Ban(NamedTuple):
    # A uid or a subject.
    who: int | str
    reason: str
    banned_by: str
    banned_at: float


class BanTable:
    def __init__(self, database: Database, journal: Journal) -> None:
        self._journal = journal
        self.all = {row[0]: Ban(*row) for row in _rows(database, "ban")}

    def add(self, ban: Ban) -> None:
        self.all[ban.who] = ban
        self._journal.set_identity("ban", ban.who, ban)

    def remove(self, who: int | str) -> None:
        del self.all[who]
        self._journal.set_identity("ban", who, None)


def _rows(database: Database, kind: Identity) -> list[list[Any]]:
    return [database.parsed(document) for (document,) in database.rows(OF_KIND, kind)]
