"""The settings that the daemon goes by."""

from __future__ import annotations

import asyncio
import logging
import os
from typing import Any

import msgspec

from gpuce import settings
from gpuce.home import user_settings_file
from gpuce.model.errors import Refused
from gpuce.queue.queue import Queue
from gpuce.settings import Settings
from gpuce.system import owners

log = logging.getLogger(__name__)

# The user's settings file, whether it has to exist, and the number of pretend GPUs.
Source = tuple[str, bool, str]


class SettingsFollower:
    """Settings follow the latest client that needed them. The last good ones are stored, for a restart."""

    def __init__(self, queue: Queue) -> None:
        self._queue, self._site = queue, queue.site
        self._stamp: object = None

    async def restore(self) -> None:
        try:
            self._apply(self._queue.store.settings.get(), self._last_source()[2])
        except Refused as error:
            log.warning("the stored settings cannot be used: %s", error)
        await self.refresh()

    async def refresh(self) -> None:
        """For work that no client has asked for."""
        try:
            await self.follow(self._last_source())
        except Refused as error:
            log.warning("keeping the last good settings: %s", error)

    async def follow(self, source: Source) -> None:
        """Reads the settings again if they may have changed, or raises Refused."""
        if self._site.home.system:
            source = user_settings_file(self._site.environ), False, ""
        with owners.on_behalf_of(os.geteuid()):
            stamp = [source, await asyncio.to_thread(settings.stamp, source[0])]
            if stamp == self._stamp:
                return
            tables = await asyncio.to_thread(
                settings.read_tables, *source[:2], site_wide=self._site.home.system
            )
        self._apply(tables, source[2])
        self._stamp = stamp
        self._queue.store.settings_source.set(source)
        self._queue.store.settings.set(_without_defaults(tables))

    async def for_submission(self, source: Source, local: bool) -> Settings:
        """The system daemon takes a user's default options, and nothing else of theirs."""
        await self.follow(source)
        site = self._site.settings
        if not (self._site.home.system and local):
            return site
        own = await asyncio.to_thread(settings.read_own, source[0])
        targets = {name: dict(table) for name, table in site.targets.items()}
        for name, table in own.targets.items():
            merged = {**targets.get(name, {}).get("defaults", {}), **table.get("defaults", {})}
            targets.setdefault(name, {})["defaults"] = merged
        return msgspec.structs.replace(site, defaults={**site.defaults, **own.defaults}, targets=targets)

    def _last_source(self) -> Source:
        environ = self._site.environ
        path, required, pretend = self._queue.store.settings_source.get() or (
            user_settings_file(environ),
            False,
            environ.get("GPUCE_PRETEND"),
        )
        return path, required, pretend or ""

    def _apply(self, tables: dict[str, Any], pretend: str | None) -> None:
        if pretend:
            self._site.environ["GPUCE_PRETEND"] = pretend
        self._queue.targets.configure(settings.convert(tables, Settings))


def _without_defaults(tables: dict[str, Any]) -> dict[str, Any]:
    """Default variables may be secrets, and no stored job needs them."""
    return {
        key: _without_defaults(value) if isinstance(value, dict) else value
        for key, value in tables.items()
        if key != "defaults"
    }
