"""The daemon's targets, and the settings that they follow."""

from __future__ import annotations

import asyncio
import logging
import os
from collections.abc import Callable, Coroutine
from typing import Any

import msgspec

from gpuce import settings
from gpuce.devices.vendor import mask_variables
from gpuce.home import Home, user_settings_file
from gpuce.model.errors import Refused
from gpuce.model.job import Job
from gpuce.settings import Settings
from gpuce.store.ledger import IS_UNFINISHED, Ledger
from gpuce.store.room import Room
from gpuce.targets.local.target import LocalTarget
from gpuce.targets.registry import load_kind
from gpuce.targets.target import Site, Target

log = logging.getLogger(__name__)

# The user's settings file, whether it has to exist, and the number of pretend GPUs.
Source = tuple[str, bool, str]


class Targets:
    """Settings follow the latest client that needed them. The last good ones are stored, for a restart."""

    def __init__(
        self, home: Home, ledger: Ledger, room: Room, spawn: Callable[[Coroutine[Any, Any, None]], None]
    ) -> None:
        database = ledger.database
        masks = mask_variables()
        environ = {name: value for name, value in os.environ.items() if name not in masks}
        self.site = Site(home, ledger, room, Settings(), environ, database.recall("drains", {}))
        self._spawn = spawn
        self._targets: dict[str, Target] = {}
        self._stamp: object = None

        source = database.recall("source") or (
            user_settings_file(environ),
            False,
            environ.get("GPUCE_PRETEND"),
        )
        try:
            self._apply(database.recall("settings", {}), source[2])
            self.follow((source[0], source[1], source[2] or ""))
        except Refused as error:
            log.warning("keeping the last good settings: %s", error)
        local = self.get("local")
        assert isinstance(local, LocalTarget)
        self.local = local
        for name in database.recall("targets", []):
            if database.value(f"SELECT 1 FROM jobs WHERE {IS_UNFINISHED} AND target = ? LIMIT 1", name):
                try:
                    self.get(name)
                except Refused as error:
                    log.warning("cannot follow the jobs on %s: %s", name, error)
        ledger.listeners.append(self._wake_for)

    def follow(self, source: Source) -> None:
        """Reads the settings again if they may have changed, or raises Refused."""
        if self.site.home.system:
            source = user_settings_file(self.site.environ), False, ""
        stamp = [source, settings.stamp(source[0])]
        if stamp != self._stamp:
            tables = settings.read_tables(source[0], source[1], site_wide=self.site.home.system)
            self._apply(tables, source[2])
            self._stamp = stamp
            self.site.ledger.database.remember("source", list(source))
            self.site.ledger.database.remember("settings", _without_defaults(tables))

    async def settings_of(self, source: Source, local: bool) -> Settings:
        """For a submission. The system daemon takes a user's default options, and nothing else of theirs."""
        self.follow(source)
        site = self.site.settings
        if not (self.site.home.system and local):
            return site
        own = await asyncio.to_thread(settings.read_own, source[0])
        targets = {name: dict(table) for name, table in site.targets.items()}
        for name, table in own.targets.items():
            merged = {**targets.get(name, {}).get("defaults", {}), **table.get("defaults", {})}
            targets.setdefault(name, {})["defaults"] = merged
        return msgspec.structs.replace(site, defaults={**site.defaults, **own.defaults}, targets=targets)

    def get(self, name: str) -> Target:
        if name not in self._targets:
            kind, own = _kind_and_settings(name, self.site.settings)
            self._targets[name] = target = kind(name, self.site, own)
            database = self.site.ledger.database
            database.remember("targets", sorted({*database.recall("targets", []), name}))
            self._spawn(target.run())
        return self._targets[name]

    def wake(self) -> None:
        for target in self._targets.values():
            target.wake()

    def close(self) -> None:
        for target in self._targets.values():
            target.close()

    def _wake_for(self, job: Job) -> None:
        if target := self._targets.get(job.spec.target):
            target.wake()

    def _apply(self, tables: dict[str, Any], pretend: str | None) -> None:
        new = settings.convert(tables, Settings)
        own = {name: _kind_and_settings(name, new) for name in new.targets}
        for name, target in self._targets.items():
            try:
                own[name] = _kind_and_settings(name, new)
            except Refused:
                own[name] = type(target), target.settings  # Its table is gone, and its jobs are not.
            if own[name][0] is not type(target):
                raise Refused(f"the kind of target {name} has changed; run `gpuce daemon stop` first")
        self.site.settings = new
        if pretend:
            self.site.environ["GPUCE_PRETEND"] = pretend
        for name, target in self._targets.items():
            target.configure(own[name][1])


def _kind_and_settings(name: str, site: Settings) -> tuple[type[Target], Any]:
    table = site.targets.get(name, {})
    kind = load_kind(str(table.get("kind", name)), list(site.targets))
    if (kind is LocalTarget) != (name == "local"):
        raise Refused(f"[targets.{name}]: this machine has one queue, and its name is local")
    return kind, settings.convert(settings.own_keys(table), kind.Settings, f"targets.{name}.")


def _without_defaults(tables: dict[str, Any]) -> dict[str, Any]:
    """Default variables may be secrets, and no stored job needs them."""
    return {
        key: _without_defaults(value) if isinstance(value, dict) else value
        for key, value in tables.items()
        if key != "defaults"
    }
