"""The settings that the daemon goes by."""

from __future__ import annotations

import asyncio
import logging
import os
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import msgspec

from gpuce import settings
from gpuce.home import user_settings_file
from gpuce.model.errors import Refused
from gpuce.queue.queue import Queue
from gpuce.settings import Settings, lastgood
from gpuce.store.values import StoredValue
from gpuce.system import disk, owners
from gpuce.targets.registry import load_kind

log = logging.getLogger(__name__)

# The user's settings file, whether it has to exist, and the number of pretend GPUs.
Source = tuple[str, bool, str]
T = TypeVar("T")

_WATCH_SECONDS = 2.0
# An editor empties a file before it writes it.
_WRITING_SECONDS = 0.2
# Of each user's own file, which may take seconds to parse.
_OWN_AT_ONCE = 4


class SettingsFollower:
    """Settings follow the latest client that needed them. The last good ones are stored, for a restart.

    A fault in a user's own file refuses that user's call. A fault in the site's refuses nobody's: the site's last
    good settings stay in force, and `fault` says what is wrong.
    """

    def __init__(self, queue: Queue) -> None:
        self.fault: str | None = None
        self._queue, self._site, self._shared = queue, queue.site, queue.site.home.system
        self._stamp: object = None
        self._good = StoredValue[lastgood.Files | None](queue.store.database, "site_files", None)
        self._reading = asyncio.Lock()
        self._are_local = self._shared and not any(map(disk.on_network, self._site_files()))
        # Every call to the system daemon may wait for this thread, so it does nothing else.
        self._thread = ThreadPoolExecutor(1, "settings") if self._shared else None
        self._reading_own: dict[int, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(_OWN_AT_ONCE))

    async def restore(self) -> None:
        """A system daemon that has never had good settings must not serve, and raises Refused."""
        if self._shared:
            try:
                await self.follow(self._last_source())
            except Refused as error:
                raise Refused(
                    f"{error}. There are no earlier good settings, so the queue cannot start"
                ) from None
            self._site.spawn(self._watch())
            return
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

    async def follow(self, source: Source, anew: bool = False) -> None:
        """Reads the settings again if they may have changed, or raises Refused."""
        if self._shared:
            source = user_settings_file(self._site.environ), False, ""
        # Every call to the system daemon asks, and a thread takes far longer than a look at a local disk.
        seen = (
            settings.stamp(source[0]) if self._are_local else await self._in_thread(settings.stamp, source[0])
        )
        stamp = [source, seen]
        if stamp != self._stamp or anew:
            async with self._reading:
                if stamp != self._stamp or anew:
                    await self._read(source)
                    self._stamp = stamp

    async def for_submission(self, source: Source, local: bool) -> Settings:
        """The system daemon takes a user's default options, and nothing else of theirs."""
        await self.follow(source)
        if not (self._shared and local) or source[0] in self._site_files():
            return self._site.settings
        async with self._reading_own[owners.current_uid()]:
            return await asyncio.to_thread(_with_own_defaults, self._site.settings, source[0])

    async def _watch(self) -> None:
        """A fault may also be put right elsewhere, as by installing a plug-in."""
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            await self.follow(self._last_source(), anew=self.fault is not None)

    async def _read(self, source: Source) -> None:
        try:
            files = await self._in_thread(self._read_site_files, self._good.get() or {})
            await self._use(files, source)
        except Refused as fault:
            await self._keep_to_last_good(fault, source)
            return
        if self.fault is not None:
            log.info("the site's settings are good again")
        self.fault = None
        self._good.set(files)
        await self._publish(files)

    async def _keep_to_last_good(self, fault: Refused, source: Source) -> None:
        """Raises Refused if there are none, or if they do not help because the fault is the user's."""
        if not self._shared or self._stamp is None:
            published = (
                None if self._shared else await self._in_thread(lastgood.published, self._site.environ)
            )
            if not (good := published or self._good.get()):
                raise fault
            await self._use(good, source)
            await self._publish(good)
        if self.fault != (complaint := lastgood.complaint(fault)):
            log.error("%s", complaint)
        self.fault = complaint

    async def _use(self, site_files: lastgood.Files, source: Source) -> None:
        tables = await self._in_thread(settings.read_tables, *source[:2], self._shared, site_files)
        self._apply(tables, source[2])
        self._queue.store.settings_source.set(source)
        self._queue.store.settings.set(_without_defaults(tables))

    async def _publish(self, files: lastgood.Files) -> None:
        try:
            if self._shared:
                await self._in_thread(lastgood.publish, self._site.home, files)
        except OSError as error:
            log.warning("cannot publish the settings for private queues: %s", error)

    def _site_files(self) -> list[str]:
        return [settings.SITE_FILE, *[user_settings_file(self._site.environ)] * self._shared]

    def _read_site_files(self, good: lastgood.Files) -> lastgood.Files:
        """A file that has gone or is being written must not be taken for one that sets no limits. It blocks."""
        files = {}
        for path in self._site_files():
            files[path] = settings.read_table(path)
            if self._shared and good.get(path) and not files[path]:
                time.sleep(_WRITING_SECONDS)
                if not os.path.exists(path):
                    raise Refused(
                        f"{path} is missing; to have the default settings, leave an empty file there"
                    )
                files[path] = settings.read_table(path)
        return files

    async def _in_thread(self, work: Callable[..., T], *arguments: object) -> T:
        with owners.on_behalf_of(os.geteuid()):
            return await asyncio.get_running_loop().run_in_executor(self._thread, work, *arguments)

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
        new = settings.convert(tables, Settings)
        if self._shared:
            # With a misspelt one, every submission would be refused.
            target = str(new.forced().get("target") or new.default_target)
            load_kind(str(new.targets.get(target, {}).get("kind", target)), list(new.targets))
        self._queue.targets.configure(new)


def _with_own_defaults(site: Settings, path: str) -> Settings:
    own = settings.read_own(path)
    targets = {name: dict(table) for name, table in site.targets.items()}
    for name, table in own.targets.items():
        if not isinstance(defaults := table.get("defaults", {}), dict):
            raise Refused(f"{path}: [targets.{name}.defaults] must be a table of job options")
        merged = {**targets.get(name, {}).get("defaults", {}), **defaults}
        targets.setdefault(name, {})["defaults"] = merged
    return msgspec.structs.replace(site, defaults={**site.defaults, **own.defaults}, targets=targets)


def _without_defaults(tables: dict[str, Any]) -> dict[str, Any]:
    """Default variables may be secrets, and no stored job needs them."""
    return {
        key: _without_defaults(value) if isinstance(value, dict) else value
        for key, value in tables.items()
        if key != "defaults"
    }
