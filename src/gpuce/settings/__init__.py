"""The settings: the site's file, and over it the user's."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any, Literal, TypeVar, cast, get_args, get_origin

import msgspec
from msgspec import Struct

from gpuce.api.options import OPTIONS, Options
from gpuce.connections import delays
from gpuce.devices.idle import Thresholds
from gpuce.formats.options import parse_options, split_options
from gpuce.formats.toml import parse_toml
from gpuce.home import user_settings_file
from gpuce.model.attempt import NodeSettings
from gpuce.model.errors import Refused, suggestion
from gpuce.model.units import parse_duration, parse_size
from gpuce.model.usage import HOST
from gpuce.settings import lastgood
from gpuce.settings.limits import Limit, Limits, SystemSettings
from gpuce.settings.remote import ServeSettings
from gpuce.settings.sections import (
    ContainerSettings,
    DaemonSettings,
    DeviceSettings,
    IdleSettings,
    MeterSettings,
    TransferSettings,
)
from gpuce.settings.site import REMOVED, SiteSettings
from gpuce.settings.values import Size
from gpuce.system import owners
from gpuce.textfile import read_text

SITE_FILE = "/etc/gpuce/config.toml"
_PER_GPU = {"cpus_per_gpu": OPTIONS["cpus"], "mem_per_gpu": OPTIONS["mem"]}
_ONE_JOBS_OWN = {"key", "after", "after_any", "after_each", "env_file", "cwd", "stdout", "stderr"}
S = TypeVar("S", bound=Struct)


class Settings(Struct, frozen=True, dict=True):
    idle: IdleSettings = IdleSettings()
    devices: DeviceSettings = DeviceSettings()
    containers: ContainerSettings = ContainerSettings()
    transfer: TransferSettings = TransferSettings()
    meter: MeterSettings = MeterSettings()
    site: SiteSettings = SiteSettings()
    serve: ServeSettings = ServeSettings()
    limits: Limits = Limits()
    system: SystemSettings = SystemSettings()
    daemon: DaemonSettings = DaemonSettings()
    defaults: dict[str, Any] = {}
    # Each table is checked by its target's own class.
    targets: dict[str, dict[str, Any]] = {}

    @property
    def thresholds(self) -> Thresholds:
        return Thresholds(**plain(self.idle))

    @cached_property
    def for_nodes(self) -> NodeSettings:
        """The sections that a shepherd reads, as plain data."""
        return cast(NodeSettings, {name: plain(getattr(self, name)) for name in NodeSettings.__annotations__})

    @property
    def default_target(self) -> str:
        return str(self.defaults_for(None).get("target", "local"))

    def is_host(self, target: str) -> bool:
        return self.targets.get(target, {}).get("kind") == HOST

    def defaults_for(self, target: str | None) -> Options:
        """The checked default options of a target."""
        return {name: value for given, _ in self._defaults(target) for name, value in given.items()}

    def forced(self) -> Options:
        """The checked options that no job can override."""
        given, per_gpu = _parse_defaults(self.system.force, "[system.force]")
        for name in given.keys() & _ONE_JOBS_OWN or (f"{name}_per_gpu" for name in per_gpu):
            raise Refused(f"[system.force] cannot set {name}")
        return given

    def per_gpu_for(self, target: str) -> Options:
        """The `cpus` and `mem` that a job gets for each GPU, unless it names its own."""
        return {name: value for _, given in self._defaults(target) for name, value in given.items()}

    def _defaults(self, target: str | None) -> list[tuple[Options, Options]]:
        table = self.targets.get(target or "", {})
        return [
            _parse_defaults(self.defaults, "[defaults]"),
            _parse_defaults({key: table[key] for key in _PER_GPU if key in table}, f"[targets.{target}]"),
            _parse_defaults(table.get("defaults", {}), f"[targets.{target}.defaults]"),
        ]


def own_keys(table: Mapping[str, Any]) -> dict[str, Any]:
    """A target's table, less the keys that every target has."""
    return {key: value for key, value in table.items() if key not in ("kind", "defaults", *_PER_GPU)}


def read_table(path: str) -> dict[str, Any]:
    """Not checked yet. It is empty if there is no such file."""
    return parse_toml(read_text(path), path) if os.path.exists(path) else {}


def read_tables(
    user_file: str, required: bool = False, site_wide: bool = False, known: lastgood.Files | None = None
) -> dict[str, Any]:
    """The two files, each checked, as one table for `convert`. With `site_wide`, the second is the site's too.

    Those that are `known` are taken from there, and not read.
    """
    known = known or {}
    if required and user_file not in known and not os.path.exists(user_file):
        raise Refused(f"GPUCE_CONFIG names {user_file}, which does not exist")
    merged: dict[str, Any] = {}
    for path in SITE_FILE, user_file:
        table = known[path] if path in known else read_table(path)
        try:
            is_the_sites = site_wide or path in (SITE_FILE, *known)
            for section in () if is_the_sites else table.keys() & {"limits", "system"}:
                raise Refused(f"the settings under [{section}] are the site's, and belong in {SITE_FILE}")
            one = convert(table, Settings)
            one.forced()
            for target in [None, *one.targets]:
                one.defaults_for(target)
        except Refused as error:
            raise Refused(f"{path}: {error}") from None
        merged = _merge(merged, table)
    return merged


