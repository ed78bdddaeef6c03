"""The queue's targets, each made when it is first needed, and the settings that they follow."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from gpuce import settings
from gpuce.model.errors import Refused
from gpuce.model.parsers import target_names
from gpuce.settings import Settings
from gpuce.targets.local.target import LocalTarget
from gpuce.targets.registry import load_kind
from gpuce.targets.target import Site, Target


class Targets:
    """`made` is called with each new one."""

    def __init__(self, site: Site, made: Callable[[Target[Any]], None]) -> None:
        # Those that have unfinished jobs, and that the settings did not describe when the daemon started.
        self.missed: set[str] = set()
        self._site = site
        self._made = made
        self._targets: dict[str, Target[Any]] = {}

    def __iter__(self) -> Iterator[Target[Any]]:
        return iter(self._targets.values())

    @property
    def local(self) -> LocalTarget:
        target = self.get("local")
        assert isinstance(target, LocalTarget)
        return target

    def get(self, name: str) -> Target[Any]:
        """Raises Refused for one that the settings do not describe."""
        if name not in self._targets:
            kind, own = _kind_and_settings(name, self._site.settings)
            self._targets[name] = kind(name, self._site, own)
            self._made(self._targets[name])
        return self._targets[name]

    def named(self, names: str) -> list[Target[Any]]:
        """By `a,b`, or by `all`."""
        try:
            found = self.all_names() if names == "all" else target_names(names)
        except ValueError as error:
            raise Refused(f"on: {error}") from None
        return list(map(self.get, dict.fromkeys(found)))

    def all_names(self) -> list[str]:
        return ["local", *self._site.settings.targets, *target_names(self._site.settings.default_target)]

    def is_known(self, name: str) -> bool:
        try:
            return bool(self.get(name))
        except Refused:
            return False

    def if_made(self, name: str) -> Target[Any] | None:
        return self._targets.get(name)

    def kind_of(self, name: str) -> str:
        return str(self._site.settings.targets.get(name, {}).get("kind", name))

    def configure(self, new: Settings) -> None:
        """Changes nothing if it raises Refused."""
        own = {name: _kind_and_settings(name, new) for name in new.targets}
        for name, target in self._targets.items():
            try:
                own[name] = _kind_and_settings(name, new)
            except Refused:
                own[name] = type(target), target.settings  # Its table is gone, and its jobs are not.
            if own[name][0] is not type(target):
                raise Refused(f"the kind of target {name} has changed; run `gpuce daemon stop` first")
        self._site.settings = new
        for name, target in self._targets.items():
            target.configure(own[name][1])
        for name in self.missed & own.keys():
            self.get(name)


def _kind_and_settings(name: str, site: Settings) -> tuple[type[Target[Any]], object]:
    table = site.targets.get(name, {})
    kind = load_kind(str(table.get("kind", name)), list(site.targets))
    if (kind is LocalTarget) != (name == "local"):
        raise Refused(f"[targets.{name}]: this machine has one queue, and its name is local")
    return kind, settings.convert(settings.own_keys(table), kind.Settings, f"targets.{name}.")