def read_own(user_file: str) -> Settings:
    """A user's file by itself."""
    try:
        return convert(
            parse_toml(read_text(user_file, opener=owners.open_to_read), user_file)
            if os.path.isfile(user_file)
            else {},
            Settings,
        )
    except Refused as error:
        raise Refused(f"{user_file}: {str(error).removeprefix(f'{user_file}: ')}") from None


def read_for_command() -> Settings:
    """For a command that goes by the settings itself. It too keeps to the site's last good ones."""
    source = user_settings_file(os.environ), bool(os.environ.get("GPUCE_CONFIG"))
    try:
        return convert(read_tables(*source), Settings)
    except Refused as fault:
        if not (good := lastgood.published(os.environ)):
            raise
        tables = read_tables(*source, known=good)
        if os.geteuid() == 0:
            delays.say_once(lastgood.complaint(fault))
        return convert(tables, Settings)


def read_site(name: str | None) -> SiteSettings:
    """The site's facts for a command, under the name that its `--site` gave, if any."""
    site = read_for_command().site
    return msgspec.structs.replace(site, name=site.named(name))


def stamp(user_file: str) -> list[object]:
    """Changes whenever `read_tables` might give something else."""
    stamps: list[object] = [user_file]
    for path in SITE_FILE, user_file:
        try:
            status = os.stat(path)
            stamps.append((status.st_ino, status.st_size, status.st_ctime_ns))
        except OSError:
            stamps.append(None)
    return stamps


def convert(table: Mapping[str, Any], kind: type[S], section: str = "") -> S:
    """A table of settings as a struct, or a refusal that names the key."""
    _refuse_unknown(table, kind, section)
    try:
        return msgspec.convert(table, kind, dec_hook=_with_unit)
    except (msgspec.ValidationError, UnicodeError) as error:
        complaint, _, place = str(error).partition(" - at `$.")
        key = re.sub(r"`|\[\.\.\.\]", "", place)
        raise Refused(f"setting {section}{key}: {complaint}") from None


def plain(section: Struct) -> dict[str, Any]:
    """A section as JSON data, without what is unset."""
    data = msgspec.to_builtins(section, enc_hook=lambda value: value + 0)
    return {key: value for key, value in data.items() if value is not None}


def _with_unit(kind: type, value: object) -> object:
    return kind(parse_size(value) if kind is Size else parse_duration(value))


def _refuse_unknown(table: Mapping[str, Any], kind: type[Struct], section: str) -> None:
    fields = {field.name: field for field in msgspec.structs.fields(kind)}
    for key, value in table.items():
        if key not in fields and kind is SiteSettings and key in REMOVED:
            raise Refused(f"the setting {section}{key} is no longer used; {REMOVED[key]}")
        if key not in fields:
            raise Refused(f"unknown setting {section}{key}{suggestion(key, fields) or _elsewhere(key)}")
        field = fields[key]
        if get_origin(field.type) is Literal and value not in (choices := get_args(field.type)):
            raise Refused(f"setting {section}{key}: {value!r} is not one of {', '.join(choices)}")
        if isinstance(field.default, Struct) and isinstance(value, Mapping):
            _refuse_unknown(value, type(field.default), f"{section}{key}.")
        elif kind is Limits and isinstance(value, Mapping):
            for name, limit in value.items():
                _refuse_unknown(limit if isinstance(limit, Mapping) else {}, Limit, f"{section}{key}.{name}.")


def _elsewhere(key: str) -> str:
    for field in msgspec.structs.fields(Settings):
        if key in getattr(field.default, "__struct_fields__", ()):
            return f"; it belongs under [{field.name}]"
    return "; job options belong under [defaults]" if key in OPTIONS else ""


def _parse_defaults(table: object, section: str) -> tuple[Options, Options]:
    """The options, and those that are given for each GPU."""
    if not isinstance(table, Mapping):
        raise Refused(f"{section} must be a table of job options")
    given, amounts = split_options(table, section, also=tuple(_PER_GPU))
    for name in given:
        if name in ("input", "output"):
            raise Refused(f"{section} {name} names one job's files, so it can have no default")
    per_gpu: Options = {}
    for key, amount in amounts.items():
        try:
            per_gpu[_PER_GPU[key].name] = _PER_GPU[key].parse(amount)
        except ValueError as error:
            raise Refused(f"{section} {key}: {error}") from None
    return parse_options(given, f"{section} "), per_gpu


def _merge(under: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    merged = dict(under)
    for key, value in over.items():
        both_tables = isinstance(value, dict) and isinstance(under.get(key), dict)
        merged[key] = _merge(under[key], value) if both_tables else value
    return merged
